"""Finds the binary, and turns the arguments of `serve` into its command line."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path

Model = str | os.PathLike[str]
Value = str | int | float | os.PathLike[str]
Flag = Value | Sequence[Value] | None


class Command:
    """`stepserve serve`, all but its private addresses."""

    def __init__(self, models: Iterable[Model], flags: Mapping[str, Flag]) -> None:
        if sys.platform != "linux":
            raise RuntimeError("the server runs only on Linux; stepserve.Client can call one on another host")
        self._models = [_model(model) for model in models]
        self._binary, self.environment = _locate()
        self._values: dict[str, list[str]] = {}
        self._switches: list[str] = []
        for name, value in flags.items():
            self._add(name.replace("-", "_"), value)
        for name in ("tls_cert", "tls_key", "tls_client_ca"):
            if self._setting(name):
                raise ValueError(
                    f"{name} (or {_variable(name)}) is set, but stepserve.serve's private socket has no TLS; "
                    "for TLS, run `stepserve serve` and connect with stepserve.Client"
                )

    def arguments(self, target: str, metrics: str) -> list[str]:
        values = {"metrics": [metrics], **self._values, "listen": [target, *self._values.get("listen", ())]}
        # With `=` and `--`, a value or a folder may begin with a hyphen.
        options = [f"{_flag(name)}={value}" for name, given in values.items() for value in given]
        return [self._binary, "serve", *options, *self._switches, "--", *self._models]

    def token(self) -> str | None:
        """One that the server accepts, if it demands any."""
        file = self._setting("token_file")
        return Path(file).read_text().split()[0] if file else None

    def _add(self, name: str, value: Flag) -> None:
        if value is True:
            self._switches.append(_flag(name))
        elif value is False:
            self._expect_switch(name)
            self.environment.pop(_variable(name), None)
        elif value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            if values:
                self._values[name] = [_text(name, item) for item in values]

    def _expect_switch(self, name: str) -> None:
        """False adds nothing to the command line, so the server would miss `cuda_graphs=False` or a typo."""
        usage = subprocess.run(
            [self._binary, "serve", "--help"], env=self.environment, capture_output=True, text=True
        )
        found = re.search(rf"(?m)^ +{re.escape(_flag(name))}( <| |$)", usage.stdout)
        if usage.returncode == 0 and (not found or found[1] == " <"):
            problem = "takes a value" if found else "is not a flag of `stepserve serve`"
            raise TypeError(f"{name}=False turns a switch off, but {_flag(name)} {problem}")

    def _setting(self, name: str) -> str | None:
        return self._values[name][0] if name in self._values else self.environment.get(_variable(name))


def _locate() -> tuple[str, dict[str, str]]:
    try:
        from stepserve_server import locate
    except ModuleNotFoundError:
        if binary := shutil.which("stepserve"):
            return binary, dict(os.environ)
        raise FileNotFoundError(
            "stepserve.serve found no server: install the stepserve-server wheel that `make wheel` builds "
            f"({sys.executable} -m pip install target/dist/*.whl), or put the `stepserve` command on PATH"
        ) from None
    return locate()


def _model(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            "expected each model to be a folder, a GGUF file or 'hf:ORG/NAME', in an argument of its own, "
            f"got {type(model).__name__}; stepserve.export writes a module as a folder"
        )
    return os.path.expanduser(model)


def _text(name: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.path.expanduser(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        return str(value)
    raise TypeError(f"{name}: expected text, a number, a path or a list of those, got {value!r}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _variable(name: str) -> str:
    return f"STEPSERVE_{name.upper()}"
