"""`[start]`: a second program that runs once for each sequence."""

import pytest
import torch
from torch import nn

from server.artifacts import ops_library
from server.calls import Answer, Sequence, assert_same, f32, fails, i64, infer
from server.folders import save_script
from server.gauges import wait_for_sequences
from server.wire import request


class Encoder(nn.Module):
    """Notes each row that it encodes in the gate's journal."""

    def __init__(self, journal_folder):
        super().__init__()
        self.folder = str(journal_folder)

    def forward(self, source):
        assert not bool((source == 13).any()), "cannot encode that"
        noted = torch.tensor([torch.ops.testing.pass_gate(self.folder, int(row[0])) for row in source])
        return source.float() * 2, noted.float()


class Decoder(nn.Module):
    tensors = """
        input = [
            { name = "memory", dtype = "float32", shape = [-1], max_shape = [4], init = "start.encoded" },
            { name = "total", dtype = "float32", shape = [], feed = "sum", init = "start.first" },
        ]
        output = [{ name = "sum", dtype = "float32", shape = [] }]

        [start]
        program = "encoder.pt"
        input = [{ name = "source", dtype = "int64", shape = [-1], max_shape = [4], range = [0, 999] }]
        output = [
            { name = "encoded", dtype = "float32", shape = [-1] },
            { name = "first", dtype = "float32", shape = [] },
        ]
    """

    def forward(self, memory, total):
        return total + memory.sum(1)


@pytest.fixture(scope="module")
def models(folder, gate):
    ops_library()
    save_script(Encoder(gate.folder), folder / "translate/encoder.pt")
    gate.write_model(folder / "translate", Decoder(), max_batch=2)
    gate.write_model(folder / "gate")


def source(*rows):
    return {"source": i64(rows)}


def test_start_runs_once_for_each_row_of_a_rollout(client, gate):
    answer = infer(client, "translate", source([100, 1], [200, 2], [300, 3]), steps=3)
    assert_same(answer["sum"], f32([[302, 504, 706], [604, 1008, 1412], [906, 1512, 2118]]))
    assert [gate.journal().count(row) for row in (100, 200, 300)] == [1, 1, 1]


def test_one_step_request_runs_both_programs(client):
    assert_same(infer(client, "translate", source([110]))["sum"], f32([330]))


def test_start_runs_on_a_sequences_first_request_and_again_on_a_restart(client, gate):
    sequence = Sequence(client, "translate", 1)
    assert [sequence(source([120]))["sum"][0], sequence()["sum"][0]] == [360, 600]
    assert gate.journal().count(120) == 1
    answer = sequence(source([121]), sequence_start=True, sequence_end=True)
    assert (answer["sum"][0], answer.parameters["position"]) == (363, 1)


def test_start_input_is_refused_after_the_first_request(client):
    sequence = Sequence(client, "translate", 2)
    sequence(source([130]))
    with fails("INVALID_ARGUMENT", "source"):
        sequence(source([131]))
    assert sequence(sequence_end=True)["sum"][0] == 650


def test_client_may_replace_one_of_the_values_that_start_gives(client):
    assert_same(infer(client, "translate", source([140]) | {"total": f32([1])})["sum"], f32([281]))


def test_start_is_skipped_when_the_client_sends_all_its_values(client, gate):
    state = Sequence(client, "translate", 3)(source([150, 1]), steps=0, return_state=True, sequence_end=True)
    assert {name: value.tolist() for name, value in state.items()} == {"memory": [[300, 2]], "total": [150]}
    journal = gate.journal()
    assert_same(infer(client, "translate", state, steps=2)["sum"], f32([[452, 754]]))
    assert gate.journal() == journal


@pytest.mark.parametrize("inputs", [{}, {"total": f32([1])}], ids=["nothing", "some values"])
def test_start_input_is_required_unless_start_is_skipped(client, inputs):
    with fails("INVALID_ARGUMENT", "source"):
        infer(client, "translate", inputs)


def test_start_input_is_validated_like_any_other(client):
    with fails("INVALID_ARGUMENT", "source", 1000):
        infer(client, "translate", source([1000]))


def test_start_that_raises_fails_its_own_request_alone(server, wire, gate):
    messages = [request("translate", source([first]), steps=2) for first in (160, 13, 170)]
    before, guilty, after = gate.together(server, wire, messages)
    with fails("INTERNAL", "cannot encode that"):
        guilty.result()
    assert [Answer(call.result())["sum"].tolist() for call in (before, after)] == [[[480, 800]], [[510, 850]]]
    wait_for_sequences(server, "translate", 0)


def test_metadata_asks_for_the_start_input_alone(client):
    metadata = client.get_model_metadata("translate")
    assert [(tensor.name, list(tensor.shape)) for tensor in metadata.inputs] == [("source", [-1, -1])]
    assert [tensor.name for tensor in metadata.outputs] == ["sum"]
