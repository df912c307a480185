"""`cudarpc doctor`: whether cudarpc works on this machine, or why a worker cannot be reached."""

import argparse
import dataclasses
import json
from typing import Any

from cudarpc._cli import credentials, targets
from cudarpc._cli.errors import FAILURE, OK, printable
from cudarpc._cli.findings import Finding
from cudarpc._cli.machine_checks import check_machine
from cudarpc._cli.worker_checks import check_target

_DESCRIPTION = f"""\
With no address, check this machine: versions, devices, the token and the network,
and then each lane, between real processes and on the GPU if there is one.

With an address, say whether that worker can be reached from here, and if not, why.
For a rendezvous, do that for each of its workers.

{targets.HELP}"""

_EPILOG = """\
exit codes: 0 no fault, 1 a fault, or with --strict a warning

examples:
  cudarpc doctor
  cudarpc doctor node2:50051
  cudarpc doctor tcp://node1:29500 --json"""


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "doctor",
        help="check this machine, or why a worker cannot be reached",
        usage="%(prog)s [ADDRESS] [options]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
    )
    add = parser.add_argument
    add("address", nargs="?", metavar="ADDRESS", help="a worker or a rendezvous")
    add("--json", action="store_true", help="print each finding as a line of JSON")
    add("--strict", action="store_true", help="fail on a warning too")
    targets.add_timeout_flag(parser)
    credentials.add_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    secrets = credentials.Credentials(arguments)
    if arguments.address is None:
        findings = check_machine(secrets)
    else:
        findings = check_target(targets.parse(arguments.address), secrets, arguments.timeout)
    levels = []
    for finding in findings:
        levels.append(finding.level)
        print(json.dumps(dataclasses.asdict(finding)) if arguments.json else _lines(finding), flush=True)
    faults, warnings = levels.count("fault"), levels.count("warning")
    if not arguments.json:
        print(f"\n{_count(faults, 'fault').capitalize()} and {_count(warnings, 'warning')}.")
    return FAILURE if faults or (warnings and arguments.strict) else OK


def _lines(finding: Finding) -> str:
    level = finding.level if finding.level == "ok" else finding.level.upper()
    line = f"{level:<8} {finding.check:<11} {printable(finding.text)}"
    return f"{line}\n{'':<21}-> {printable(finding.advice)}" if finding.advice else line


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"
