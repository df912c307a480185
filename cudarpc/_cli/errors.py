"""How the command fails: one line on stderr, and an exit code."""

import argparse
import sys
from typing import Any, NoReturn

from cudarpc._base import errors

OK, FAILURE, USAGE, INTERRUPTED = 0, 1, 2, 130


class CommandError(Exception):
    """The command failed, and the message says all that the user needs."""


class UsageError(CommandError):
    """The command line is wrong in a way that argparse cannot see."""


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """A subcommand would leave these to the main parser, whose help does not list its flags."""
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return namespace, unknown

    def error(self, message: str) -> NoReturn:
        report(self.prog, f"{message}. See `{self.prog} --help`")
        sys.exit(USAGE)


def describe(error: BaseException) -> str:
    speaks_for_itself = isinstance(error, CommandError | errors.RpcError | ValueError | OSError)
    if speaks_for_itself and str(error):
        return str(error)
    return errors.describe(error).removesuffix(": ")


def printable(text: str) -> str:
    """`text` on one line, with anything that a terminal would act on spelled out."""
    line = " ".join(part.strip() for part in text.splitlines())
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def report(command: str, message: str) -> None:
    print(f"{command}: error: {printable(message)}", file=sys.stderr)
