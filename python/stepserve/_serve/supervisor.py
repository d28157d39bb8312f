"""A script that runs the server, and stops it on SIGTERM or once its owner has gone.

    supervisor.py OWNER_PID FOLDER COMMAND...

It is a process of its own because an owner that is killed can do nothing. The kernel's parent-death signal
would not do for the owner, since it comes when the starting *thread* ends. Nor would a pipe, which the
owner's forked children keep open.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys

PR_SET_PDEATHSIG = 1
POLL_SECONDS = 0.2
# Longer than the server takes to store its durable sequences.
STOP_SECONDS = 10
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def supervise(owner: int, command: list[str]) -> int:
    awaited, supervisor = {*STOP_SIGNALS, signal.SIGCHLD}, os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    # The owner may have ignored these, as a shell's background job does, and that is inherited.
    for number in awaited:
        signal.signal(number, signal.SIG_DFL)

    def prepare() -> None:
        # This process has one thread, so the server ends exactly when it does.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != supervisor:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    server = subprocess.Popen(command, preexec_fn=prepare)
    while server.poll() is None and os.getppid() == owner:
        received = signal.sigtimedwait(awaited, POLL_SECONDS)
        if received and received.si_signo in STOP_SIGNALS:
            break
    if server.returncode is None:
        return stop(server)
    if server.returncode < 0:
        fatal = -server.returncode
        cause = ", perhaps for lack of memory" if fatal == signal.SIGKILL else ""
        print(f"the server was ended by signal {fatal} ({signal.strsignal(fatal)}){cause}")
    return server.returncode


def stop(server: "subprocess.Popen[bytes]") -> int:
    # SIGTERM would drain, and so wait for sequences that nobody is left to continue.
    server.send_signal(signal.SIGINT)
    try:
        return server.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        print(f"the server did not stop within {STOP_SECONDS} s, and was killed")
        server.kill()
        return server.wait()


def main() -> None:
    owner, folder, *command = sys.argv[1:]
    try:
        sys.exit(supervise(int(owner), command) != 0)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
