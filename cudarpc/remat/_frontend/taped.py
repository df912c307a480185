"""One call of a remat module in a step that has a tape: which of torch's functions the tape follows."""

from collections.abc import Mapping, Sequence
from types import MethodWrapperType
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc.remat._frontend.escaped import BACKWARD, SET_DATA, EscapedActivation, call_on_survivors
from cudarpc.remat._frontend.tensor import OWN_TYPES
from cudarpc.remat._frontend.workarounds import WORKAROUNDS
from cudarpc.remat._tapes.known import Function
from cudarpc.remat._tapes.tape import Runner, Tape

_Tensor: Any = torch.Tensor

_QUIET = frozenset({
    *(getattr(_Tensor, name) for name in (
        "view", "transpose", "t", "permute", "unsqueeze", "squeeze", "expand", "split", "chunk", "unbind",
        "detach", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "register_hook",
        "item", "tolist", "__len__", "__bool__", "__int__", "__index__", "__float__", "__complex__",
        "__repr__", "__format__",
    )),
    torch.transpose, torch.split, torch.chunk, torch.unsqueeze, torch.squeeze, torch.is_floating_point,
    _torch.set_grad_mode,
})  # fmt: skip
"""These neither make memory, nor write it, nor save a tensor, whatever their arguments."""

_DETACHING = frozenset({_Tensor.detach, _Tensor.data.__get__})

_RAW = frozenset({
    *(getattr(_Tensor, name) for name in (
        "numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__", "share_memory_",
        "apply_", "map_", "map2_", "__deepcopy__", "__reduce_ex__",
    )),
    _Tensor.__cuda_array_interface__.__get__, SET_DATA, *BACKWARD,
})  # fmt: skip
"""These reach a tensor's memory or its graph without the dispatcher."""


class TapedCall:
    """It belongs to the thread that is in the module."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._apart = _RAW if tape.engine.device_type == "cpu" else _RAW.union(WORKAROUNDS)

    def call(
        self,
        run: Runner,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """As `run(func, types, args, kwargs)`."""
        tape = self._tape
        if func in _QUIET or (type(func) is MethodWrapperType and func not in _RAW):
            result = run(func, types, args, kwargs)
        elif func not in self._apart and OWN_TYPES.issuperset(types) and tape.follows(func):
            result = tape.call(run, func, types, args, kwargs)
        else:
            result = self._call_off_the_tape(run, func, types, args, kwargs)
        tape.note(result)
        if func in _DETACHING and args and type(args[0]) is _Tensor:
            tape.note_detached(args[0])
        return result

    def _call_off_the_tape(
        self,
        run: Runner,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        self._tape.leave()
        if not self._tape.engine.survivors:
            return run(func, types, args, kwargs)
        return call_on_survivors(self._tape.engine, func, args, lambda args: run(func, types, args, kwargs))

    def leave(self) -> None:
        self._tape.leave()

    def exit(self, output: Any, completed: bool) -> None:
        """A copy of what the program has kept would be no alias, so each changes its class where it is."""
        for tensor in self._tape.exit(output, completed):
            tensor.__class__ = EscapedActivation
