"""`cudarpc status`: a running group's workers, from outside it."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator

from cudarpc._cli import credentials, targets
from cudarpc._cli.asking import ask_any
from cudarpc._cli.connecting import WorkerAddress
from cudarpc._cli.errors import OK, printable
from cudarpc._cli.findings import Fault
from cudarpc._cli.status_table import as_json, as_text, stacks_of
from cudarpc._proto.observability_pb2 import GroupStatus

DEGRADED = 3


def run(arguments: argparse.Namespace) -> int:
    group = _KnownWorkers(arguments)

    def render(status: GroupStatus) -> str:
        if arguments.json:
            return json.dumps(as_json(status, arguments.stacks))
        return f"{as_text(status)}\n\n{stacks_of(status)}" if arguments.stacks else as_text(status)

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


class _KnownWorkers:
    """Remembers the workers, so that watching outlasts the one that was asked."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._target = targets.parse(arguments.address)
        self._credentials = credentials.Credentials(arguments)
        self._timeout: float = arguments.timeout
        self._stacks: bool = arguments.stacks
        self._known: list[WorkerAddress] = []

    def status(self) -> GroupStatus:
        if self._known:
            with contextlib.suppress(Fault):
                return self._ask(self._known)
            self._known = []
        return self._ask(targets.candidates(self._target, self._credentials, self._timeout))

    def _ask(self, addresses: list[WorkerAddress]) -> GroupStatus:
        asked, status = ask_any(addresses, self._credentials, self._timeout, self._stacks)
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
