"""ShardedTensor and `shard`."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from cudarpc._rpc.api import To, get_worker_info
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import device_of, is_dense
from cudarpc._training.placement import parse_remote_device
from cudarpc.sharding import _operations
from cudarpc.sharding._layout import ShardedLayout, Site, scatter
from cudarpc.sharding._placements import Placement, checked


class UnsupportedError(NotImplementedError, AttributeError):
    """A sharded tensor lacks this operation. It is an `AttributeError` too, so that `hasattr` works."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} is not supported on a ShardedTensor, which has reshape, transpose, sum, @ and "
            "+ - * / **. Use map(fn) to work on each piece, or gather() for an ordinary tensor"
        )


def _binary(function: Callable[..., Any], reflected: bool = False) -> Callable[[Any, Any], "ShardedTensor"]:
    def method(self: "ShardedTensor", other: Any) -> Any:
        if isinstance(other, ShardedTensor):
            other = other._layout
        elif isinstance(other, np.generic):
            other = other.item()
        if not isinstance(other, ShardedLayout | torch.Tensor | int | float | complex):
            return NotImplemented
        operands = (other, self._layout) if reflected else (self._layout, other)
        if function is operator.matmul:
            return ShardedTensor(_operations.matmul(*operands))
        return ShardedTensor(_operations.elementwise(function, *operands))

    return method


def _refused(what: str) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError(what)

    return refuse


class ShardedTensor:
    """A tensor whose pieces are on workers. `shard` makes one, and no operation changes one.

    Operations run where the pieces are and are differentiable. The other operand of `@` or of arithmetic
    may be a sharded tensor on the same workers, an ordinary tensor or a number.
    """

    def __init__(self, layout: ShardedLayout) -> None:
        if not isinstance(layout, ShardedLayout):
            raise TypeError("A ShardedTensor is made by shard(tensor, workers, placement)")
        self._layout = layout

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole tensor."""
        return self._layout.shape

    @property
    def dtype(self) -> torch.dtype:
        """The type of the elements."""
        return self._layout.pieces[0].dtype

    @property
    def placement(self) -> Placement:
        """How the pieces make up the tensor. A `Split`'s axis is never negative here."""
        return self._layout.placement

    @property
    def local_shapes(self) -> list[torch.Size]:
        """The shape of each worker's piece."""
        return [piece.shape for piece in self._layout.pieces]

    @property
    def pieces(self) -> list[RRef[torch.Tensor]]:
        """A reference to each worker's piece."""
        return [piece.reference for piece in self._layout.pieces]

    def gather(self) -> torch.Tensor:
        """The whole tensor, on the device that it was sharded from."""
        return self._layout.gather()

    def redistribute(self, placement: Placement) -> "ShardedTensor":
        """The same tensor, placed otherwise. Workers fetch what they lack straight from each other."""
        return ShardedTensor(self._layout.placed(checked(placement, self.shape)))

    def reshape(self, *shape: int | Sequence[int]) -> "ShardedTensor":
        """Moves no data if `reshape_split_axes` keeps the split. If not, it redistributes first."""
        lengths: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        return ShardedTensor(_operations.reshape(self._layout, lengths))

    def transpose(self, dim0: int, dim1: int) -> "ShardedTensor":
        """Swap two axes. No data moves."""
        return ShardedTensor(_operations.transpose(self._layout, dim0, dim1))

    def sum(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> "ShardedTensor":
        """Sum over some axes, or all. Over the split axis, the result is `Partial()`."""
        dims = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
        return ShardedTensor(_operations.total(self._layout, dims, keepdim))

    def map(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "ShardedTensor":
        """Apply `fn` to a copy of each piece of a split tensor, on its worker.

        Under the other placements it runs once, on the whole tensor, and every worker gets the result.
        """
        if not callable(fn):
            raise TypeError(f"map takes a function, not {fn!r}")
        return ShardedTensor(_operations.mapped(self._layout, fn))

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __matmul__, __rmatmul__ = _binary(operator.matmul), _binary(operator.matmul, True)

    def __neg__(self) -> "ShardedTensor":
        return ShardedTensor(_operations.elementwise(operator.neg, self._layout))

    __getitem__ = __setitem__ = _refused("Indexing")
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refused("Comparing")
    __bool__ = _refused("A truth value")
    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operation to us

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _REFLECTED:
            return NotImplemented  # for `tensor + sharded`, Python then calls our `__radd__`
        raise UnsupportedError(f"torch's {getattr(func, '__name__', func)}")

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedError(repr(name))

    def __repr__(self) -> str:
        workers = [piece.worker for piece in self._layout.pieces]
        return f"ShardedTensor({list(self.shape)}, {self.dtype}, {self.placement} on {workers})"


_REFLECTED = frozenset(
    getattr(torch.Tensor, form.format(name), None)
    for name in ("add", "sub", "mul", "div", "pow", "matmul")
    for form in ("{}", "{}_", "__{}__", "__i{}__")
)


def shard(tensor: torch.Tensor, workers: Iterable[To], placement: Placement) -> ShardedTensor:
    """Copy `tensor` to `workers` in pieces. Gradients flow back to it.

    A worker may name the device of its piece, as in "worker1/cuda:0" or "worker1/cpu+remat". The default
    is the device of `tensor`. Under `Partial()` the first worker gets the tensor, and the rest zeros.
    """
    if not is_dense(tensor):
        raise TypeError(f"shard takes a dense tensor, not this {type(tensor).__name__}")
    if isinstance(workers, str) or not isinstance(workers, Iterable):
        raise TypeError(f"workers must be a list of workers, such as ['a', 'b'], not {workers!r}")
    sites = [
        Site(*parse_remote_device(worker))
        if isinstance(worker, str) and "/" in worker
        else Site(get_worker_info(worker).name, device_of(tensor))
        for worker in workers
    ]
    names = [site.worker for site in sites]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"workers must list at least one worker, and each once, unlike {names}")
    return ShardedTensor(scatter(tensor, sites, checked(placement, tensor.shape)))
