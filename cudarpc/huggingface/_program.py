"""What the caller sends for a run of blocks: their calls, in which numbered slots stand for the values."""

from typing import Any, NamedTuple


class ValueSlot(NamedTuple):
    """The number of a value that blocks read or return."""

    number: int


class BlockCall(NamedTuple):
    """One call of a block."""

    block: int
    """Its index in its stage."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[int]
    result: ValueSlot | tuple[ValueSlot | None, ...]
    """A slot for each tensor that it is expected to return."""

    def writes(self) -> list[int]:
        slots = (self.result,) if isinstance(self.result, ValueSlot) else self.result
        return [slot.number for slot in slots if slot is not None]


ANYTHING = ValueSlot(-1)
"""The slot for a result whose form is not known yet."""


def filled(argument: Any, values: dict[int, Any]) -> Any:
    kind = type(argument)
    if kind is ValueSlot:
        return values[argument.number]
    return tuple(filled(each, values) for each in argument) if kind is tuple else argument
