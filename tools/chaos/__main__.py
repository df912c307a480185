"""Plays every fault on every transport, and exits with 1 if any promise is broken."""

import argparse
import itertools
import secrets
import sys
import tempfile

from tools.chaos.network import Network, enter_sandbox
from tools.chaos.rounds import FAULTS, Launch, Round, Violation

_TRANSPORTS = ("auto", "tcp", "grpc", "nixl")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10_000), help="picks victims and times")
    parser.add_argument("--transports", nargs="+", choices=_TRANSPORTS, default=_TRANSPORTS)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    arguments = parser.parse_args()
    enter_sandbox()
    rounds = list(itertools.product(arguments.transports, arguments.faults))
    calls = failed = 0
    with tempfile.NamedTemporaryFile("ab", prefix="cudarpc-chaos-", suffix=".log", delete=False) as log:
        print(f"Seed {arguments.seed}. The workers write to {log.name}", flush=True)
        launch = Launch(Network(), log)
        for transport, fault in rounds:
            played = Round(launch, transport, fault, arguments.seed)
            try:
                outcomes = played.play()
                calls += outcomes.total()
                verdict = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
            except Violation as violation:
                failed += 1
                verdict = f"FAILED: {violation}"
            print(f"{transport:5}{fault:12}{played.story or 'only `port` is open'}: {verdict}", flush=True)
    print(f"{calls} calls in {len(rounds)} rounds, of which {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
