"""What torch calls during a step that has a tape: a dispatch mode, and the hooks for saved tensors.

They are in place only during each of torch's functions that a module calls. So the compiler, `torch.func` and
the user's own hooks and modes never meet them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from cudarpc._base import _torch
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.guards import not_traced
from cudarpc.remat._tapes.saved import Saved

if TYPE_CHECKING:
    from cudarpc.remat._tapes.tape import Tape

_DETACH = torch.ops.aten.detach.default


class Anchor(_torch.TorchDispatchMode):
    """The mode. The step's graph holds it and the tape does not, so its end shows that the step is dead."""

    def __init__(self, tape: "Tape") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = tape
        self.room: Cell | None = None  # of plain activations that no tape counts any more

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps each call

    @not_traced
    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is _DETACH:  # for this one, torch also lists a plain tensor's class
            types = [each for each in types if each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__]  # type: ignore[attr-defined]
        return self.tape.dispatch(func, types, args, kwargs or {})


class GraphHook:
    """A hook on a node, by which a graph with no saved tensor of ours holds its anchor."""

    def __init__(self, anchor: Anchor, after_backward: Callable[[], None]) -> None:
        self._anchor, self._after_backward = anchor, after_backward

    @not_traced
    def __call__(self, gradients: object) -> None:
        if not _torch.backward_keeps_graph():
            _torch.call_after_backward(self._end_pass)

    @not_traced
    def _end_pass(self) -> None:
        self._after_backward()


@not_traced
def unpack(saved: Saved) -> torch.Tensor:
    return saved.unpack()
