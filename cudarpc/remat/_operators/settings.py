"""The settings of torch's that change the values of a library's kernel, such as the float32 precision.

All threads share them, so a replay cannot put the old ones back. It raises instead.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from cudarpc._base import _torch
from cudarpc.remat._storage.layout import Layout

_SINGLE = frozenset({torch.float32, torch.complex64})
_HALF = frozenset({torch.float16, torch.bfloat16})
_ANY = _SINGLE | _HALF | {torch.float64, torch.complex128}

# Besides elementwise operators and reductions, these call no library. Any other may multiply matrices.
_OWN_KERNELS = re.compile(
    r"_norm|softmax|embedding|pool|pad|upsample|_loss|dropout|index|gather|scatter|masked|fill|copy|rand|"
    r"(^|_)(empty|zeros?|ones|full|cat|stack|repeat|flip|roll|tri[lu]|arange|eye|sort|topk|cum\w+|glu|sum|mean|"
    r"max|min|bernoulli|normal|uniform|exponential|multinomial|scalar_tensor|linspace)(_|$)"
)


class Setting(NamedTuple):
    """One setting, as an error names it, and the dtypes whose results depend on it."""

    name: str
    read: Callable[[], object]
    dtypes: frozenset[torch.dtype]


def settings_of(operator: str, device_type: str) -> tuple[Setting, ...]:
    """The settings that may change the result of the aten operator with this name."""
    if operator.startswith("gelu"):
        return (_MKLDNN,) if device_type == "cpu" else ()
    if "convolution" in operator or "rnn_layer" in operator:
        return _of_layers("conv" if "convolution" in operator else "rnn", device_type)
    if _OWN_KERNELS.search(operator) or _is_elementwise_or_reduction(operator):
        return ()
    solver = (_LINALG,) if device_type == "cuda" and "linalg" in operator else ()
    return _of_products(device_type) + solver


def read_settings(settings: Iterable[Setting]) -> list[object]:
    return [setting.read() for setting in settings]


def require_settings(
    operator: str, settings: Iterable[Setting], first: list[object], layouts: list[Layout]
) -> None:
    """Raise unless a replay on tensors with `layouts` gives what it gave under the values `first`."""
    for setting, before in zip(settings, first, strict=True):
        if (now := setting.read()) != before and any(layout.dtype in setting.dtypes for layout in layouts):
            raise RuntimeError(
                f"The result of {operator} cannot be recomputed: {setting.name} {before!r}, and torch now "
                f"says {now!r}. Restore that setting, and change it only between steps."
            )


def _is_elementwise_or_reduction(operator: str) -> bool:
    packet = getattr(torch.ops.aten, operator.removesuffix("_"), None)
    overloads = packet.overloads() if packet else ()
    return any(
        tag.name in ("pointwise", "reduction") for each in overloads for tag in getattr(packet, each).tags
    )


def _flag(name: str, read: Callable[[], object], dtypes: frozenset[torch.dtype] = _ANY) -> Setting:
    return Setting(f"it ran with {name} as", read, dtypes)


def _precision(kind: str, read: Callable[[], str]) -> Setting:
    def in_force() -> str:
        return "ieee" if (chosen := read()) == "none" else chosen

    return Setting(f"its {kind} ran with a float32 precision of", in_force, _SINGLE)


def _mkldnn_precision(kind: str) -> Setting:
    return _precision(
        kind, lambda: _torch.float32_precision("mkldnn", kind) if _torch.mkldnn_enabled() else "none"
    )


_MKLDNN = _flag("mkldnn.enabled", _torch.mkldnn_enabled, _SINGLE | _HALF)
_LINALG = _flag("the preferred linalg library", _torch.linalg_library)
_DETERMINISTIC = _flag("deterministic algorithms", _torch.deterministic_algorithms)


@functools.cache
def _of_products(device_type: str) -> tuple[Setting, ...]:
    if device_type == "cuda":
        return (
            _precision("matmul", functools.partial(_torch.float32_precision, "cuda", "matmul")),
            _flag("allow_fp16_reduced_precision_reduction", _torch.float16_reduction, _HALF),
            _flag("allow_bf16_reduced_precision_reduction", _torch.bfloat16_reduction, _HALF),
            _flag("allow_fp16_accumulation", _torch.float16_accumulation, _HALF),
            _flag("the preferred BLAS library", _torch.blas_library),
        )
    if device_type == "cpu":  # only x86 leaves float32 to BLAS
        to_blas = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return _mkldnn_precision("matmul"), _MKLDNN._replace(dtypes=_HALF) if to_blas else _MKLDNN
    return (_DETERMINISTIC,)


@functools.cache
def _of_layers(kind: str, device_type: str) -> tuple[Setting, ...]:
    """A convolution or an RNN falls back on matrix products where the library declines it."""
    if device_type == "cpu":
        nnpack = _flag("NNPACK", lambda: not _torch.mkldnn_enabled() and _torch.nnpack_enabled(), _SINGLE)
        return _mkldnn_precision(kind), _MKLDNN, nnpack, _mkldnn_precision("matmul")
    if device_type != "cuda":
        return (_DETERMINISTIC,)

    def without_cudnn(read: Callable[[], object]) -> object:
        return None if _torch.cudnn_enabled() else read()

    return (
        _flag("cudnn.enabled", _torch.cudnn_enabled),
        _precision(kind, functools.partial(_torch.float32_precision, "cuda", kind)),
        _flag("cudnn.deterministic", _torch.cudnn_deterministic),
        _DETERMINISTIC,
        *(each._replace(read=functools.partial(without_cudnn, each.read)) for each in _of_products("cuda")),
    )


def repeatable_convolution(*args: object) -> torch.Tensor:
    """`aten.convolution`, but never by an algorithm of cuDNN's that another run might not match.

    Each thread would benchmark for itself, and a transposed convolution may add its terms in any order.
    """
    source, transposed = args[0], args[6]
    if not (isinstance(source, torch.Tensor) and source.is_cuda and (transposed or _torch.cudnn_benchmark())):
        return _torch.function_of(torch.ops.aten.convolution.default)(*args)  # type: ignore[no-any-return]
    benchmark, deterministic = False, True
    in_tf32 = _torch.float32_precision("cuda", "conv") == "tf32"
    return torch.ops.aten._convolution.default(  # type: ignore[no-any-return]
        *args, benchmark, deterministic, _torch.cudnn_enabled(), in_tf32
    )
