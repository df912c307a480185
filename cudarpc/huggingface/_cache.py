"""Keeps each layer of a KV cache on the worker whose block fills it.

The `Cache` object itself travels with a call and comes back. In place of a layer that is kept elsewhere it
has a mirror: the same object without its values, which answers questions such as the length so far. What is
done to a mirror, such as reordering beams, is logged, and is done to the real layer by the next call.
A mirror's tensors are fetched if their values are read.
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

from cudarpc._base.errors import WorkerLostError
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import ATOMS, Opaque, map_tensors, plain, tensors_in
from cudarpc._training.placement import Placement, for_caller
from cudarpc.huggingface._copies import Cached, refuse_change

# Which methods run on the mirror and which are refused. The rest are logged. A wrong guess ends in an error,
# since a mirror refuses every change, and a logged method may have no result.
_QUESTIONS = ("get_", "is_", "has_")
_WRITES = ("update", "lazy_initialization")
_META = torch.device("meta")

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

    def __init__(self, layers: dict[int, tuple[int, Any]], placement: Placement) -> None:
        self.id = uuid.uuid4().bytes
        self.placement = placement
        self.layers = layers
        """By index, with their turns."""
        _stores[self.id] = self

    def duplicate(self) -> tuple[bytes, "RRef[Store]"]:
        twin = Store(copy.deepcopy(self.layers), self.placement)
        return twin.id, RRef(twin)

    def read(self, place: _Place, log: tuple[bytes, ...], name: str, index: int) -> torch.Tensor:
        """One of the tensors in a layer's attribute, as it is after the methods in `log`."""
        layer = _layer_at(place)
        with torch.enable_grad():
            if log:
                layer = copy.copy(map_tensors(torch.clone, layer))
                _replay(log, layer, self.placement)
            return for_caller(plain(tensors_in(vars(layer)[name])[index], "cpu"))  # type: ignore[no-any-return]


class _MirrorState:
    """A mirror's own state. `reference` and `device` are set only on the caller."""

    def __init__(self, kind: type, place: _Place, shadow: bytes, log: tuple[bytes, ...]) -> None:
        self.kind, self.place, self.shadow, self.log = kind, place, shadow, log
        self.unpacked: bytes | None = None
        """Once `shadow` is in the mirror's attributes, what `_changeable` found there."""
        self.reference: RRef[Store] | None = None
        self.device = _META
        self.history: tuple[Any, int] = None, 0
        """If the model is to recover, the step that has left the layer, and its position there."""

    def unpack(self, name: str, value: Any) -> Any:
        """An attribute of `shadow`, with tensors that can fetch their values."""
        if type(value) is torch.Tensor:
            return self._cached(value, name, 0)
        if type(value) in _UNCHANGEABLE:
            return self.device if type(value) is torch.device else value
        indices = {id(each): index for index, each in enumerate(tensors_in(value))}
        return map_tensors(lambda each: self._cached(each, name, indices[id(each)]), value, (torch.Tensor,))

    def _cached(self, tensor: torch.Tensor, name: str, index: int) -> torch.Tensor:
        fetch = functools.partial(_fetch, self.reference, (self.place, self.log, name, index), self.device)
        return Cached.like(tensor, self.device, fetch) if tensor.is_meta else tensor


def _fetch(store: RRef[Store] | None, where: tuple[Any, ...], device: torch.device) -> torch.Tensor:
    if store is None:
        _refuse_write()
    with torch.inference_mode(False), torch.enable_grad():  # it is kept for any later use
        return store.rpc_sync(timeout=0).read(*where).to(device)  # type: ignore[no-any-return]


class LayerMirror(Opaque):
    """Mixed into the class of the layer. Most only pass through, so one is unpacked when it is used."""

    _link: _MirrorState

    def __getattribute__(self, name: str) -> Any:
        if (
            name not in ("_link", "__class__", "__reduce_ex__")
            and (link := self._link).unpacked is None
            # Each token asks every layer for constants of its class, whose names are not in the pickle.
            and (name.startswith("__") or name.encode() in link.shadow)
        ):
            _unpack(self, link)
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
            try:
                memo[link.place.store] = link.reference.rpc_sync().duplicate()
            except WorkerLostError:
                if link.history[0] is None:
                    raise
                memo[link.place.store] = link.place.store, link.reference  # its first use fills it again
        store, reference = memo[link.place.store]
        twin = _mirror(link.kind, link.place._replace(store=store), link.shadow, link.log)
        twin._link.reference, twin._link.device, twin._link.history = reference, link.device, link.history
        return twin


def _unpack(mirror: LayerMirror, link: _MirrorState) -> None:
    state = object.__getattribute__(mirror, "__dict__")
    state.update({name: link.unpack(name, each) for name, each in pickle.loads(link.shadow).items()})
    link.unpacked = _changeable(mirror)


def _changeable(mirror: LayerMirror) -> bytes:
    """The state of those attributes that could be changed in place, such as lists and scalar tensors."""
    state = object.__getattribute__(mirror, "__dict__")
    found = [each for each in state.values() if type(each) not in _UNCHANGEABLE]
    return _dumps(_Shapes, found) if found else b""


_UNCHANGEABLE = ATOMS | {Cached, _MirrorState, torch.dtype, torch.device}


def _unchanged(mirror: LayerMirror) -> _MirrorState:
    if mirror._link.unpacked is not None and mirror._link.unpacked != _changeable(mirror):
        refuse_change()
    return mirror._link


def caches_in(values: Iterable[Any]) -> list[Any]:
    """The caches among `values` that have layers, such as the two inside an encoder-decoder's cache."""
    found: list[Any] = []
    for cache in (value for value in values if isinstance(value, Cache)):
        found += [cache] if "layers" in vars(cache) else caches_in(vars(cache).values())
    return found


def stores_in(caches: list[Any]) -> dict[bytes, RRef[Store] | None]:
    return {link.place.store: link.reference for link in _links(caches)}


def hold_stores(caches: list[Any], stores: dict[bytes, RRef[Store] | None], device: torch.device) -> None:
    """The layers are freed with their last mirror, or when this worker dies."""
    for link in _links(caches):
        link.reference, link.device, link.unpacked = stores.get(link.place.store), device, None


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
    store = Store({}, placement)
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


def _layer_at(place: _Place) -> Any:
    store = _stores.get(place.store)
    if store is None or store.layers[place.number][0] != place.turn:
        raise RuntimeError(
            "This cache is out of date: a forward that used it has failed, or it has been used since this "
            "copy or tensor of it was taken. Only copy.deepcopy, or a tensor's clone(), can be used apart"
        )
    return store.layers[place.number][1]


def _replay(log: tuple[bytes, ...], layer: Any, placement: Placement) -> None:
    for name, args, kwargs in map(pickle.loads, log):
        with placement.mixing():
            getattr(layer, name)(*args, **kwargs)


def _take(link: _MirrorState, placement: Placement) -> tuple[Any, _Place]:
    place, layer = link.place, _layer_at(link.place)
    _stores[place.store].layers[place.number] = place.turn + 1, layer
    if placement.device.type != "cpu" and not placement.is_remat:  # remat orders streams itself
        stream = torch.accelerator.current_stream(placement.device)
        for tensor in tensors_in(layer):
            if tensor.device.type != "cpu":
                tensor.record_stream(stream)  # an earlier call made it, and this one will free it
    _replay(link.log, layer, placement)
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


def _refuse_write(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "This layer of the cache is on another worker. A cache serves only the model that began it, and a "
        "model whose blocks use each other's layers can be split only with use_cache=False"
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
            link.shadow = _shadow_of(twin)
        link.log += (_dumps(_SmallValues, (name, args, kwargs)),)
        link.unpacked = None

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
