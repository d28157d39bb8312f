"""Runs each check in a process of its own, so that a crash, a hang or a poisoned GPU costs only that one."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections import Counter
from collections.abc import Callable

from .host import Skipped

# What a check must leave for each of those after it.
RESERVE_SECONDS = 30


def run_isolated(check: Callable[[], str], seconds: float) -> tuple[str, str]:
    """The outcome, which is `passed`, `skipped` or `FAILED`, and its detail."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)

    def report() -> None:
        # A group of its own, so that its servers and compilers can be ended with it.
        os.setpgid(0, 0)
        try:
            sender.send(("passed", check()))
        except Skipped as reason:
            sender.send(("skipped", str(reason)))
        except Exception as error:
            sender.send(("FAILED", f"{type(error).__name__}: {error}"))

    child = context.Process(target=report)
    child.start()
    sender.close()
    assert child.pid
    try:
        return results.recv() if results.poll(seconds) else ("FAILED", f"it did not end in {seconds:.0f} s")
    except EOFError:
        child.join()
        return "FAILED", f"its process ended with {child.exitcode}"
    finally:
        child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()


def run_all(checks: dict[str, Callable[[], str]], deadline: float) -> Counter[str]:
    """Prints a result for every check by `deadline`, on the monotonic clock, and counts the outcomes."""
    tally: Counter[str] = Counter()
    for done, (name, check) in enumerate(checks.items()):
        left, later = max(deadline - time.monotonic(), 0), len(checks) - done - 1
        outcome, detail = run_isolated(check, max(left - later * RESERVE_SECONDS, left / (later + 1)))
        tally[outcome] += 1
        print(f"{outcome:8}{name:16}" + detail.replace("\n", "\n" + " " * 24), flush=True)
    return tally
