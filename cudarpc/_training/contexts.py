"""The autograd context in which this thread's calls are made."""

from cudarpc.agent import current_context


def open_context_id() -> int | None:
    context = current_context()
    return None if context is None else context.id
