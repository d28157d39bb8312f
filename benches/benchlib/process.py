"""Child processes: what they use, and how they are stopped."""

import contextlib
import os
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchlib import WORK, BenchError


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[str]
    log: Path
    launched: float

    def family(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            raise self.failure(f"exited with {self.process.returncode}")
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def resident_bytes(self) -> int:
        """Over all its processes, counting once a file or shared region that several of them map.

        PSS would do that too, but would also discount the libraries that another server has loaded.
        """
        anonymous = 0
        mapped: dict[str, int] = defaultdict(int)
        for process in self.family():
            for region in process.memory_maps():
                anonymous += region.anonymous
                mapped[region.path] = max(mapped[region.path], region.rss - region.anonymous)
        return anonymous + sum(mapped.values())

    def peak_resident_bytes(self) -> int:
        """The most that its first process has held at once: the kernel's VmHWM."""
        status = Path(f"/proc/{self.family()[0].pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def reset_peak(self) -> None:
        """Lowers that peak to what is resident now."""
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def cpu_seconds(self) -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in self.family()))

    def failure(self, what: str) -> BenchError:
        return BenchError(f"{self.name} {what}. {self.log} ends:\n{self.log.read_text()[-2000:]}")


@contextlib.contextmanager
def launch(
    name: str, command: Sequence[object], env: Mapping[str, str] | None = None, *, pipes: bool = False
) -> Iterator[Child]:
    """Runs `command` for the length of the block. With `pipes`, only standard error goes to its log."""
    log = WORK / f"logs/{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    launched = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE if pipes else subprocess.DEVNULL,
            stdout=subprocess.PIPE if pipes else output,
            stderr=output,
            text=True,
        )
    child = Child(name, process, log, launched)
    try:
        yield child
    finally:
        _stop(child)


def _stop(child: Child) -> None:
    if child.process.poll() is not None:
        return
    family = child.family()
    child.process.send_signal(signal.SIGINT)
    # Waiting this way also closes the pipes.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.process.communicate(timeout=10)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    child.process.wait()
