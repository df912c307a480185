"""Resources that come back by themselves when their holder is freed, with no lock and no finalizer.

A holder is freed on any thread, at any point of any code. So all that happens then is an append to a queue.
No Python code runs, which could need a lock or swallow a Ctrl-C.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

_Item = TypeVar("_Item")


class Lease(weakref.ref[Any], Generic[_Item]):
    """A weak reference to a holder, with the item that was lent to it."""

    __slots__ = ("item",)
    item: _Item


class Leases(Generic[_Item]):
    """The items that are lent, and those that have come back. Any thread may use it, at any point."""

    def __init__(self, on_end: Callable[[Lease[_Item]], object] | None = None) -> None:
        """If given, the built-in method `on_end` gets each lease that ends, for its owner to `redeem`."""
        self._leases: dict[int, Lease[_Item]] = {}
        self._ended: deque[Lease[_Item]] = deque()
        self._on_end = on_end or self._ended.append

    def lend(self, item: _Item, holder: object) -> None:
        lease: Lease[_Item] = Lease(holder, self._on_end)
        lease.item = item
        self._leases[id(lease)] = lease

    def token(self, item: _Item) -> object:
        """A new holder of `item`.

        The collector does not track an array, so a token outlives the finalizers of a cycle that holds it,
        and they may still use the item.
        """
        self.lend(item, token := np.empty(0))
        return token

    def redeem(self, lease: Lease[_Item]) -> _Item:
        return self._leases.pop(id(lease)).item

    def returned(self) -> int:
        """How many items are back."""
        return len(self._ended)

    def take(self) -> _Item | None:
        """The item that has been back for longest, if there is one."""
        try:
            return self.redeem(self._ended.popleft())
        except IndexError:
            return None

    def clear(self) -> None:
        """Forget every lease."""
        self._leases.clear()
        self._ended.clear()
