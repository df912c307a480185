"""The doctor's checks of this machine."""

import importlib.metadata
import os
import platform
import re
import resource
from collections.abc import Iterator

import torch
from google.protobuf.internal import api_implementation

from cudarpc import __version__
from cudarpc._base import addresses
from cudarpc._base.sizes import format_size
from cudarpc._cli.credentials import Credentials
from cudarpc._cli.errors import describe
from cudarpc._cli.findings import Fault, Finding
from cudarpc._cli.self_test import self_test
from cudarpc.agent import nixl

_NVIDIA_DRIVER = "/proc/driver/nvidia/version"
_ENOUGH_FILES = 1024
_ENOUGH_LOCKED_BYTES = 1 << 30  # 16 MiB for each peer, and UCX's own buffers


def check_machine(credentials: Credentials) -> Iterator[Finding]:
    yield from _versions()
    yield (devices := _devices())
    if torch.cuda.is_available():
        yield _cupy()
    yield _token(credentials)
    yield _network()
    yield _rdma()
    yield _open_files()
    usable = devices.level == "ok" and torch.accelerator.is_available()
    accelerator = torch.accelerator.current_accelerator() if usable else None
    yield from self_test(accelerator and torch.device(accelerator.type, 0))


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]


def _versions() -> Iterator[Finding]:
    packages = ("torch", "grpcio", "protobuf", "numpy")
    listed = ", ".join(f"{name} {version_of(name) or '(not installed)'}" for name in packages)
    yield Finding("versions", f"Python {platform.python_version()}, cudarpc {__version__}, {listed}")
    for requirement in (version_of("cudarpc") and importlib.metadata.requires("cudarpc")) or ():
        if floor := re.fullmatch(r"([\w-]+)>=([\d.]+)", requirement):
            version = version_of(floor[1])
            if version is None or _numbers(version) < _numbers(floor[2]):
                text = f"cudarpc needs {requirement}, and finds {version or 'none'}"
                yield Finding("versions", text, "fault", "too-old", f"Run: pip install '{requirement}'")
    if api_implementation.Type() == "python":
        advice = "Unset PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION, or install protobuf from a wheel"
        text = "protobuf runs as pure Python, which slows every call"
        yield Finding("versions", text, "warning", "slow-protobuf", advice)


def _devices() -> Finding:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        try:
            count = torch.accelerator.device_count()
            return Finding(
                "devices", ", ".join(_device(torch.device(accelerator.type, n)) for n in range(count))
            )
        except Exception as error:
            advice = "This is torch's own error. Check the driver, and whether other jobs fill the GPU"
            return Finding("devices", describe(error), "fault", "device-broken", advice)
    if not os.path.exists(_NVIDIA_DRIVER):
        return Finding("devices", "No GPU, so the CPU is tested")
    if torch.version.cuda is None:
        cause, advice = "this build of torch has no CUDA", "Install a CUDA build of torch"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause, advice = f"CUDA_VISIBLE_DEVICES is {visible!r}", "Unset it, or list GPUs that exist"
    else:
        cause = f"torch, which is built for CUDA {torch.version.cuda}, finds no GPU"
        advice = "Check that nvidia-smi lists one, and shows at least that CUDA version"
    return Finding("devices", f"NVIDIA's driver is loaded, but {cause}", "warning", "gpu-unused", advice)


def _device(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    properties = torch.cuda.get_device_properties(device)
    return f"{device} ({properties.name}, {format_size(properties.total_memory)})"


def _cupy() -> Finding:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return Finding("cupy", "Not installed. Only CuPy's own arrays and streams need it")
        advice = f"Install the CuPy that matches torch's CUDA {torch.version.cuda}, and no other"
        return Finding("cupy", f"CuPy does not work: {describe(error)}", "warning", "cupy-broken", advice)
    return Finding("cupy", f"CuPy {cupy.__version__}")


def _token(credentials: Credentials) -> Finding:
    file = credentials.token_file
    if file is not None and not credentials.given and not os.path.exists(file):
        return Finding("token", f"None yet. The first init_rpc makes {file}; copy it to the other machines")
    try:
        _ = credentials.key
    except Fault as fault:
        return fault.finding
    return Finding("token", f"From {file or 'CUDARPC_TOKEN'}")


def _network() -> Finding:
    try:
        address = addresses.address_from_environment() or addresses.outward_address()
    except ValueError as error:
        return Finding("network", str(error), "fault", "bad-interface", "Correct that variable, or unset it")
    if address is None:
        return Finding("network", "Loopback only, so every worker must be on this machine")
    return Finding("network", f"This machine is {address} to others, unless the route to them says otherwise")


def _rdma() -> Finding:
    ports, installed = nixl.rdma_ports(), nixl.find() is not None
    if not ports:
        return Finding(
            "rdma", "No active RDMA port" + (", so transport='nixl' would use TCP" if installed else "")
        )
    text = f"Active ports: {', '.join(ports)}"
    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if installed and lockable != resource.RLIM_INFINITY and lockable < _ENOUGH_LOCKED_BYTES:
        text += f", but a process may lock only {format_size(lockable)}, so NIXL may fall back to TCP"
        advice = "Run `ulimit -l unlimited`, or give the container `--ulimit memlock=-1`"
        return Finding("rdma", text, "warning", "little-locked-memory", advice)
    if installed:
        return Finding("rdma", f"{text}. Workers use them with transport='nixl'")
    return Finding(
        "rdma", f"{text}, but NIXL is not installed", "warning", "rdma-unused", nixl.how_to_install()
    )


def _open_files() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    text = f"A process may open {limit} files"
    if limit < _ENOUGH_FILES:
        return Finding(
            "limits", text, "warning", "few-files", "Each peer takes several. Raise it with `ulimit -n`"
        )
    return Finding("limits", text)
