"""Says what the checks run on, and fails if there is no GPU."""

import importlib.metadata
import os
import platform
import re
import sys

import torch

from tests import emulator

PACKAGES = (
    r"torch|[Cc]ython|cupy.*|nixl.*|grpcio.*|protobuf|xxhash|numpy|scikit-learn|pytest|nvidia-(nccl|cudnn).*"
    r"|transformers"
)


def main() -> None:
    print(f"Python {platform.python_version()} at {sys.executable}")
    print(f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores")
    versions = {each.name: each.version for each in importlib.metadata.distributions()}
    print(", ".join(f"{name} {versions[name]}" for name in sorted(versions) if re.fullmatch(PACKAGES, name)))
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device.")
    if emulator.active():
        print("This is the emulator. Nothing here is a GPU's result, and the times mean nothing.")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        print(f"cuda:{index} is {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    print(f"CUDA {torch.version.cuda}")


if __name__ == "__main__":
    main()
