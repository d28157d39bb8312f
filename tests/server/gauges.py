"""Readings of the server's metrics. Memory is released just after an answer is sent, so these wait."""

import json
import time

from harness import run, wait_until

MIB = 1 << 20


def steady(read, pause=0.1):
    """The value of `read()` once it has stopped changing."""

    def twice():
        first = read()
        time.sleep(pause)
        return [first] if read() == first else None

    return wait_until(twice, "a reading to hold still")[0]


def wait_for_value(read, expected, what):
    try:
        wait_until(lambda: read() == expected, what)
    except AssertionError:
        raise AssertionError(f"{what}: expected {expected}, got {read()}") from None


def batches_run(server, model):
    return server.metric("stepserve_batch_size_count", model=model)


def rows_run(server, model):
    return server.metric("stepserve_batch_size_sum", model=model)


def steps_before_it_ends(server, model, call, since):
    """Whether the model's count of batches passes `since` before the call is over."""
    wait_until(lambda: batches_run(server, model) > since or call.done(), "the call to step or end")
    return batches_run(server, model) > since


def wait_for_sequences(server, model, count):
    wait_for_value(lambda: server.metric("stepserve_sequences_active", model=model), count, "live sequences")


def queued_bytes(server):
    return json.loads(run("status", "--target", server.target, "--json").stdout)["queue_bytes"]


def wait_for_empty_queue(server):
    wait_for_value(lambda: queued_bytes(server), 0, "queued bytes")


def wait_for_baseline(server, active_bytes):
    """Nothing is live or waiting in any model, and tensor memory is back where it was."""
    for gauge in ("stepserve_sequences_active", "stepserve_requests_waiting"):
        wait_for_value(lambda gauge=gauge: server.metric(gauge), 0, gauge)
    wait_for_value(server.active_bytes, active_bytes, "active bytes")
