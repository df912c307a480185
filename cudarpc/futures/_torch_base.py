"""What `torch.futures.wait_all` and `collect_all` see of a CUDAFuture.

They work on the C++ base class and never call an overridden method. They do call the base's "unwrap"
function on the waiting thread, so that is where errors are raised and streams are ordered. Giving the
base our devices would also order them, but it would pickle every value to find its tensors.

The garbage collector cannot see what C++ holds. Nothing here may lead back to the future, or the
cycle would never be freed.
"""

import logging
import sys
import traceback
import weakref
from typing import NoReturn

import torch

from cudarpc._base import _torch
from cudarpc._base.exception_parts import without_traceback
from cudarpc._devices.streams import Fence

_log = logging.getLogger("cudarpc")


class Failure:
    """A future's exception. It is logged if it is freed before anybody has looked at it."""

    def __init__(self, error: BaseException, *, seen: bool = False) -> None:
        self.error = error
        self._traceback = error.__traceback__
        self.witness = _Witness(self, seen)

    def observe(self) -> BaseException:
        """The exception, without the frames that earlier waiters added to it."""
        self.witness.seen = True
        return self.error.with_traceback(self._traceback)


class _Witness:
    """The part of a failure that C++ holds. It has no traceback, whose frames would hold the future."""

    seen = True

    def __init__(self, failure: Failure, seen: bool) -> None:
        error = failure.error
        self._failure = weakref.ref(failure)
        self._report = traceback.TracebackException.from_exception(error, lookup_lines=False)
        self._stand_in = without_traceback(error)
        self.seen = seen

    def __call__(self, _value: object) -> NoReturn:
        self.seen = True
        failure = self._failure()
        raise failure.observe() if failure else without_traceback(self._stand_in)

    def __del__(self) -> None:
        if not self.seen and not sys.is_finalizing():
            _log.error(
                "A future failed and nobody looked at it:\n%s", "".join(self._report.format()).rstrip()
            )


def complete_base(future: object, value: object, failure: Failure | None, fence: Fence | None) -> None:
    if failure is not None:
        _torch.set_unwrap_function(future, failure.witness)
    elif fence is not None:
        _torch.set_unwrap_function(future, lambda _value: _order_for_torch(fence))
    _torch.Future.set_result(future, value)


def _order_for_torch(fence: Fence) -> None:
    fence.order_current_streams()
    # `collect_all` hands out plain copies of its futures, which may be waited for on any stream
    # without our hearing of it.
    if sys._getframe(1).f_back.f_code is not torch.futures.wait_all.__code__:  # type: ignore[union-attr]
        fence.make_safe_on_any_stream()
