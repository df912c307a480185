"""The `cudarpc` command.

A subcommand is a module with `add_parser(subparsers)`, which adds its parser and returns it, and
`run(arguments) -> int`. It reports a failure by raising, and `UsageError` if the command line is to blame.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from cudarpc._cli import doctor, status, worker
from cudarpc._cli.errors import FAILURE, INTERRUPTED, USAGE, Parser, UsageError, describe, report
from cudarpc._cli.machine_checks import version_of

_SUBCOMMANDS: list[ModuleType] = [worker, status, doctor]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return USAGE
    command = f"{parser.prog} {arguments.command}"
    try:
        code: int = arguments.run(arguments)
        sys.stdout.flush()  # here, where a closed pipe can be caught
        return code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 128 + signal.SIGPIPE
    except Exception as error:
        if arguments.traceback:
            raise
        report(command, describe(error))
        return USAGE if isinstance(error, UsageError) else FAILURE


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="cudarpc",
        description="Run and inspect cudarpc workers. `cudarpc COMMAND --help` describes a command.",
        epilog="Exit codes: 0 success, 1 failure, 2 a wrong command line, 130 Ctrl-C.",
    )
    version = version_of("cudarpc") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"cudarpc {version}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for subcommand in _SUBCOMMANDS:
        subparser = subcommand.add_parser(subparsers)
        subparser.add_argument("--traceback", action="store_true", help="show an error's traceback")
        subparser.set_defaults(run=subcommand.run)
    return parser
