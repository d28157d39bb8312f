"""Runs the stepserve binary as a user would: from an unrelated folder, with an empty environment."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import tritonclient.grpc as triton

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("STEPSERVE_BINARY", ROOT / "target/checked/release/stepserve")).resolve()

# Seconds before a wait counts as a hang. Only failing tests pay it, so it suits a loaded machine.
PATIENCE = float(os.environ.get("STEPSERVE_TEST_PATIENCE", "60"))

_SAMPLE = re.compile(r"([a-zA-Z_:][\w:]*)(?:\{(.*?)\})? (\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, what, timeout=PATIENCE):
    """Polls `condition` and returns its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what}")
        time.sleep(0.01)
    return value


def doubling(seconds):
    """Ever longer limits, for a test whose set-up must beat one. A slow machine only costs it more tries."""
    while seconds < PATIENCE:
        yield seconds
        seconds *= 2
    raise AssertionError(f"even {seconds / 2:g} s was not enough")


def environment(extra=None):
    """Next to nothing, so that the binary cannot lean on the caller's library or Python paths."""
    names = ("CUDA_VISIBLE_DEVICES", "TMPDIR")
    kept = {name: os.environ[name] for name in names if name in os.environ}
    return {"PATH": os.defpath, **kept, **{name: str(value) for name, value in (extra or {}).items()}}


def run(*args, env=None, cwd=None, input=None, timeout=PATIENCE):
    """Runs `stepserve ARGS` to its end and returns the `CompletedProcess`, with text output."""
    with tempfile.TemporaryDirectory() as elsewhere:
        return subprocess.run(
            [BINARY, *map(str, args)],
            cwd=cwd or elsewhere,
            env=environment(env),
            input=input or "",
            capture_output=True,
            text=True,
            timeout=timeout,
        )


class Server:
    """`stepserve serve MODELS ARGS` on free loopback ports, for the length of a `with` block.

    Entering waits until every model is warm or, with `wait=False`, only until the ports are open.
    """

    # The `transport` fixture replaces it.
    client_class = triton.InferenceServerClient

    def __init__(self, *models, args=(), env=None, wait=True):
        self._command = [
            str(BINARY),
            "serve",
            *(str(model) if str(model).startswith("hf:") else os.path.abspath(model) for model in models),
            *("--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--log-format", "json"),
            *map(str, args),
        ]
        self._env = environment(env)
        self._wait = wait
        self._clients = []
        self._last_log = None

    def __enter__(self):
        if not BINARY.is_file():
            raise AssertionError(f"{BINARY} is missing: run `make build-checked`, or set STEPSERVE_BINARY")
        self._folder = tempfile.TemporaryDirectory(prefix="stepserve-test-")
        # A file, not a pipe: a full pipe would block the server.
        self._log_path = Path(self._folder.name, "log")
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=self._folder.name,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.pid = self.process.pid
        try:
            self.target = self.wait_for_log("listening", lambda r: "127.0.0.1" in r["address"])["address"]
            self.metrics_target = self.wait_for_log("serving metrics")["address"]
            if self._wait:
                self.wait_for_log("ready", timeout=5 * PATIENCE)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, kind, error, traceback):
        if error is not None:
            print(f"server log:\n{self.log_tail()}")
        self.stop()

    def stop(self):
        """Ends the server without draining. Its log stays readable."""
        if self._last_log is not None:
            return
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        for client in self._clients:
            client.close()
        self._last_log = self.log_text
        self._folder.cleanup()

    def terminate(self):
        """Sends SIGTERM, which begins the drain."""
        self.process.send_signal(signal.SIGTERM)

    def wait_for_exit(self, timeout=PATIENCE):
        """The exit code."""
        return self.process.wait(timeout)

    def client(self):
        """A new tritonclient, closed when the server stops."""
        client = self.client_class(self.target)
        self._clients.append(client)
        return client

    def assert_sound(self):
        assert self.process.poll() is None, f"the server died:\n{self.log_tail()}"
        assert "panicked" not in self.log_text

    @property
    def log_text(self):
        return self._log_path.read_text(errors="replace") if self._last_log is None else self._last_log

    @property
    def log(self):
        """The JSON log records so far. Other lines, such as libtorch's own, are in `log_text` alone."""
        whole_lines = self.log_text.split("\n")[:-1]
        return [json.loads(line) for line in whole_lines if line.startswith("{")]

    def log_tail(self, lines=20):
        return "\n".join(line[:500] for line in self.log_text.splitlines()[-lines:])

    def wait_for_log(self, message, accept=lambda record: True, timeout=PATIENCE):
        """The first record with this message that `accept` likes."""

        def find():
            exit_code = self.process.poll()
            for record in self.log:
                if record.get("message") == message and accept(record):
                    return record
            assert exit_code is None, f"the server exited with {exit_code}:\n{self.log_tail()}"
            return None

        return wait_until(find, f"the log line {message!r}", timeout)

    def metrics_text(self):
        with _HTTP.open(f"http://{self.metrics_target}/metrics", timeout=PATIENCE) as response:
            return response.read().decode()

    def samples(self, name):
        """Every `(labels, value)` of one metric."""
        matches = filter(None, map(_SAMPLE.match, self.metrics_text().splitlines()))
        return [(dict(_LABEL.findall(m[2] or "")), float(m[3])) for m in matches if m[1] == name]

    def metric(self, name, **labels):
        """The sum of the samples that carry these labels. None at all is an error, not 0."""
        wanted = {(key, str(value)) for key, value in labels.items()}
        values = [value for found, value in self.samples(name) if wanted <= found.items()]
        assert values, f"no sample of {name} has the labels {labels}"
        return sum(values)

    def active_bytes(self):
        return int(self.metric("stepserve_memory_active_bytes"))

    def resident_bytes(self):
        return psutil.Process(self.pid).memory_info().rss

    def cpu_seconds(self):
        times = psutil.Process(self.pid).cpu_times()
        return times.user + times.system
