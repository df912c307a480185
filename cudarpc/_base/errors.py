"""The errors that cudarpc raises. Each message names the worker concerned."""

import concurrent.futures
import contextlib
import logging
import pickle


class RpcError(RuntimeError):
    """The base of every error that comes from cudarpc and not from a user's function."""


class RpcTimeoutError(RpcError, TimeoutError):
    """A call, a wait or joining the group took too long. The worker may well be alive."""


class WorkerLostError(RpcError):
    """A worker died, went silent or left. A call that was under way may or may not have run."""


class UnknownWorkerError(RpcError):
    """No worker of that name or rank has joined the group."""


class ReferenceLostError(RpcError):
    """The value behind an RRef is gone, or will never be made."""


class AuthError(RpcError):
    """A peer has another token, or a certificate that is not trusted."""


class MessageTooLargeError(RpcError):
    """A message is over either worker's `max_message_bytes`, or one of the two has no memory for it."""


class SerializationError(RpcError, pickle.PicklingError, TypeError):
    """A function, argument or result could not be pickled or unpickled.

    The other two bases are what torch RPC raises in this case.
    """


class MisuseError(RpcError, TypeError, ValueError):
    """A worker's name or rank is malformed, or an `async_execution` function returned no future.

    Programs written for torch RPC expect any of its three bases.
    """


class RemoteError(RpcError):
    """Stands in for a remote exception that cannot be rebuilt here, and carries its text."""


class CallCancelledError(RpcError, concurrent.futures.CancelledError):
    """The future was cancelled."""


class OwnerLostError(ReferenceLostError, WorkerLostError):
    """A reference was lost together with its owner, so either `except` clause catches it."""


def describe(error: BaseException) -> str:
    """One line with the type and the message."""
    try:
        return f"{type(error).__name__}: {error}"
    except BaseException:
        return type(error).__name__


def log_exception(message: str) -> None:
    """Log the exception that is being handled. It never raises, whatever a log handler does."""
    with contextlib.suppress(BaseException):
        logging.getLogger("cudarpc").exception(message)
