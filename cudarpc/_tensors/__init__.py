"""What every layer needs to know of tensors, with no RPC in it. Importing it does not load remat."""

from cudarpc._tensors.boxes import Box, pieces_of
from cudarpc._tensors.checksums import checksum, checksum_each
from cudarpc._tensors.data_assignment import check_data_assignments
from cudarpc._tensors.identity import identity_of, memory_of
from cudarpc._tensors.kinds import StandIn, is_dense, is_dtensor, is_instance, is_wrapper
from cudarpc._tensors.placing import (
    allow_mixing,
    beside,
    budget_of,
    contiguous_copy,
    device_of,
    idle_reader,
    is_remat,
    parse_device,
    plain,
    split_device,
    to_device,
)
from cudarpc._tensors.raw_bytes import host_bytes
from cudarpc._tensors.walks import (
    ATOMS,
    Opaque,
    contents_of,
    map_tensors,
    put_together,
    reachable,
    take_apart,
    tensors_in,
)

__all__ = [
    "ATOMS",
    "Box",
    "Opaque",
    "StandIn",
    "allow_mixing",
    "beside",
    "budget_of",
    "check_data_assignments",
    "checksum",
    "checksum_each",
    "contents_of",
    "contiguous_copy",
    "device_of",
    "host_bytes",
    "identity_of",
    "idle_reader",
    "is_dense",
    "is_dtensor",
    "is_instance",
    "is_remat",
    "is_wrapper",
    "map_tensors",
    "memory_of",
    "parse_device",
    "pieces_of",
    "plain",
    "put_together",
    "reachable",
    "split_device",
    "take_apart",
    "tensors_in",
    "to_device",
]
