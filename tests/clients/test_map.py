"""`map`, over lists and DataFrames."""

import numpy as np
import pandas as pd
import pytest
import torch
from server.calls import assert_same, f32
from server.gauges import wait_for_sequences

from clients.calls import fails
from stepserve import Client

SALES = pd.DataFrame(
    {
        "shop": ["b", "a", "b", "a", "a", "b", "a"],
        "month": pd.to_datetime([f"2024-{month}-01" for month in (3, 1, 1, 4, 2, 2, 3)])
        + pd.offsets.MonthEnd(0),
        "sold": [30, 1, 10, 4, 2, 20, 3],
    }
)
ARGUMENTS = {"by": "shop", "time": "month", "time_axis": -1, "horizon": 4}


@pytest.fixture(scope="module")
def blocking(server):
    """For the tests of tables, which do no I/O of their own."""
    with Client(server.target) as client:
        yield client


@pytest.mark.parametrize("concurrency", [None, 1])
def test_unequal_series_come_back_in_order_as_each_would_alone(client, concurrency):
    series = [np.arange(1, 2 + index % 5) * index for index in range(30)]
    results = client.map("trend", series, steps=2, concurrency=concurrency)
    for history, result in zip(series, results, strict=True):
        assert_same(result["band"], client.rollout("trend", {"history": history[None]}, steps=2)["band"][0])


def test_dict_keeps_its_keys_and_steps_are_joined_along_time(client):
    series = {"up": torch.tensor([1.0, 2]), "down": {"history": np.ma.array([5, 9, 7], mask=[1, 0, 0])}}
    results = client.map("trend", series, time_axis=-1, horizon=4)
    assert {key: result["band"].T.tolist() for key, result in results.items()} == {
        "up": [[3, 4, 5, 6], [4, 5, 6, 7]],
        "down": [[5, 3, 1, -1], [6, 4, 2, 0]],
    }
    assert client.map("trend", []) == []


def test_series_of_per_step_values_runs_a_step_for_each(client):
    series = [np.ones((length, 2)) for length in (3, 1, 3)]
    assert [result["sum"][:, 0].tolist() for result in client.map("counter", series)] == [
        [1, 2, 3],
        [1],
        [1, 2, 3],
    ]


@pytest.mark.parametrize(("seed", "members"), [(None, None), (2**64 - 2, None), (None, 2)])
def test_each_series_has_noise_of_its_own_that_its_seed_repeats(client, seed, members):
    results = client.map("walk", np.zeros((4, 4)), steps=2, seed=seed, members=members)
    assert len({result.seed for result in results}) == 4
    assert seed is None or [result.seed for result in results] == [seed, seed + 1, 0, 1]
    for result in results:
        alone = client.rollout(
            "walk", {"drift": np.zeros((1, 4))}, steps=2, seed=result.seed, members=members
        )
        assert_same(result["place"], alone["place"][0])


def test_failure_names_its_series_and_cancels_the_others(client, server):
    with fails("INTERNAL", "series 3: ", "unlucky number"):
        client.map("fragile", [0, 0, 0, 13, 0])
    with pytest.raises(ValueError, match=r"^series 'odd': input `poison`: .* cannot hold 0.5"):
        client.map("fragile", {"even": 1.0, "odd": 0.5})
    with pytest.raises(TypeError, match=r"^series 1: input `poison`"):
        client.map("fragile", [1, "one"])
    with fails("INVALID_ARGUMENT", "series 1: ", "shape"):
        client.map("counter", [[1, 2], [], [1, 2]], steps=10_000_000, every=10_000_000)
    wait_for_sequences(server, "counter", 0)


def test_progress_bar_counts_series_when_asked_for(client, capsys):
    client.map("trend", [[1, 2]] * 5)
    assert capsys.readouterr().err == ""
    client.map("trend", [[1, 2]] * 5, progress=True)
    assert "5/5" in capsys.readouterr().err


def test_frame_gives_a_row_for_each_group_and_future_time(client):
    months = pd.date_range("2024-04-30", periods=5, freq="ME", unit=SALES["month"].dt.unit)
    low = f32([40, 50, 60, 70, 5, 6, 7, 8])
    expected = pd.DataFrame(
        {"shop": list("bbbbaaaa"), "month": months[:4].append(months[1:]), "band[0]": low, "band[1]": low + 1}
    )
    for frame in (SALES, SALES.set_index(["shop", "month"]), SALES.astype({"sold": "Int64"})):
        pd.testing.assert_frame_equal(client.map("trend", frame, **ARGUMENTS), expected)
    assert client.map("trend", SALES[:0], **ARGUMENTS).empty


@pytest.mark.parametrize(
    ("times", "freq"),
    [
        (pd.date_range("2024-01-02", periods=9, freq="B"), None),
        (pd.date_range("2024-03-30 22:00", periods=9, freq="h", tz="Europe/Paris"), None),
        (pd.period_range("2024Q1", periods=9, freq="Q"), None),
        (pd.period_range("2024-01", periods=18, freq="M")[::2], "2M"),
        (pd.date_range("2024-07-15", periods=9, freq=pd.DateOffset(months=1)), None),
        (pd.date_range("2021-06-15", periods=9, freq=pd.DateOffset(years=1)), None),
        (pd.Index(range(0, 45, 5)), None),
        (pd.Index(range(251, 260)), 1),
        (pd.Index(np.arange(9) / 4), None),
        (pd.to_timedelta(range(9), "s"), None),
        (pd.to_datetime(["2020-01-01", *(f"2024-01-0{day}" for day in range(1, 9))]), "D"),
    ],
)
def test_time_goes_on_at_its_own_spacing(blocking, times, freq):
    frame = pd.DataFrame(
        {"shop": 1, "month": times[:5].astype("uint8") if freq == 1 else times[:5], "sold": range(5)}
    )
    assert blocking.map("trend", frame, freq=freq, **ARGUMENTS)["month"].tolist() == times[5:].tolist()


def test_rows_that_are_steps_keep_their_times_and_keys_their_dtypes(blocking):
    frame = SALES.assign(shop=SALES["shop"].astype("category"), town=np.nan, one=True)
    result = blocking.map(
        "counter", frame, by=["town", "shop"], time="month", inputs=["sold", "one"], every=2
    )
    assert list(result) == ["town", "shop", "month", "sum[0]", "sum[1]"]
    assert result["shop"].dtype == frame["shop"].dtype
    assert result["month"].dt.month.tolist() == [2, 3, 2, 4]
    assert result[["sum[0]", "sum[1]"]].to_numpy().tolist() == [[30, 2], [60, 3], [3, 2], [10, 4]]


def test_months_that_happen_to_be_equally_long_are_still_months(blocking):
    months = pd.date_range("2024-07-15", periods=7, freq=pd.DateOffset(months=1))
    frame = pd.DataFrame({"shop": 1, "month": months[:3], "sold": range(3)})
    assert blocking.map("trend", frame, **ARGUMENTS)["month"].tolist() == months[3:].tolist()


def test_column_named_after_an_optional_input_is_sent(blocking):
    frame = pd.DataFrame({"id": 1, "poison": 0, "count": [10, 20, 30, 40]})
    result = blocking.map("fragile", frame, by="id", steps=1)
    assert result.filter(like="counted").to_numpy().tolist() == [[11, 21, 31, 41]]


def test_optional_input_is_not_spread_over_the_times(blocking):
    frame = pd.DataFrame({"id": 1, "a": [1, 2], "b": [3, 4]})
    with pytest.raises(ValueError, match="`total` is an input"):
        blocking.map("counter", frame, by="id", inputs=["a", "b"], outputs="total")


def test_rows_of_a_group_are_never_taken_for_its_members(blocking):
    frame = pd.DataFrame({"id": 1, "left": [5, 9]})
    with fails("INVALID_ARGUMENT", "group id=1: ", "`left`"):
        blocking.map("countdown", frame, by="id", members=2)
    result = blocking.map("counter", frame, by="id", inputs=["left", "left"], members=2)
    assert result["sum[0]"].tolist() == [5, 14, 5, 14]


def test_large_integers_are_not_rounded_beside_a_column_of_floats(blocking):
    frame = pd.DataFrame({"id": [1], "a": 2**60 + 1, "b": 1.0, "c": 2})
    assert blocking.map("int64", frame, by="id", inputs=list("abc"))["y[2]"].tolist() == [2**60 + 1]


def test_group_ends_when_its_model_is_done(blocking):
    frame = pd.DataFrame({"timer": ["x", "y"], "left": [3, 1]})
    result = blocking.map("countdown", frame, by="timer", steps=9, every=2, outputs="was")
    assert result[["timer", "step", "was", "steps_run"]].to_numpy().tolist() == [
        ["x", 1, 2, 3],
        ["x", 2, 1, 3],
        ["y", 0, 1, 1],
    ]


def test_members_get_a_column_and_share_their_statistics(blocking):
    frame = pd.DataFrame({"id": [7, 7, 8], **dict.fromkeys("abcd", 0.0)})
    options = {"by": "id", "inputs": {"drift": list("abcd")}, "steps": 2, "members": 3, "seed": 5}
    result = blocking.map("walk", frame, outputs=["place[0]", "place[0]:max"], **options)
    alone = blocking.rollout("walk", {"drift": np.zeros((1, 4))}, steps=2, members=3, seed=6)["place"]
    table = result[result["id"] == 8].pivot(index="member", columns="step")
    assert_same(table["place[0]"].to_numpy(), alone[0, :, :, 0])
    assert_same(table["place[0]:max"].to_numpy(), alone[0, :, :, 0].max(0)[None].repeat(3, 0))
    assert list(blocking.map("walk", frame, outputs="place[0]:max", **options)) == [
        "id",
        "step",
        "place[0]:max",
    ]


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (SALES, {"by": None}, "by: expected the column"),
        (SALES, {"by": "store"}, "by: expected one column named 'store', found 0"),
        (SALES.assign(price=1), {}, r"which of the columns \['sold', 'price'\] make the input `history`"),
        (SALES.astype({"sold": str}), {}, "expected numbers in the column 'sold'"),
        (SALES.astype({"month": str}), {}, "to_datetime"),
        (SALES.drop(5), {}, "group shop='b': expected 2024-02-29.* after 2024-01-31.*, got 2024-03-31"),
        (pd.concat([SALES, SALES[1:2]]), {}, "group shop='a': two rows have the time 2024-01-31"),
        (SALES.assign(month=SALES["month"].shift(-1)), {}, "group shop='a': a row has no 'month'"),
        (SALES[:3], {}, "freq: the groups are too short"),
        (
            SALES.assign(sold=SALES["sold"] * 2e37),
            {},
            "group shop='b': input `history`: the model takes float32",
        ),
        (SALES, {"time_axis": None}, "horizon: needs `time_axis`"),
        (SALES, {"time_axis": 2}, r"`band` has the shape \[2, 3\], with no axis 2"),
        (SALES, {"steps": 1}, "horizon: `steps=1` gives only 3 times"),
        (
            SALES,
            {"steps": 8, "outputs": "history", "time_axis": None, "horizon": None},
            "`history` is an input",
        ),
        (SALES, {"freq": "-1D"}, "freq: '-1D' is no spacing for times such as 2024-01-31"),
        (SALES, {"concurrency": 0}, "concurrency: expected an integer above 0"),
        (SALES.rename(columns={"shop": "band[0]"}), {"by": "band[0]"}, "two columns named"),
        ([[1, 2]], {}, "by: applies only to a DataFrame"),
        ("sales.csv", {}, "data: expected a pandas DataFrame"),
    ],
)
def test_what_cannot_be_mapped_is_named(blocking, data, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        blocking.map("trend", data, **ARGUMENTS | options)
