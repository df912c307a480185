"""The walks of `cudarpc._tensors`, until their last user imports them from there."""

from cudarpc._tensors import Opaque, map_tensors, put_together, take_apart, tensors_in

__all__ = ["Opaque", "map_tensors", "put_together", "take_apart", "tensors_in"]
