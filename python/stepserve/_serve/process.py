"""One running server: its private folder, its log and its supervisor."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from .command import Command

_LOG_TAIL_BYTES = 1 << 20
_MESSAGE_LINES = 40
_TEXT_RECORD = re.compile(r"\d{4}-\S+Z +([A-Z]+) (.*)")


class Process:
    def __init__(self, command: Command) -> None:
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._last_log = ""
        # A file, since a pipe that Python is too busy to read would block the server.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._folder = tempfile.mkdtemp(prefix="stepserve-sockets-", dir=_socket_parent())
        self.socket = Path(self._folder, "grpc")
        self.target = f"unix:{self.socket}"
        supervisor = [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py"))]
        server = command.arguments(self.target, f"unix:{self._folder}/metrics")
        try:
            self._supervisor = subprocess.Popen(
                [*supervisor, str(self._owner), self._folder, *server],
                env=command.environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                # Ctrl-C and a notebook's interrupt go to a whole process group.
                start_new_session=True,
            )
        except BaseException:
            self._clean_up()
            raise

    def has_ended(self) -> bool:
        return self._supervisor.poll() is not None

    def stop(self) -> None:
        # A forked child has a copy of this object, but the server is not its own.
        if os.getpid() != self._owner:
            return
        # If our process ignores SIGTERM, so does a supervisor that has only just started.
        while not self.has_ended():
            self._supervisor.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._supervisor.wait(1)
        self._clean_up()

    def log(self) -> str:
        with self._lock:
            if self._log.closed:
                return self._last_log
            # The server writes at the file's position, which pread leaves alone.
            start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES)
            text = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace")
        return text.partition("\n")[2] if start else text

    def problems(self) -> str:
        """The end of the log, without timestamps and routine lines."""
        records = map(_level_and_message, self.log().splitlines())
        lines = [message for level, message in records if level not in ("INFO", "DEBUG", "TRACE")]
        return "\n".join(lines[-_MESSAGE_LINES:]).strip()

    def _clean_up(self) -> None:
        self._last_log = self.log()
        with self._lock:
            self._log.close()
        # The supervisor does this too, unless it was killed.
        shutil.rmtree(self._folder, ignore_errors=True)


def _socket_parent() -> str:
    """A socket's path has at most 107 bytes, and `--listen` and gRPC give meanings to `,`, `%` and `?`."""
    usual = tempfile.gettempdir()
    return usual if re.fullmatch(r"[\w./-]{1,70}", usual, re.ASCII) else "/tmp"


def _level_and_message(line: str) -> tuple[str | None, str]:
    if record := _TEXT_RECORD.fullmatch(line):
        return record[1], record[2]
    try:
        fields = json.loads(line)
        return fields["level"], fields["message"]
    except (ValueError, TypeError, KeyError):
        # A usage error, a crash, or the rest of a long message.
        return None, line
