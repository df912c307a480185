"""Keeps each layer of a KV cache on the worker whose block fills it.

The `Cache` object itself travels with a call and comes back. In place of a layer that is kept elsewhere it
has a mirror: the same object with meta tensors, which answers questions such as the length so far. What is
done to a mirror, such as reordering beams, is logged, and is done to the real layer by the next call.
"""

import contextlib
import copy
import functools
import inspect
import io
import pickle
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import Cache

from cudarpc._base import _torch
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import ATOMS, Opaque, map_tensors, tensors_in
from cudarpc._training.placement import Placement

# Which methods run on the mirror and which are refused. The rest are logged. A wrong guess ends in an error,
# since a mirror refuses every change, and a logged method may have no result.
_QUESTIONS = ("get_", "is_", "has_")
_WRITES = ("update", "lazy_initialization")

_stores: "weakref.WeakValueDictionary[bytes, Store]" = weakref.WeakValueDictionary()
"""The caller's references keep them alive. Calls name them by id, since a reference costs messages."""


class _Place(NamedTuple):
    """Where a real layer is kept."""

    stage: bytes
    store: bytes
    number: int
    turn: int
    """How often the layer has been used, by which an outdated mirror is known."""


class Store:
    """On a worker, layers that one call began to fill."""

    def __init__(self, layers: dict[int, tuple[int, Any]]) -> None:
        self.id = uuid.uuid4().bytes
        self.layers = layers
        """By index, with their turns."""
        _stores[self.id] = self

    def duplicate(self) -> tuple[bytes, "RRef[Store]"]:
        twin = Store(copy.deepcopy(self.layers))
        return twin.id, RRef(twin)


class _MirrorState:
    """A mirror's own state. `reference` is set only on the caller."""

    def __init__(self, kind: type, place: _Place, shadow: bytes, log: tuple[bytes, ...]) -> None:
        self.kind, self.place, self.shadow, self.log = kind, place, shadow, log
        self.unpacked: bytes | None = None
        """Once `shadow` is in the mirror's attributes, what `_changeable` found there."""
        self.reference: RRef[Store] | None = None


class LayerMirror(Opaque):
    """Mixed into the class of the layer. Most only pass through, so one is unpacked when it is used."""

    _link: _MirrorState

    def __getattribute__(self, name: str) -> Any:
        if name not in ("_link", "__class__", "__reduce_ex__") and (link := self._link).unpacked is None:
            state = object.__getattribute__(self, "__dict__")
            state.update(map_tensors(_Absent.unless_real, pickle.loads(link.shadow), (torch.Tensor,)))
            link.unpacked = _changeable(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise RuntimeError(
            f"This layer of the cache is on another worker, so its {name!r} cannot be set here"
        )

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        link = _unchanged(self)
        return _mirror, (link.kind, tuple(link.place), link.shadow, link.log)

    def __deepcopy__(self, memo: dict[Any, Any]) -> "LayerMirror":
        link = _unchanged(self)
        assert link.reference is not None
        if link.place.store not in memo:
            memo[link.place.store] = link.reference.rpc_sync().duplicate()
        store, reference = memo[link.place.store]
        twin = _mirror(link.kind, link.place._replace(store=store), link.shadow, link.log)
        twin._link.reference = reference
        return twin


class _Absent(torch.Tensor):
    """A mirror's tensor. It has only a shape, and refuses the writes that a meta tensor would lose."""

    __torch_function__ = _torch.no_torch_function_override

    @classmethod
    def unless_real(cls, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        with torch.inference_mode(False):
            return _torch.make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype, device="meta")  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if _torch.schema_of(func).is_mutable:
            _refuse_change()
        args, kwargs = map_tensors(
            lambda each: _meta_tensor(each.shape, each.dtype), (args, kwargs or {}), (cls,)
        )
        return map_tensors(cls.unless_real, func(*args, **kwargs), (torch.Tensor,))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        _refuse_change()


def _refuse_change() -> NoReturn:
    raise RuntimeError(
        "This layer of the cache is on another worker, so only its methods, such as crop(), can change it"
    )


def _changeable(mirror: LayerMirror) -> bytes:
    """The state of those attributes that could be changed in place, such as lists and scalar tensors."""
    state = object.__getattribute__(mirror, "__dict__")
    found = [each for each in state.values() if type(each) not in _UNCHANGEABLE]
    return _dumps(_Shapes, found) if found else b""


_UNCHANGEABLE = ATOMS | {_Absent, _MirrorState, torch.dtype, torch.device}


def _unchanged(mirror: LayerMirror) -> _MirrorState:
    if mirror._link.unpacked is not None and mirror._link.unpacked != _changeable(mirror):
        _refuse_change()
    return mirror._link


def caches_in(values: Iterable[Any]) -> list[Any]:
    """The caches among `values` that have layers, such as the two inside an encoder-decoder's cache."""
    found: list[Any] = []
    for cache in (value for value in values if isinstance(value, Cache)):
        found += [cache] if "layers" in vars(cache) else caches_in(vars(cache).values())
    return found


def stores_in(caches: list[Any]) -> dict[bytes, RRef[Store] | None]:
    return {link.place.store: link.reference for link in _links(caches)}


def hold_stores(caches: list[Any], stores: dict[bytes, RRef[Store] | None]) -> None:
    """The layers are freed with their last mirror, or when this worker dies."""
    for link in _links(caches):
        link.reference = stores.get(link.place.store)


@contextlib.contextmanager
def real_layers(caches: list[Any], stage: bytes, placement: Placement) -> Iterator[dict[bytes, RRef[Store]]]:
    """On a worker, a block in which `caches` have this stage's own layers. It yields any new store."""
    places: dict[int, _Place] = {}
    untouched: dict[int, list[torch.Tensor]] = {}
    for cache in caches:
        for index, layer in enumerate(cache.layers):
            if not isinstance(layer, LayerMirror):
                untouched[id(layer)] = tensors_in(layer)
            elif layer._link.place.stage == stage:
                cache.layers[index], place = _take(layer._link, placement)
                places[id(cache.layers[index])] = place
    made: dict[bytes, RRef[Store]] = {}
    yield made
    store = Store({})
    for cache in caches:
        for index, layer in enumerate(cache.layers):
            if id(layer) not in places:
                if isinstance(layer, LayerMirror) or _same(tensors_in(layer), untouched.get(id(layer), [])):
                    continue
                places[id(layer)] = _Place(stage, store.id, len(store.layers), 0)
                store.layers[len(store.layers)] = 0, layer
            cache.layers[index] = _mirror(type(layer), places[id(layer)], _shadow_of(layer), ())
    if store.layers:
        made[store.id] = RRef(store)


def _take(link: _MirrorState, placement: Placement) -> tuple[Any, _Place]:
    place, store = link.place, _stores.get(link.place.store)
    if store is None or store.layers[place.number][0] != place.turn:
        raise RuntimeError(
            "This cache is out of date: a forward that used it has failed, or another copy of it has been "
            "used since. Start a new one. Only copy.deepcopy makes a cache that can be used apart"
        )
    layer = store.layers[place.number][1]
    store.layers[place.number] = place.turn + 1, layer
    if placement.device.type != "cpu" and not placement.is_remat:  # remat orders streams itself
        stream = torch.accelerator.current_stream(placement.device)
        for tensor in tensors_in(layer):
            if tensor.device.type != "cpu":
                tensor.record_stream(stream)  # an earlier call made it, and this one will free it
    for name, args, kwargs in map(pickle.loads, link.log):
        with placement.mixing():
            getattr(layer, name)(*args, **kwargs)
    return layer, place._replace(turn=place.turn + 1)


def _links(caches: list[Any]) -> list[_MirrorState]:
    return [layer._link for cache in caches for layer in cache.layers if isinstance(layer, LayerMirror)]


def _same(now: list[torch.Tensor], before: list[torch.Tensor]) -> bool:
    return list(map(id, now)) == list(map(id, before))


def _mirror(kind: type, place: tuple[Any, ...], shadow: bytes, log: tuple[bytes, ...]) -> LayerMirror:
    mirror: LayerMirror = object.__new__(_mirror_class(kind))
    object.__setattr__(mirror, "_link", _MirrorState(kind, _Place(*place), shadow, log))
    return mirror


@functools.cache
def _mirror_class(kind: type) -> type:
    members: dict[str, Any] = {"_layer_type": None}  # or transformers would make its own layers of this class
    for name, _ in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith(("_", *_QUESTIONS)):
            members[name] = _refuse_write if name.startswith(_WRITES) else _logged(name)
    return type(kind.__name__, (LayerMirror, kind), members)


def _refuse_write(self: LayerMirror, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "This layer of the cache is on another worker. A cache serves only the model that began it, and a "
        "model whose blocks write to each other's layers can be split only with use_cache=False"
    )


def _logged(name: str) -> Callable[..., None]:
    def method(self: LayerMirror, *args: Any, **kwargs: Any) -> None:
        link = _unchanged(self)
        if name != "reorder_cache":  # which changes no shape, and comes with every token of a beam search
            twin: Any = object.__new__(link.kind)
            vars(twin).update(pickle.loads(link.shadow))
            if getattr(twin, name)(*args, **kwargs) is not None:
                raise RuntimeError(
                    f"This layer of the cache is on another worker, so {name}() has no result here"
                )
            link.shadow, link.unpacked = _shadow_of(twin), None
        link.log += (_dumps(_SmallValues, (name, args, kwargs)),)

    return method


class _SmallValues(pickle.Pickler):
    """Tensors come back plain and on the CPU."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _tensor, (value.tolist(), value.dtype)
        return NotImplemented


class _Shapes(_SmallValues):
    """Pickles tensors as their shapes. Only scalars, such as a count of tokens, keep their values."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and (value.dim() or value.is_meta):
            return _meta_tensor, (tuple(value.shape), value.dtype)
        if isinstance(value, torch.device):
            return torch.device, ("meta",)
        return super().reducer_override(value)


def _shadow_of(layer: Any) -> bytes:
    return _dumps(_Shapes, vars(layer))


def _dumps(pickler: type[pickle.Pickler], value: Any) -> bytes:
    pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _tensor(values: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _meta_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
