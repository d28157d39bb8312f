"""CSV files through `infer`. The reader's own tests hold many more cases.

In the tables below, `/` between spaces ends a line.
"""

import json

import pytest
from harness import run

from server.folders import write_model
from server.programs import Echo


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "echo", Echo(), max_batch=8)
    grid = Echo()
    grid.tensors = grid.tensors.replace("[-1]", "[-1, 2]").replace("[100000]", "[100, 2]")
    write_model(folder / "grid", grid)


@pytest.fixture
def infer(server, tmp_path):
    def call(table, how="", model="echo", code=0):
        """`how` is `:COLUMN`, flags, or both. Returns the rows that the model got, and the messages."""
        (tmp_path / "in.csv").write_text(table.replace(" / ", "\n") + "\n")
        words = f"in.csv{how}".split()
        result = run("infer", model, "--target", server.target, "-i", *words, cwd=tmp_path)
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout and json.loads(result.stdout)["outputs"]["y"], result.stderr

    return call


def test_a_spreadsheets_error_is_refused_by_its_line(infer):
    message = infer("#DIV/0! / 1.5 / 2.5", code=2)[1]
    assert "line 1: " in message and "got `#DIV/0!`" in message


def test_pandas_default_header_is_refused_until_a_flag_says_what_it_is(infer):
    assert "--header or --no-header" in infer("0,1 / 1.5,2.5", code=2)[1]
    assert infer("0,1 / 1.5,2.5", " --header")[0] == [[1.5, 2.5]]


def test_a_column_that_shows_two_series_is_named(infer):
    table = "date,station,value / 2024-01-01,A,1 / 2024-01-02,A,2 / 2024-01-01,B,3 / 2024-01-02,B,4"
    message = infer(table, ":value", code=2)[1]
    assert "column `station` shows 2 series, with `A` on line 2 and `B` on line 4" in message


def test_a_table_that_may_be_ordinary_is_read_with_a_warning(infer):
    rows, message = infer("date,value / 2024-01-01,1 / 2024-01-01,2", ":value")
    assert rows == [[1, 2]] and "warning: input `x`: line 3: column `date` repeats" in message


def test_order_matters_for_a_series_of_several_variables_too(infer):
    table = "date,a,b / 2024-01-02,1,2 / 2024-01-01,3,4"
    assert "column `date` goes back" in infer(table, model="grid", code=2)[1]
    assert infer(table, " --keep-order", model="grid")[0] == [[[1, 2], [3, 4]]]


@pytest.mark.parametrize(
    ("value", "cause"), [("in.json:2", "only a CSV file has columns"), ("in.json", "`x` is given twice")]
)
def test_no_part_of_a_json_value_is_passed_over(server, tmp_path, value, cause):
    (tmp_path / "in.json").write_text('{"x": [1, 2], "x": [3, NaN]}')
    result = run("infer", "echo", "--target", server.target, "-i", value, cwd=tmp_path)
    assert result.returncode == 2 and cause in result.stderr
