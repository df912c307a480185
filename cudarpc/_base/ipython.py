"""The IPython shell or Jupyter kernel in which this process may be running."""

import sys
from collections.abc import Callable
from typing import Any


def current_shell() -> Any:
    """None outside IPython, which this never imports."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


def on_cell_event(event: str, action: Callable[[], object]) -> Callable[[], None]:
    """Run `action` at each "pre_run_cell" or "post_run_cell". Returns a function that stops that."""
    if (shell := current_shell()) is None:
        return lambda: None

    def callback(_details: object) -> None:
        action()

    shell.events.register(event, callback)
    return lambda: shell.events.unregister(event, callback)
