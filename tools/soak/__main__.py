"""Long runs on loopback. Exits with 1 if any figure is out of bounds."""

import argparse
import sys

from tools.soak import calls, crowd, losses

_PARTS = {"calls": calls.run, "crowd": crowd.run, "losses": losses.run, "gil": losses.hold_the_gil}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.soak", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument(
        "--transports", nargs="+", choices=("auto", "tcp", "grpc"), default=["auto", "tcp", "grpc"]
    )
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    problems = [
        f"FAILED {part} on {transport}: {problem}"
        for part in arguments.parts
        for transport in arguments.transports
        for problem in _PARTS[part](transport)
    ]
    print("\n".join(problems) or "Every figure is within bounds")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
