"""`cudarpc status`: a running group's workers, from outside it."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from cudarpc._cli import credentials, targets
from cudarpc._cli.asking import ask_any
from cudarpc._cli.connecting import Address
from cudarpc._cli.errors import OK, printable
from cudarpc._cli.findings import Fault
from cudarpc._cli.status_table import as_json, as_text
from cudarpc._proto.watching_pb2 import GroupStatus

DEGRADED = 3

_DESCRIPTION = f"""\
Show the workers of a running group: their lanes, calls, bytes, references and
remat memory. One worker is asked, and it asks the others. The token is needed,
but is never sent.

{targets.HELP}"""

_EPILOG = """\
columns:
  IN FLIGHT         its calls that others have not answered
  QUEUED, RUNNING   others' calls that it has not started; has not finished
  MADE, SERVED      calls since it started; then their bytes, out and in
  OWNS, HOLDS       values that it keeps for RRefs; RRefs that it has
  CLIENTS           those of SERVED that came from gRPC clients
  REMAT             resident bytes and budget, for each device

exit codes: 0 every worker answered, 3 some did not, 1 none could be asked

examples:
  cudarpc status node1:50051
  cudarpc status tcp://node1:29500 --watch"""


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "status",
        help="show the workers of a running group",
        usage="%(prog)s [ADDRESS] [options]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
    )
    add = parser.add_argument
    add("address", nargs="?", default="env://", metavar="ADDRESS", help="(default: env://)")
    add("--json", action="store_true", help="print every field, as one line of JSON")
    add("--watch", action="store_true", help="repeat until Ctrl-C, even if the group goes away")
    add("--interval", type=_interval, default=1, metavar="SECONDS", help="for --watch (default: 1)")
    targets.add_timeout_flag(parser)
    credentials.add_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    group = _Group(arguments)
    render = (lambda status: json.dumps(as_json(status))) if arguments.json else as_text
    status = group.status()
    if not arguments.watch:
        print(render(status))
        answered = sum(row.state == row.STATE_UP for row in status.workers)
        return OK if answered >= max(len(status.workers), status.world_size) else DEGRADED
    text = render(status)
    with _display(arguments.json) as show:
        while True:
            show(text)
            time.sleep(arguments.interval)
            try:
                text = render(group.status())
            except Fault as fault:
                text = json.dumps({"error": str(fault)}) if arguments.json else printable(str(fault))


def _interval(text: str) -> float:
    return targets.seconds(text, most=24 * 3600)


class _Group:
    """Remembers the workers, so that watching outlasts the one that was asked."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._target = targets.parse(arguments.address)
        self._credentials = credentials.Credentials(arguments)
        self._timeout: float = arguments.timeout
        self._known: list[Address] = []

    def status(self) -> GroupStatus:
        if self._known:
            with contextlib.suppress(Fault):
                return self._ask(self._known)
            self._known = []
        return self._ask(targets.candidates(self._target, self._credentials, self._timeout))

    def _ask(self, addresses: list[Address]) -> GroupStatus:
        asked, status = ask_any(addresses, self._credentials, self._timeout)
        others = (row for row in status.workers if row.state == row.STATE_UP and row.name != status.asked)
        self._known = [asked, *map(targets.address_of, others)]
        return status


@contextlib.contextmanager
def _display(as_lines: bool) -> Iterator[Callable[[str], None]]:
    """On a terminal each text replaces the last. Elsewhere it follows."""
    if as_lines or not sys.stdout.isatty():
        yield lambda text: print(text if as_lines else f"{time.strftime('%X')}\n{text}\n", flush=True)
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:

        def show(text: str) -> None:
            live.update(
                Text(f"{time.strftime('%X')}\n{text}", no_wrap=True, overflow="ellipsis"), refresh=True
            )

        yield show
