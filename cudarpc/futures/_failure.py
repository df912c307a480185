"""The outcome of a future that has failed."""

import logging
import sys
import traceback

from cudarpc._base.stored_error import StoredError

_log = logging.getLogger("cudarpc")


class Failure:
    """A future's exception. It is logged if it is freed before anybody has looked at it."""

    _seen = True  # until there is an error to log

    def __init__(self, error: BaseException, *, seen: bool = False) -> None:
        self.stored = StoredError(error)
        self._seen = seen

    def observe(self) -> BaseException:
        """A copy of the exception, which from now on counts as seen."""
        self._seen = True
        return self.stored.copy()

    def __del__(self) -> None:
        if not self._seen and not sys.is_finalizing():
            report = "".join(traceback.format_exception(self.stored.copy())).rstrip()
            _log.error("A future failed and nobody looked at it:\n%s", report)
