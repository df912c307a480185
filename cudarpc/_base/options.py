"""A worker's options. Each is checked when it is set, in the constructor or later."""

import dataclasses
import enum
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from cudarpc._base.device_sets import DeviceLike, bounding_set, parse_device
from cudarpc._base.sizes import parse_size

Size = int | float | str
DeviceMap = dict[torch.device, torch.device]


class BackendType(enum.Enum):
    """Accepted by `init_rpc` for the sake of ported programs. `RpcOptions.transport` chooses the lanes."""

    TENSORPIPE = "TENSORPIPE"


@dataclasses.dataclass(frozen=True)
class TlsOptions:
    """Paths of PEM files: this worker's certificate, its private key, and the authority to trust."""

    cert: str | os.PathLike[str]
    key: str | os.PathLike[str]
    ca: str | os.PathLike[str]

    def __post_init__(self) -> None:
        for name in ("cert", "key", "ca"):
            path = getattr(self, name)
            if not isinstance(path, str | os.PathLike) or "-----BEGIN" in str(path):
                raise TypeError(f"tls: {name} must be the path of a PEM file")
            path = os.path.abspath(os.path.expanduser(path))
            if not os.path.isfile(path):
                raise ValueError(f"tls: the {name} file {path!r} does not exist")
            object.__setattr__(self, name, path)


class RpcOptions:
    """How a worker joins, serves and sends. docs/api.md describes each option."""

    init_method: str
    rpc_timeout: float
    num_worker_threads: int
    devices: list[torch.device]
    device_maps: dict[str, DeviceMap]
    cuda_ipc: bool
    transport: Literal["auto", "tcp", "grpc", "nixl"]
    bind_host: str | None
    advertise_host: str | None
    port: int
    data_port: int
    init_timeout: float
    dead_after: float
    token: str | None
    tls: TlsOptions | None
    trusted_network: bool
    exposed_only: bool
    max_inflight_bytes: int
    max_message_bytes: int
    remat_budget: int | dict[torch.device, int] | None
    spin: bool

    def __init__(
        self,
        *,
        init_method: str = "env://",
        rpc_timeout: float = 60,
        num_worker_threads: int = 16,
        devices: Iterable[DeviceLike] | None = None,
        device_maps: Mapping[str, Mapping[Any, DeviceLike]] | None = None,
        cuda_ipc: bool = True,
        transport: Literal["auto", "tcp", "grpc", "nixl"] = "auto",
        bind_host: str | None = None,
        advertise_host: str | None = None,
        port: int = 0,
        data_port: int = 0,
        init_timeout: float = 300,
        dead_after: float = 10,
        token: str | None = None,
        tls: TlsOptions | None = None,
        trusted_network: bool = False,
        exposed_only: bool = False,
        max_inflight_bytes: Size = "256MiB",
        max_message_bytes: Size = "64GiB",
        remat_budget: Size | Mapping[Any, Size] | None = None,
        spin: bool = True,
    ) -> None:
        given = locals()
        for name in _CHECKS:
            setattr(self, name, given[name])

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _CHECKS:
            raise AttributeError(f"There is no option {name!r}. The options are: {', '.join(_CHECKS)}")
        value = _CHECKS[name](value, name)
        options = vars(self) | {name: value}
        if options.get("transport") == "nixl" and options.get("tls") is not None:
            raise ValueError(
                "transport='nixl' cannot be used with tls, because NIXL does not encrypt tensors"
            )
        super().__setattr__(name, value)

    def set_devices(self, devices: Iterable[DeviceLike]) -> None:
        """Set the devices that this worker's handlers, callbacks and messages may use."""
        self.devices = _devices(devices, "devices")

    def set_device_map(self, to: str, device_map: Mapping[Any, DeviceLike]) -> None:
        """Add entries, from this worker's devices to those of worker `to`. Replies use the inverse."""
        known = self.device_maps.get(to, {})
        added = _device_maps({to: device_map}, "device_maps")[to]
        for source, target in added.items():
            if known.get(source, target) != target:
                raise ValueError(
                    f"device_maps[{to!r}] already maps {source} to {known[source]}, not {target}"
                )
        self.device_maps = {**self.device_maps, to: known | added}

    def __repr__(self) -> str:
        shown = (f"{k}={'<hidden>' if k == 'token' and v else repr(v)}" for k, v in vars(self).items())
        return f"{type(self).__name__}({', '.join(shown)})"


class TensorPipeRpcBackendOptions(RpcOptions):
    """`RpcOptions` under torch's name. TensorPipe's `_transports` and `_channels` are ignored."""

    def __init__(self, *, _transports: object = None, _channels: object = None, **options: Any) -> None:
        super().__init__(**options)


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if not value.strip():
        raise ValueError(f"{name} must not be empty")
    return value.strip()


def _init_method(value: object, name: str) -> str:
    url = _text(value, name)
    if "://" not in url:
        raise ValueError(f"{name} must be like 'env://', 'tcp://HOST:PORT' or 'file:///PATH', not {url!r}")
    return url


def _host(value: object, name: str) -> str | None:
    if value is None:
        return None
    host = _text(value, name).removeprefix("[").removesuffix("]")
    if host.count(":") == 1 or any(character in host for character in "/ ]"):
        raise ValueError(f"{name} must be a host name or an IP address, without a port, not {value!r}")
    return host


def _seconds(least: float) -> Callable[[object, str], float]:
    def check(value: object, name: str) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number of seconds, not {value!r}")
        if not float(value) >= least:
            raise ValueError(f"{name} must be at least {least:g} seconds, not {value!r}")
        return float(value)

    return check


def _integer(least: int, most: int) -> Callable[[object, str], int]:
    def check(value: object, name: str) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, not {value!r}")
        if not least <= int(value) <= most:
            raise ValueError(f"{name} must be from {least} to {most}, not {value!r}")
        return int(value)

    return check


def _flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _transport(value: object, name: str) -> object:
    if value not in ("auto", "tcp", "grpc", "nixl"):
        raise ValueError(f"{name} must be 'auto', 'tcp', 'grpc' or 'nixl', not {value!r}")
    return value


def _tls(value: object, name: str) -> object:
    if value is not None and not isinstance(value, TlsOptions):
        raise TypeError(f"{name} must be TlsOptions(cert, key, ca) or None, not {type(value).__name__}")
    return value


def _message_size(value: Any, name: str) -> int:
    size = parse_size(value, name)
    if not 1 << 12 <= size < 1 << 63:
        raise ValueError(f"{name} must be at least 4 KiB and under 2**63 bytes, not {value!r}")
    return size


def _devices(value: Any, name: str) -> list[torch.device]:
    return [] if value is None else list(bounding_set(value, name))


def _mapped_device(value: DeviceLike, name: str) -> torch.device:
    device = parse_device(value, name)
    return torch.device("cpu") if device.type == "cpu" else bounding_set([device], name)[0]


def _device_maps(value: object, name: str) -> dict[str, DeviceMap]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(
        isinstance(to, str) and isinstance(entries, Mapping) for to, entries in value.items()
    ):
        raise TypeError(f"{name} must be like {{'worker1': {{0: 1}}}}, not {value!r}")
    maps = {}
    for to, entries in value.items():
        where = f"{name}[{to!r}]"
        maps[to] = {
            _mapped_device(here, where): _mapped_device(there, where) for here, there in entries.items()
        }
        if len(set(maps[to].values())) < len(entries):
            raise ValueError(f"{where} must be one to one, so that replies can use its inverse: {entries!r}")
    return maps


def _remat_budget(value: Any, name: str) -> int | dict[torch.device, int] | None:
    if isinstance(value, Mapping):
        return {parse_device(device, name): parse_size(size, name) for device, size in value.items()}
    return None if value is None else parse_size(value, name)


_CHECKS: dict[str, Callable[[Any, str], object]] = {
    "init_method": _init_method,
    "rpc_timeout": _seconds(0),
    "num_worker_threads": _integer(1, 4096),
    "devices": _devices,
    "device_maps": _device_maps,
    "cuda_ipc": _flag,
    "spin": _flag,
    "transport": _transport,
    "bind_host": _host,
    "advertise_host": _host,
    "port": _integer(0, 65535),
    "data_port": _integer(0, 65535),
    "init_timeout": _seconds(0.1),
    "dead_after": _seconds(0.1),
    "token": lambda value, name: None if value is None else _text(value, name),
    "tls": _tls,
    "trusted_network": _flag,
    "exposed_only": _flag,
    "max_inflight_bytes": _message_size,
    "max_message_bytes": _message_size,
    "remat_budget": _remat_budget,
}
