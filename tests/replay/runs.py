"""Runs `stepserve replay`, and reads what it and the recorder write."""

import contextlib
import json
import subprocess
from dataclasses import dataclass, field

from harness import BINARY, environment, run
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory

OK, CANCELLED, INVALID_ARGUMENT = 0, 1, 3


def replay(*args, code=0):
    """The summary, with the command's standard error under `stderr`."""
    result = run("replay", *args, "--json")
    assert result.returncode == code, result.stdout + result.stderr
    return {**json.loads(result.stdout), "stderr": result.stderr}


def refusal(*args):
    result = run("replay", *args)
    assert result.returncode == 2, result.stdout + result.stderr
    return result.stderr


@contextlib.contextmanager
def replaying(*args, **streams):
    """A replay in the background, killed when the block ends."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    command = [BINARY, "replay", *map(str, args)]
    with subprocess.Popen(command, **{"env": environment(), "text": True, **streams}) as process:
        try:
            yield process
        finally:
            process.kill()


def line(model, name, values, **keys):
    tensor = {"name": name, "datatype": "FP32", "shape": [1, len(values)], "data": values}
    return {"model_name": model, "inputs": [tensor], **keys}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class Exchange:
    request: object
    time_ns: int
    responses: list = field(default_factory=list)
    end: object = None


def exchanges(*paths):
    """Each request of a recording, read by the `mcap` package with nothing but the schemas in the file."""
    found = {}
    for path in paths:
        with path.open("rb") as file:
            reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
            for _, channel, message, decoded in reader.iter_decoded_messages(log_time_order=False):
                if channel.topic == "/requests":
                    assert decoded.number not in found
                    found[decoded.number] = Exchange(decoded, message.log_time)
                elif channel.topic == "/responses":
                    found[decoded.number].responses.append(decoded)
                else:
                    assert found[decoded.number].end is None
                    found[decoded.number].end = decoded
    return list(found.values())


def metadata(path, name):
    with path.open("rb") as file:
        return [record.metadata for record in make_reader(file).iter_metadata() if record.name == name]
