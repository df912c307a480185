"""What functions.proto promises of values, beyond their types."""

import torch

from cudarpc._proto.functions_pb2 import DType

# Protobuf's parsers stop at 100 nested messages, and each map is three.
MAX_DEPTH = 30
MAX_DIMENSIONS = 64

TORCH_DTYPES: dict[int, torch.dtype] = {
    number: getattr(torch, name.removeprefix("DTYPE_").lower()) for name, number in DType.items() if number
}
DTYPE_NUMBERS = {dtype: number for number, dtype in TORCH_DTYPES.items()}

Path = tuple[str | int, ...]
"""Where a value is, such as ("args", 0, "mask")."""


def spell(path: Path) -> str:
    return f"{path[0]}" + "".join(f"[{key!r:.60}]" for key in path[1:])
