"""On the fake, captured and uncaptured steps both give exactly what eager PyTorch does."""

import random

import ml_dtypes
import numpy as np
import pytest
import torch
from cuda.programs import Arriving, Bounded, Drift, Peeker, Scribbler
from cuda.standins import Fake
from server.calls import Sequence, arguments, assert_close, assert_same, f32, fails, infer, normal, pipeline
from server.compilable import Gru, Lookup
from server.folders import save_script, write_model
from server.oracle import eager, gru_rollout, normal_noise, uniform_noise
from server.programs import DTYPES, Reverse
from torch import nn
from tritonclient.grpc import InferRequestedOutput


class Trail(nn.Module):
    tensors = """
        input = [{ name = "path", dtype = "float32", shape = [3, 4], feed = "place", window = 0 }]
        output = [{ name = "place", dtype = "float32", shape = [4] }]
    """

    def forward(self, path):
        return path[:, 2] * 0.5 - path[:, 1] * 0.25 + path[:, 0]


class Swap(nn.Module):
    """Returns its inputs themselves, each feeding the other. One has its rows on its second axis."""

    tensors = """
        input = [
            { name = "a", dtype = "float32", shape = [2, 3], feed = "a_next" },
            { name = "b", dtype = "float32", shape = [2, 3], feed = "b_next", batch_axis = 1 },
        ]
        output = [
            { name = "a_next", dtype = "float32", shape = [2, 3], batch_axis = 1 },
            { name = "b_next", dtype = "float32", shape = [2, 3] },
        ]
    """

    def forward(self, a, b):
        return b, a


class Wide(Arriving):
    tensors = Arriving.tensors.replace("[4]", "[30000]")


class Encoder(nn.Module):
    def forward(self, source):
        return source * 2, source + 1


class Decoder(Drift):
    tensors = """
        input = [
            { name = "push", dtype = "float32", shape = [4], init = "start.doubled" },
            { name = "place", dtype = "float32", shape = [4], feed = "moved", init = "start.first" },
        ]
        output = [{ name = "moved", dtype = "float32", shape = [4] }]

        [start]
        program = "encoder.pt"
        input = [{ name = "source", dtype = "float32", shape = [4] }]
        output = [
            { name = "doubled", dtype = "float32", shape = [4] },
            { name = "first", dtype = "float32", shape = [4] },
        ]
    """


class Fills(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.tensors = f"""
            input = [
                {{ name = "x", dtype = "float32", shape = [1] }},
                {{ name = "kick", dtype = "{dtype}", shape = [3, 67], fill = "normal" }},
                {{ name = "jitter", dtype = "{dtype}", shape = [201], fill = "uniform" }},
                {{ name = "now", dtype = "int64", shape = [1], fill = "step" }},
            ]
            output = [
                {{ name = "normal", dtype = "{dtype}", shape = [201] }},
                {{ name = "uniform", dtype = "{dtype}", shape = [201] }},
                {{ name = "position", dtype = "int64", shape = [1] }},
            ]
        """

    def forward(self, x, kick, jitter, now):
        return kick.flatten(1), jitter, now


class Tally(nn.Module):
    """Counts its calls on the host, which a replay would not do."""

    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [1] }]
        output = [{ name = "y", dtype = "float32", shape = [1] }]
    """

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.calls


class Odometer(Tally):
    """Counts its calls on the device, which only the comparison at capture can show."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        return x + self.count.add_(1)


class Emptied(nn.Module):
    """`cache` may be sent empty, and then takes no room beside `level` in a graph's buffers."""

    tensors = """
        input = [
            { name = "level", dtype = "float32", shape = [4], init = "zeros" },
            { name = "cache", dtype = "float32", shape = [-1], max_shape = [8], feed = "same" },
        ]
        output = [
            { name = "y", dtype = "float32", shape = [4] },
            { name = "same", dtype = "float32", shape = [-1], send = false },
        ]
    """

    def forward(self, level, cache):
        return level + 1, cache + 1


class Caching(Drift):
    """Builds a table again whenever the batch's size changes, which frees the one that a graph would read."""

    def __init__(self):
        super().__init__()
        self.ones = torch.ones(0, 4)

    def forward(self, push, place):
        if self.ones.size(0) != push.size(0):
            self.ones = torch.ones_like(push)
        return place.roll(1, 1) * self.ones + push


FLOATS = ["float32", "float64", "float16", "bfloat16"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for module in (
        Drift,
        Bounded,
        Scribbler,
        Peeker,
        Arriving,
        Wide,
        Trail,
        Swap,
        Decoder,
        Tally,
        Odometer,
        Emptied,
        Caching,
        Gru,
        Lookup,
    ):
        write_model(folder / module.__name__.lower(), module(), max_batch=6)
    save_script(Encoder(), folder / "decoder/encoder.pt")
    write_model(folder / "padded", Drift(), batch_sizes=[3, 5])
    for dtype in FLOATS:
        write_model(folder / f"fills-{dtype}", Fills(dtype), max_batch=4)
    for dtype in ("bool", "int16", "float64"):
        write_model(folder / f"reverse-{dtype}", Reverse(dtype), max_batch=4)
    return folder


@pytest.fixture(scope="module", params=["auto", "off"])
def graphs(request):
    return request.param


@pytest.fixture(scope="module")
def gpu(graphs, tmp_path_factory):
    return Fake(tmp_path_factory.mktemp(graphs))


@pytest.fixture(scope="module")
def server(gpu, graphs, models):
    with gpu.serve(models, args=["--cuda-graphs", graphs]) as server:
        yield server
        server.assert_sound()


@pytest.fixture
def replayed(server, gpu, graphs):
    """The test must replay graphs if they are on, and only then."""
    with gpu.watch() as calls:
        yield
    assert (calls.count("replay") > 0) == (graphs == "auto")


def drift(push, steps, place=None):
    """`Drift`'s output at every step, as `[rows, steps, 4]`."""
    place, places = np.zeros((len(push), 4), np.float32) if place is None else place, []
    for step in range(steps):
        [place] = eager(Drift(), push[:, step] if push.ndim == 3 else push, place)
        places.append(place)
    return np.stack(places, 1)


def by_request(client, model, requests, failing=None):
    """Sends the requests at once, and returns each one's messages. Errors have no id, hence `failing`."""
    sent = [(model, {**given, "request_id": str(index)}) for index, given in enumerate(requests)]
    messages = [[] for _ in requests]
    for answer in pipeline(client, sent):
        failed = isinstance(answer, Exception)
        assert not failed or failing is not None, answer
        messages[failing if failed else int(answer.id)].append(answer)
    return messages


def moved(messages):
    return np.stack([message["moved"] for message in messages], 1)


@pytest.mark.parametrize("model", ["drift", "scribbler", "padded"])
@pytest.mark.parametrize("rows", [1, 4, 8])
def test_rollout_with_a_held_input_or_one_for_each_step(client, replayed, model, rows):
    for push in (normal(rows, rows, 4), normal(rows, rows, 9, 4)):
        assert_same(infer(client, model, {"push": push}, steps=9)["moved"], drift(push, 9))


@pytest.mark.parametrize("model", ["drift", "scribbler"])
@pytest.mark.parametrize("each_step", [False, True])
def test_steps_that_return_nothing_are_not_lost(client, replayed, model, each_step):
    push = normal(0, 3, 41, 4) if each_step else normal(0, 3, 4)
    assert_same(
        infer(client, model, {"push": push}, steps=41, every=20)["moved"], drift(push, 41)[:, [19, 39, 40]]
    )


@pytest.mark.parametrize("model", ["drift", "scribbler", "padded", "bounded"])
def test_rows_join_leave_and_are_read_in_mid_rollout(client, replayed, model):
    rollouts = [(normal(1, 2, 4), 90, 45), (normal(2, 1, 4), 7, 1), (normal(3, 2, 4), 33, 11)]
    requests = [arguments({"push": push}, steps=steps, every=every) for push, steps, every in rollouts]
    # Each request of a sequence waits for the one before, so these come and go while the rollouts run.
    pushes = normal(4, 8, 1, 4)
    for turn, push in enumerate(pushes):
        requests.append(arguments({"push": push}, sequence_id=1, sequence_start=turn == 0, steps=3, every=3))
        requests.append(arguments(sequence_id=1, sequence_end=turn == 7, steps=0, return_state=True))
    messages = by_request(client, model, requests)

    for (push, steps, every), got in zip(rollouts, messages, strict=False):
        assert_same(moved(got), drift(push, steps)[:, every - 1 :: every])
    place = None
    for push, [stepped], [read] in zip(pushes, messages[3::2], messages[4::2], strict=True):
        place = drift(push, 3, place)[:, -1]
        assert_same(stepped["moved"], place)
        assert_same(read["place"], place)
        assert_same(read["push"], push)


@pytest.mark.parametrize("model", ["drift", "scribbler"])
def test_interleaved_sequences_keep_their_own_state(client, replayed, model):
    draw, sequences = random.Random(0), [Sequence(client, model, 10 + index) for index in range(3)]
    places, pushes = {}, {}
    for turn in range(40):
        sequence, given = draw.choice(sequences), {}
        if sequence not in pushes or draw.random() < 0.5:
            given["push"] = pushes[sequence] = normal(turn, 1, 4)
        if draw.random() < 0.2:
            given["place"] = places[sequence] = normal(100 + turn, 1, 4)
        places[sequence] = drift(pushes[sequence], 1, places.get(sequence))[:, 0]
        assert_same(sequence(given)["moved"], places[sequence])
    for sequence in sequences:
        assert_same(sequence.state()["place"], places[sequence])
        sequence.end()


def test_a_row_that_leaves_its_range_fails_alone_and_keeps_its_state(client, replayed):
    sound, runaway = normal(0, 2, 4), f32([[90] * 4])
    requests = [
        arguments({"push": sound}, steps=40, every=40),
        arguments({"push": runaway}, sequence_id=2, sequence_start=True, steps=40, every=40),
        arguments(sequence_id=2, sequence_end=True, steps=0, return_state=True),
    ]
    [rollout], [failure], [state] = by_request(client, "bounded", requests, failing=1)
    assert_same(rollout["moved"], drift(sound, 40)[:, -1])
    assert "place" in failure.message()
    assert state.parameters["position"] == 12
    assert_same(state["place"], runaway * 12)


def test_a_row_that_raises_fails_alone_and_keeps_its_state(client):
    sound, unlucky = normal(0, 2, 4), normal(1, 1, 12, 4)
    unlucky[0, 9, 0] = 13
    requests = [
        arguments({"push": sound}, steps=30),
        arguments({"push": unlucky}, sequence_id=2, sequence_start=True, steps=12, every=12),
        arguments(sequence_id=2, sequence_end=True, steps=0, return_state=True),
    ]
    rollout, [failure], [state] = by_request(client, "peeker", requests, failing=1)
    assert_same(moved(rollout), drift(sound, 30))
    assert "unlucky number" in failure.message()
    assert_same(state["place"], drift(unlucky, 9)[:, -1])


def test_rows_end_when_they_are_done(client, replayed):
    push, steps_run = f32([[30] * 4, [6] * 4, [11] * 4]), [4, 17, 10]
    answer, expected = infer(client, "arriving", {"push": push}, steps=50), drift(push, 17)
    for row, steps in enumerate(steps_run):
        expected[row, steps:] = 0
    assert answer["steps_run"].tolist() == steps_run
    assert_same(answer["moved"], expected)


def test_rows_that_end_between_returned_steps_keep_their_last_outputs(client, replayed):
    push = f32([[30] * 4, [6] * 4, [11] * 4])
    # They are done at steps 3, 16 and 9.
    expected = drift(push, 17)[[[0], [1], [2]], [[3, 0, 0], [6, 13, 16], [6, 9, 0]]]
    expected[0, 1:] = expected[2, 2] = 0
    assert_same(infer(client, "arriving", {"push": push}, steps=50, every=7)["moved"], expected)
    answers = pipeline(client, [("arriving", arguments({"push": push}, steps=50, every=7))])
    assert_same(np.stack([answer["moved"] for answer in answers], 1), expected)


def test_step_whose_response_is_refused_does_not_commit(client, replayed):
    """With `done`, how many classes a rollout comes to is known only step by step."""
    sequence, push = Sequence(client, "wide", 1), np.ones((1, 30_000), np.float32)
    sequence({"push": push}, ["there"], steps=20)
    with fails("RESOURCE_EXHAUSTED", "classification", "position 23"):
        sequence(None, [InferRequestedOutput("moved", class_count=10**6)], steps=10)
    assert_same(sequence(None, ["moved"])["moved"], 24 * push)


def test_window(client, replayed):
    path = normal(0, 3, 3, 4)
    answer = infer(client, "trail", {"path": path}, steps=11, return_state=True)
    for step in range(11):
        [place] = eager(Trail(), path)
        assert_same(answer["place"][:, step], place)
        path = np.concatenate([path[:, 1:], place[:, None]], 1)
    assert_same(answer["path"], path)


def test_outputs_that_are_the_inputs_themselves(client, replayed):
    a, b = normal(0, 3, 2, 3), normal(1, 3, 2, 3)
    answer = infer(client, "swap", {"a": a, "b": b}, steps=8)
    assert_same(answer["a_next"], np.stack([b, a] * 4, 1))
    assert_same(answer["b_next"], np.stack([a, b] * 4, 1))


@pytest.mark.parametrize("dtype", ["bool", "int16", "float64"])
def test_elements_of_other_sizes(client, replayed, dtype):
    x = np.array([[1, 0, 0], [3, 2, 0], [0, 0, 5]]).astype(DTYPES[dtype])
    assert_same(infer(client, f"reverse-{dtype}", {"x": x}, steps=6)["y"], np.stack([x[:, ::-1], x] * 3, 1))


def test_spare_rows_of_a_padded_batch_never_index_out_of_bounds(client, replayed):
    # Rows that have left a graph's buffers would go on counting past the table's end, and poison the device.
    def request(rows, stride, steps):
        inputs = {"token": np.zeros((rows, 64), np.int64), "stride": np.full((rows, 1), stride)}
        return arguments(inputs, ["token_next"], steps=steps, every=steps)

    [[long], [short]] = by_request(client, "lookup", [request(5, 0, 16), request(1, 3, 4)])
    assert (short["token_next"] == 12).all() and (long["token_next"] == 0).all()


def test_start_program(client, replayed):
    for rows in (3, 3, 8):
        source = normal(rows, rows, 4)
        answer = infer(client, "decoder", {"source": source}, steps=7)
        assert_same(answer["moved"], drift(source * 2, 7, source + 1))


def test_weights(client, replayed):
    x = normal(0, 5, 8)
    assert_close(infer(client, "gru", {"x": x}, steps=12)["y"], gru_rollout(Gru(), x, 12))


@pytest.mark.parametrize("dtype", FLOATS)
def test_noise_is_the_cpus(client, replayed, dtype):
    seed, kind = 2**63 - 2, DTYPES[dtype]
    answer = infer(client, f"fills-{dtype}", {"x": f32([[0]] * 3)}, steps=24, every=6, seed=seed)
    for row, slot in np.ndindex(3, 4):
        position = 6 * slot + 5
        assert answer["position"][row, slot] == position
        assert_same(answer["uniform"][row, slot], uniform_noise(seed + row, position, "jitter", 201, kind))
        # A device's log, sin and cos may each round differently.
        np.testing.assert_allclose(
            answer["normal"][row, slot].astype(np.float64),
            normal_noise(seed + row, position, "kick", 201, kind).astype(np.float64),
            rtol=float(ml_dtypes.finfo(kind).eps),
            atol=1e-14,
        )


def causes(server, model):
    records = (record for record in server.log if record["message"] == "running uncaptured")
    return [record["cause"] for record in records if record["model"] == model]


def test_a_program_that_reads_on_the_host_runs_uncaptured_and_the_log_says_why(server, client, gpu, graphs):
    push = normal(0, 3, 4)
    with gpu.watch() as calls:
        assert_same(infer(client, "peeker", {"push": push}, steps=9)["moved"], drift(push, 9))
    assert calls.count("replay") == 0
    assert bool(causes(server, "peeker")) == (graphs == "auto")
    assert all("capturing" in cause for cause in causes(server, "peeker"))


@pytest.mark.parametrize(("model", "words"), [("tally", "assigns"), ("odometer", "differs")])
def test_a_program_that_keeps_state_runs_uncaptured(server, client, graphs, model, words):
    counts = infer(client, model, {"x": f32([[0]])}, steps=9)["y"].ravel()
    assert (np.diff(counts) > 0).all(), counts
    assert [words in cause for cause in causes(server, model)] == [True] * (graphs == "auto")


def test_an_empty_input_does_not_hide_its_neighbour(client):
    for seed in range(4):
        level = normal(seed, 1, 4)
        assert_same(infer(client, "emptied", {"level": level, "cache": f32([[]])})["y"], level + 1)


def test_a_program_that_replaces_a_tensor_of_its_own_leaves_no_stale_pointer(client):
    for rows in (1, 3, 1):
        push = normal(rows, rows, 4)
        assert_same(infer(client, "caching", {"push": push}, steps=6)["moved"], drift(push, 6))
