"""A dry run of a module's own `load_state_dict`, which finds what each of its tensors should hold.

So its hooks and overrides apply, though the module has no memory and the checkpoint stays in its files. The
state dict holds meta tensors as stand-ins. Copying one into the module is only noted. Any other use of it,
or of the tensor that it was copied into, reads the real one.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cudarpc._base import _torch
from cudarpc._checkpoint import StoredTensor
from cudarpc._tensors import map_tensors, tensors_in
from cudarpc.remat._frontend.tensor import property_of

Source = StoredTensor | torch.Tensor

_Tensor: Any = torch.Tensor  # for the descriptors of its properties
_METADATA = frozenset(
    {torch.numel}
    | {
        getattr(_Tensor, name)
        for name in ["shape", "dtype", "ndim", "is_meta", "requires_grad", "size", "dim", "numel", "__len__"]
    }
)


def dry_load(
    module: torch.nn.Module, stored: Mapping[str, StoredTensor], rename: Callable[[str], str]
) -> list[tuple[torch.Tensor, Source]]:
    """Each tensor of `module` that the files fill, and its contents. Raises if one that is needed is not."""
    state = _by_module_name(list(module.state_dict(keep_vars=True)), stored, rename)
    own = _named_tensors(module)
    mode = _Intercept([tensor for _, tensor in own])
    stand_ins = {name: mode.stand_in(each) for name, each in state.items()}
    for name in [name for name in stand_ins if name.rpartition(".")[2] == "_extra_state"]:
        stand_ins[name] = state[name].read()  # the module keeps what it is given
    try:
        with warnings.catch_warnings(), mode, torch.no_grad():
            warnings.filterwarnings("ignore", "for .* copying from a non-meta parameter")
            outcome = module.load_state_dict(stand_ins, strict=False)
    except RuntimeError as error:
        raise ValueError(_wrong_shape(own, state, rename) or f"The files do not fit. {error}") from error
    # A module that has values of its own may keep some, if it has none to lose or does not ask for them.
    asked = getattr(outcome, "missing_keys", ()) if not any(tensor.is_meta for _, tensor in own) else ()
    tensors = _named_tensors(module)  # a hook may have set others, even stand-ins
    missing = {
        id(tensor): name
        for name, tensor in reversed(tensors)
        if (tensor.is_meta or name in asked) and id(tensor) not in mode.sources
    }
    _require_none_missing(module, list(missing.values())[::-1], stored, rename)
    _settle_attributes(module, tensors, mode)
    return [
        (each, mode.sources[id(each)]) for each in {t: None for _, t in tensors} if id(each) in mode.sources
    ]


class _Intercept(TorchFunctionMode):
    """A mode that notes copies into `targets`, and gives real contents to every other function."""

    def __init__(self, targets: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.sources: dict[int, Source] = {}  # by the id of a stand-in, or of a target that has been filled
        self._targets = {id(target): target for target in targets}
        self._stand_ins: list[torch.Tensor] = []  # keeps their ids taken

    def stand_in(self, stored: StoredTensor) -> torch.Tensor:
        self._stand_ins.append(tensor := torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
        self.sources[id(tensor)] = stored
        return tensor

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        source = self.sources.get(id(tensor))
        if isinstance(source, StoredTensor):
            source = self.sources[id(tensor)] = source.read().to(tensor.dtype)
        return tensor if source is None else source

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        member = property_of(func) or func
        if member in _METADATA:
            return func(*args, **kwargs or {})
        if args and id(args[0]) in self._targets:
            if member in (_Tensor.copy_, _Tensor.data) and len(args) > 1:
                self._fill(args[0], args[1])
                return args[0] if member is _Tensor.copy_ else None
            if member in (_Tensor.data, _Tensor.detach, torch.detach) and id(args[0]) not in self.sources:
                return args[0]  # as in `weight.data.copy_(...)`
        args, kwargs = map_tensors(self.real, (args, kwargs or {}), (torch.Tensor,))
        return func(*args, **kwargs)

    def _fill(self, target: torch.Tensor, given: torch.Tensor) -> None:
        source = self.sources.get(id(given), given)
        if isinstance(source, StoredTensor) and source.shape == target.shape:
            self.sources[id(target)] = source
        elif not (source := self.real(given)).is_meta:
            self.sources[id(target)] = torch.empty(target.shape, dtype=target.dtype, device="cpu").copy_(
                source
            )


def _named_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def _by_module_name(
    names: Sequence[str], stored: Mapping[str, StoredTensor], rename: Callable[[str], str]
) -> dict[str, StoredTensor]:
    """`stored` under the module's `names`, and under others that a hook may look for, such as older ones."""
    renamed = {name: rename(name) for name in names}
    state = {name: stored[theirs] for name, theirs in renamed.items() if theirs in stored}
    # `rename` cannot be inverted, so each guess swaps a prefix that it is seen to swap, and is then checked.
    prefixes = set()
    for name, theirs in renamed.items():
        common = len(os.path.commonprefix([name[::-1], theirs[::-1]]))  # noqa: RUF071
        prefixes.add((name[: len(name) - common], theirs[: len(theirs) - common]))
    for theirs in stored.keys() - renamed.values():
        for guess in (ours + theirs[len(prefix) :] for ours, prefix in prefixes if theirs.startswith(prefix)):
            with contextlib.suppress(Exception):  # it was written for the module's own names
                if rename(guess) == theirs and stored[theirs].dtype:
                    state[guess] = stored[theirs]
    return state


def _wrong_shape(
    tensors: Sequence[tuple[str, torch.Tensor]],
    state: Mapping[str, StoredTensor],
    rename: Callable[[str], str],
) -> str | None:
    for name, tensor in tensors:
        if (
            (stored := state.get(name))
            and not torch.nn.parameter.is_lazy(tensor)
            and stored.shape != tensor.shape
        ):
            shapes = f"{stored.shape}, but the module's is {tuple(tensor.shape)}"
            return f"{stored.path} has {rename(name)!r} of shape {shapes}"
    return None


def _require_none_missing(
    module: torch.nn.Module,
    missing: list[str],
    stored: Mapping[str, StoredTensor],
    rename: Callable[[str], str],
) -> None:
    if not missing:
        return
    persistent = module.state_dict(keep_vars=True)
    if unsaved := [name for name in missing if name not in persistent]:
        raise ValueError(
            f"The buffer {unsaved[0]!r} is not persistent, so no file has it. "
            "Give it its value, off the meta device, before remat.load()"
        )
    raise ValueError(
        f"The files lack {len(missing)} of the module's tensors, such as {[*map(rename, missing[:3])]}. They "
        f"have names such as {list(stored)[:3]}; `rename` maps the module's to theirs"
    )


def _settle_attributes(
    module: torch.nn.Module, tensors: Sequence[tuple[str, torch.Tensor]], mode: _Intercept
) -> None:
    """Refuse a plain tensor attribute with no data, for which kernels such as `@` return garbage."""
    registered = {id(tensor) for _, tensor in tensors}
    for prefix, each in module.named_modules():
        # Weight norm and pruning compute theirs before each call.
        hooks = vars(each)[_torch.FORWARD_PRE_HOOKS].values()
        computed = [getattr(hook, key, None) for hook in hooks for key in ("name", "_tensor_name")]
        for name, attribute in vars(each).items():
            for leaf in tensors_in(attribute) if name not in computed else ():
                if not leaf.is_meta or id(leaf) in registered:
                    continue
                if leaf is not attribute or id(leaf) not in mode.sources:
                    raise ValueError(
                        f"The attribute {f'{prefix}.{name}'.lstrip('.')!r} holds a tensor on the meta "
                        "device. It is no parameter or buffer, so no file has it. "
                        "Give it its value before remat.load()"
                    )
                vars(each)[name] = mode.real(leaf)  # a hook kept what it was given
