"""The trailer `stepserve-reason`, and what `replay` makes of the reasons in a recording."""

import pytest
from harness import Server, wait_until
from mcap.reader import make_reader
from mcap.writer import Writer
from mcap_protobuf.decoder import DecoderFactory
from server.calls import f32, fails
from server.folders import write_model
from server.gauges import wait_for_sequences
from server.programs import Counter
from server.wire import Wire, request

from replay.runs import exchanges, replay
from replay.traffic import ENGINE

ONE = {"add": f32([[1, 0]])}


def reason_of(status, call):
    with fails(status) as caught:
        call()
    return dict(caught.value.trailing_metadata()).get("stepserve-reason")


def test_a_trailer_tells_apart_causes_that_share_a_status(tmp_path):
    model = write_model(tmp_path / "m", Counter(), max_sequences=1)
    with Server(model, args=["--drain-timeout", "2s"]) as server, Wire(server) as wire:

        def send(**parameters):
            return lambda: wire.infer(request("m", ONE, **parameters))

        assert reason_of("INVALID_ARGUMENT", send(sequence_id=1)) == "unknown_sequence"
        assert reason_of("INVALID_ARGUMENT", send(steps=-1)) is None
        send(sequence_id=1, sequence_start=True)()
        assert reason_of("UNAVAILABLE", send(sequence_id=2, sequence_start=True)) is None

        running = wire.begin(request("m", ONE, sequence_id=1, steps=10_000_000, every=10_000_000))
        wait_until(lambda: server.metric("stepserve_rows_total") > 1, "the rollout to begin")
        server.terminate()
        assert reason_of("ABORTED", running.result) == "stopping"


def without_fields(source, target, fields):
    """Copies a recording, leaving these fields out of its ends."""
    with source.open("rb") as file, target.open("wb") as out:
        reader, writer = make_reader(file, decoder_factories=[DecoderFactory()]), Writer(out)
        writer.start()
        for record in reader.iter_metadata():
            writer.add_metadata(record.name, record.metadata)
        channels = {}
        for schema, channel, message, decoded in reader.iter_decoded_messages(log_time_order=False):
            if channel.id not in channels:
                schema_id = writer.register_schema(schema.name, schema.encoding, schema.data)
                channels[channel.id] = writer.register_channel(channel.topic, "protobuf", schema_id)
            for name in fields if channel.topic == "/ends" else ():
                decoded.ClearField(name)
            writer.add_message(channels[channel.id], message.log_time, decoded.SerializeToString(), 0)
        writer.finish()
    return target


@pytest.fixture(scope="module")
def missed(tmp_path_factory):
    """A recording of a request that came after its sequence had expired."""
    folder = tmp_path_factory.mktemp("missed")
    model = write_model(folder / "m", Counter(), idle_timeout="50ms")
    with Server(model, args=[*ENGINE, "--record", folder / "r.mcap"]) as server, Wire(server) as wire:
        wire.infer(request("m", ONE, sequence_id=1, sequence_start=True))
        wait_for_sequences(server, "m", 0)
        with fails("INVALID_ARGUMENT"):
            wire.infer(request("m", ONE, sequence_id=1))
    return folder / "r.mcap"


# The oldest recordings hold only the message, and newer ones must not depend on it.
@pytest.mark.parametrize("lacking", ["reason", "message"])
def test_a_request_that_missed_its_sequence_misses_it_again(missed, tmp_path, lacking):
    assert [found.end.reason for found in exchanges(missed)] == ["", "unknown_sequence"]
    # Without lifetimes, only the failure shows that the sequence had expired.
    recording = without_fields(missed, tmp_path / "r.mcap", [lacking, "lifetime_microseconds"])
    model = write_model(tmp_path / "m", Counter(), idle_timeout="1h")
    summary = replay(recording, "--model", model, *ENGINE, "--speed", "max", "--verify")
    assert (summary["requests"], summary["failed"], summary["mismatched"]) == (2, 0, 0)
