"""A command, such as ssh or srun, that ends with this process however that ends."""

import contextlib
import dataclasses
import os
import queue
import selectors
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence

from cudarpc._base.text import as_text
from cudarpc._base.threads import start_thread

_QUOTED_BYTES = 4000
_TERMINATE_SECONDS = 5

# Runs between fork and the command, where code of this process, which has threads, is not safe.
# Ctrl-C reaches the whole process group, and is for the driver to handle.
_PRELUDE = """
import ctypes, os, signal, sys
parent, ending, *command = sys.argv[1:]
signal.signal(signal.SIGINT, signal.SIG_IGN)
for number in (int(ending), signal.SIGPIPE):
    signal.signal(number, signal.SIG_DFL)
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(int(ending)))  # PR_SET_PDEATHSIG
if os.getppid() != int(parent):
    sys.exit(1)

def pass_on(number, _frame):
    signal.signal(number, signal.SIG_IGN)
    os.killpg(0, number)

if os.getpgrp() == os.getpid():  # stay, since the command may be a script that passes no signal on
    signal.signal(int(ending), pass_on)
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        sys.exit(status if status >= 0 else 128 - status)
try:
    os.execvp(command[0], command)
except OSError as error:
    print(f"{command[0]}: {error.strerror}", file=sys.stderr)
    sys.exit(127)
"""


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A command, and how to run it."""

    argv: Sequence[str]
    environment: Mapping[str, str]
    keeps_terminal: bool = False
    """Whether it may prompt. Only for a command that goes on ignoring SIGINT."""
    shares_output: bool = False
    """Whether it gets this process's standard error, and `Tethered.shared_stdout`."""
    ending: signal.Signals = signal.SIGTERM


class Tethered:
    """A running command, with a thread that reads its output and one that writes its input."""

    def __init__(
        self,
        invocation: Invocation,
        on_stdout: Callable[[bytes], None],
        on_stderr: Callable[[bytes], None],
        on_end: Callable[[], None],
    ) -> None:
        """The callbacks run on the reading thread, as does the `data` of any other key in `selector`."""
        self._invocation = invocation
        self._on_stdout, self._on_stderr, self._on_end = on_stdout, on_stderr, on_end
        self._input: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._printed = b""
        self._started = threading.Event()
        self.ended = threading.Event()
        self.selector = selectors.PollSelector()
        self.shared_stdout: int | None = None
        """The descriptor under which the command has this process's standard output."""

    def start(self) -> None:
        # The kernel signals the command when the thread that started it ends, so that thread outlives it.
        start_thread("cudarpc-launcher", self._run)
        self._started.wait()

    def write(self, data: bytes) -> None:
        """Never blocks, and an interrupt cannot cut it short."""
        self._input.put(data)

    def close_input(self) -> None:
        self._input.put(None)

    def end(self, timeout: float) -> None:
        """Close its input, and signal it if it has not ended after `timeout` seconds."""
        self.close_input()
        self._started.wait(_TERMINATE_SECONDS)  # Ctrl-C may have cut `start` short
        if self._process is not None and not self.ended.wait(timeout):
            self._process.send_signal(self._invocation.ending)
            if not self.ended.wait(_TERMINATE_SECONDS):
                kill = os.kill if self._invocation.keeps_terminal else os.killpg
                with contextlib.suppress(ProcessLookupError):
                    kill(self._process.pid, signal.SIGKILL)
                self.ended.wait(_TERMINATE_SECONDS)

    def note(self, printed: bytes) -> None:
        """Keep what the command printed, for `quotation`."""
        self._printed = (self._printed + printed)[-_QUOTED_BYTES:]

    def quotation(self) -> str:
        """The end of an error's message."""
        if self._invocation.shares_output and not self._printed:
            return "Its error is above"
        lines = as_text(self._printed).strip().splitlines()
        return "\n    ".join(["It printed:", *lines]) if lines else "It printed nothing"

    @property
    def status(self) -> int | None:
        return None if self._process is None else self._process.returncode

    def _run(self) -> None:
        try:
            self._process = process = self._spawn()
            _running.add(self)
            self._started.set()
            start_thread("cudarpc-launcher-input", self._write_input, process)
            self._read_output(process)
        except Exception as error:
            self.note(f"{type(error).__name__}: {error}\n".encode())
            if self._process is not None:
                self._process.send_signal(self._invocation.ending)
        finally:
            self.close_input()
            if self._process is not None:
                self._process.wait()
                for pipe in filter(None, (self._process.stdout, self._process.stderr)):
                    pipe.close()
            self._on_end()
            self.ended.set()
            self._started.set()

    def _spawn(self) -> subprocess.Popen[bytes]:
        how = self._invocation
        prelude = [sys.executable, "-I", "-S", "-c", _PRELUDE, str(os.getpid()), str(int(how.ending))]
        with contextlib.ExitStack() as afterwards:
            if how.shares_output:
                self.shared_stdout = os.dup(1)
                afterwards.callback(os.close, self.shared_stdout)
            return subprocess.Popen(
                [*prelude, *how.argv],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if how.shares_output else subprocess.PIPE,
                pass_fds=[] if self.shared_stdout is None else [self.shared_stdout],
                env=how.environment,
                start_new_session=not how.keeps_terminal,
            )

    def _write_input(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin as pipe:
            while (data := self._input.get()) is not None:
                rest = memoryview(data)
                while rest:
                    rest = rest[pipe.write(rest) :]

    def _read_output(self, process: subprocess.Popen[bytes]) -> None:
        readers = {process.stdout: self._on_stdout, process.stderr: self._on_stderr}
        unfinished = {pipe.fileno(): reader for pipe, reader in readers.items() if pipe is not None}
        for fd in unfinished:
            self.selector.register(fd, selectors.EVENT_READ)
        while unfinished:
            # What the command leaves behind, such as ssh's ControlMaster, may keep its pipes open.
            exited = process.poll() is not None
            ready = self.selector.select(0 if exited else 0.2)
            if exited and not ready:
                break
            for key, _ in ready:
                if key.fd not in unfinished:
                    key.data()
                    continue
                data = os.read(key.fd, 1 << 16)
                unfinished[key.fd](data)
                if not data:
                    self.selector.unregister(key.fd)
                    del unfinished[key.fd]

    def _disown(self) -> None:
        assert self._process is not None
        with open(os.devnull, "r+b") as placeholder:
            for pipe in (self._process.stdin, self._process.stdout, self._process.stderr):
                if pipe is not None and not pipe.closed:  # not close: its object still owns the number
                    os.dup2(placeholder.fileno(), pipe.fileno(), inheritable=False)


_running: weakref.WeakSet[Tethered] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    """A forked child, such as a DataLoader's, must not keep a command's input open."""
    for command in list(_running):
        command._disown()
    _running.clear()


os.register_at_fork(after_in_child=_after_fork_in_child)
