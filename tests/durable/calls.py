"""What the tests of durable sequences all do."""

from server.calls import f32, infer

ONE = {"add": f32([[1, 10]])}
NEVER = ["--checkpoint-every", "1h"]


def kill(server):
    server.process.kill()
    server.wait_for_exit()


def total(server, id, model="counter", **parameters):
    return infer(server.client(), model, ONE, sequence_id=id, **parameters)["sum"][0, 0]
