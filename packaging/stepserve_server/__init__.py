"""The launcher in the stepserve-server wheel. It runs the binary on the libtorch of the installed PyTorch."""

import os
import re
import signal
import sys
from importlib.util import find_spec

# Every command pays for these imports, so pathlib and importlib.metadata stay out.
_HOME = os.path.dirname(os.path.abspath(__file__))


def locate() -> tuple[str, dict[str, str]]:
    """The binary, and the environment to run it in. `stepserve.serve` calls this too.

    Raises:
        RuntimeError: The PyTorch release that the binary was built for is not installed.
    """
    # A variable, unlike a run path, reaches a PyTorch in another site folder, such as the system's.
    folders = filter(None, [_libtorch(), os.environ.get("LD_LIBRARY_PATH")])
    return os.path.join(_HOME, "stepserve"), {**os.environ, "LD_LIBRARY_PATH": ":".join(folders)}


def main() -> None:
    """The `stepserve` command. It becomes the binary, which so gets its signals and sets its exit code."""
    # Python ignores this one, and the binary would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        binary, environment = locate()
        try:
            os.execve(binary, ["stepserve", *sys.argv[1:]], environment)
        except OSError as error:
            raise RuntimeError(f"cannot run {binary}: {error.strerror}") from error
    except RuntimeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _libtorch() -> str:
    """Only reads PyTorch's files, since importing it takes seconds."""
    release = _read(_HOME, "torch-release").strip()
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        problem = "none is installed"
    else:
        home = os.path.dirname(spec.origin)
        version = re.search(r"""(?m)^__version__\b.*?["']((\d+\.\d+).*?)["']""", _read(home, "version.py"))
        if version is None:
            problem = f"the one in {home} does not give its version"
        elif version[2] != release:
            problem = f"{home} is {version[1]}"
        elif not os.path.isfile(os.path.join(home, "lib/libtorch_cpu.so")):
            problem = f"{home} has no lib/libtorch_cpu.so"
        else:
            return os.path.join(home, "lib")
    raise RuntimeError(
        f"stepserve-server needs PyTorch {release}, but {problem}; "
        f"install it with: {sys.executable} -m pip install 'torch=={release}.*'"
    )


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), encoding="utf-8") as file:
            return file.read()
    except FileNotFoundError:
        return ""
