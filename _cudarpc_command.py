"""Starts the `cudarpc` command. It is outside the package, so that it runs before torch is imported."""

import os
import signal


def main() -> int:
    """Ctrl-C in the seconds that importing takes would print a traceback."""
    handler = signal.getsignal(signal.SIGINT)
    if handler != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, _frame: os._exit(128 + number))
    from cudarpc import _cli

    signal.signal(signal.SIGINT, handler)
    return _cli.main()
