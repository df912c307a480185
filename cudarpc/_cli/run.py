"""`cudarpc run`: becomes a Python in which torch RPC is cudarpc."""

import argparse
import os
import sys
from typing import NoReturn

from cudarpc._cli.errors import UsageError
from cudarpc._torch_rpc.children import switch_children


def run(arguments: argparse.Namespace) -> NoReturn:
    """With `exec`, the program's `__main__`, path, signals and exit are those that Python gives it."""
    if not (arguments.module or arguments.script):
        raise UsageError("Give a script, or -m and a module. See `cudarpc run --help`")
    if arguments.module is None and not os.path.exists(arguments.script[0]):
        raise UsageError(f"There is no file {os.path.abspath(arguments.script[0])}")
    switch_children()
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []  # as torchrun starts us
    program = arguments.script if arguments.module is None else ["-m", *arguments.module, *arguments.script]
    os.execv(sys.executable, [sys.executable, *unbuffered, *program])
