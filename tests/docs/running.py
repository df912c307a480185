"""Runs a page's examples in a puppet, as the cells of one notebook."""

import ast
import fcntl
import multiprocessing
import os
import subprocess
import sys
import types
from pathlib import Path

from tests.docs.pages import examples_in, needs_device
from tests.puppets import TIMEOUT, free_port

SPARES = 8
RANKS = 2


class Spare:
    """Stands in for the `Popen` of a `python -c`, which would take seconds to import torch.

    It is forked before the page starts any thread, and waits for its command.
    """

    stderr = None

    def __init__(self, earlier):
        context = multiprocessing.get_context("fork")
        self._commands, theirs = context.Pipe()
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = open(our_input, "wb", 0), open(our_output, "rb", 0)  # noqa: SIM115
        self._process = context.Process(target=self._obey, args=(theirs, their_input, their_output, earlier))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()
        os.close(their_input)
        os.close(their_output)

    def _obey(self, commands, stdin, stdout, earlier):
        for spare in (*earlier, self):
            for end in (spare._commands, spare.stdin, spare.stdout):
                end.close()
        code, environment, shared_stdout = commands.recv()
        commands.close()
        os.environ.update(environment)
        if shared_stdout is not None:  # it is a supervisor
            pages_output = fcntl.fcntl(1, fcntl.F_DUPFD, shared_stdout + 1)
            os.dup2(stdin, 0)
            os.dup2(stdout, 1)
            os.dup2(pages_output, shared_stdout)
        exec(code, vars(sys.modules["__main__"]))

    def start(self, code, environment, shared_stdout=None):
        self._commands.send((code, environment, shared_stdout))
        return self

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def kill(self):
        self._process.kill()


def run_page(name, text, directory):
    from tests import internals

    if needs_device(text):
        from tests import simdev
    os.chdir(directory)
    sys.path.insert(0, str(directory))
    sys.modules["__main__"] = notebook = types.ModuleType("__main__")
    printed = Path(directory, ".printed")
    os.dup2(os.open(printed, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    sys.stdout = open(1, "w", buffering=1)  # noqa: SIM115
    spares = []
    for _ in range(SPARES):
        spares.append(Spare(spares))
    unused = iter(spares)

    def popen(command, **options):
        if options["pass_fds"] and (spare := next(unused, None)):  # it is for `local_cluster`
            return spare.start(command[-1], {}, *options["pass_fds"])
        return subprocess.Popen(command, **options)

    tether = internals.module("launchers._tether")
    tether.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": popen})
    try:
        for example in examples_in(text):
            os.truncate(printed, 0)
            if example.each_rank:
                _run_as_torchrun_does(example.code, unused)
            else:
                exec(compile(example.code, name, "exec"), vars(notebook))
            lines = printed.read_text().splitlines()
            for promised in example.promised:
                assert promised in lines, f"{name} promises {promised!r}, but it prints {lines}"
        assert not needs_device(text) or simdev.races() == []
    finally:
        for spare in spares:
            spare.kill()


def _run_as_torchrun_does(code, spares):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(RANKS)}
    ranks = [
        next(spares).start(ast.unparse(code), shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(RANKS)
    ]
    assert [rank.wait(TIMEOUT / 4) for rank in ranks] == [0] * RANKS
