"""Loads the compiled simulator and declares the functions of csrc/exports.cpp."""

import ctypes
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_void_p

from ._build import library_path

_library = ctypes.CDLL(str(library_path()))


def _function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"simdev_{name}", _library))


register = _function("register", None)
adopt_default_generator = _function("adopt_default_generator", None, c_void_p)
device_count = _function("device_count", c_int)
current_device = _function("current_device", c_int)
host_waits = _function("host_waits", c_int64)
take_races = _function("take_races", c_char_p)
take_trace = _function("take_trace", c_char_p)
reuse_streams = _function("reuse_streams", None, c_bool)
limit_allocations = _function("limit_allocations", None, c_int64)
fail = _function("fail", None)
register_as_pinned = _function("register_as_pinned", None, c_void_p, c_int64)
device_bytes = _function("device_bytes", c_int64, c_int)
pinned_bytes = _function("pinned_bytes", c_int64)
peak_pinned_bytes = _function("peak_pinned_bytes", c_int64)
close_gate = _function("close_gate", c_int64, c_int, c_int64, c_double)
open_gate = _function("open_gate", None, c_int64)
wait_until_gate_blocks = _function("wait_until_gate_blocks", c_bool, c_int64, c_double)
pump_calls = [
    ctypes.cast(_library[f"simdev_{name}"], c_void_p).value
    for name in ("memcpy_async", "event_record", "event_synchronize")
]
reset = _function("reset", None)
