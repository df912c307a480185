"""The autograd context in which this thread's calls are made."""

from cudarpc.agent import opened_context, running_call


def open_context_id() -> int | None:
    call = running_call.get()
    context = opened_context.get() or (call.context if call is not None else None)
    return None if context is None else context.id
