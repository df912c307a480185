# cython: language_level=3, auto_pickle=False, binding=False, nonecheck=True
"""The compiled core: the lanes' framing and waiting, the packing of tensors, and the common path of a call.

Each included file has one job, and core.pyi has the Python view of them all. A class whose name ends in `Base`
is the common path of a Python subclass, which has the policy and the rare cases.

The GIL is the lock here. Between two calls into Python, compiled code is never interrupted by another thread
or by a signal handler. A finalizer may still run wherever a container is made or a reference is dropped.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBUF_WRITE
from cpython.buffer cimport PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromMemory, PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject, PyObject_GenericGetAttr
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.unicode cimport PyUnicode_AsEncodedString, PyUnicode_DecodeUTF8
from cpython.weakref cimport PyWeakref_NewRef
from libc.errno cimport EAGAIN, EINTR, EPROTO, errno
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, memmove, memset
from posix.stdlib cimport posix_memalign
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec
from posix.uio cimport iovec
from posix.unistd cimport getpid

import sys

# A free-threaded Python turns its GIL on to load this module, unless it was told not to.
if hasattr(sys, "_is_gil_enabled") and not sys._is_gil_enabled():
    raise ImportError(
        "cudarpc needs the GIL, which this Python has turned off. "
        "Start it without PYTHON_GIL=0 and -X gil=0, or use a build that is not free-threaded"
    )

import functools
import gc
import mmap
import os
import pickle
import struct
import types
from collections import OrderedDict, deque
from contextvars import ContextVar

import torch
from google.protobuf.message import DecodeError

from cudarpc._base import _torch, interrupts
from cudarpc._base.errors import MessageTooLargeError, RpcError, describe, log_exception
from cudarpc._base.interrupts import hold, interruptible, raised_by_handler, release, uninterrupted
from cudarpc._proto.worker_pb2 import Cancel, Credit, Envelope, Piece
from cudarpc._base.sizes import format_size, size_class
from cudarpc._base.reentry import collect_early, held_here, is_refusal_to_wait, reentered, service, tracked_lock

include "system.pxi"
include "memory.pxi"
include "held.pxi"
include "backoff.pxi"
include "affinity.pxi"
include "executor.pxi"
include "thread_locals.pxi"
include "frames.pxi"
include "frame_reader.pxi"
include "tls_stream.pxi"
include "socket_writer.pxi"
include "socket_lane.pxi"
include "borrowing.pxi"
include "nixl_requests.pxi"
include "pump.pxi"
include "stream_waits.pxi"
include "run_copies.pxi"
include "releases.pxi"
include "allocator_faults.pxi"
include "spare_memory.pxi"
include "blocks.pxi"
include "barrier.pxi"
include "cursors.pxi"
include "tensors.pxi"
include "tensor_table.pxi"
include "pickling.pxi"
include "plain.pxi"
include "promise.pxi"
include "flow.pxi"
include "codec.pxi"
include "dispatcher.pxi"
include "callee.pxi"
include "turns.pxi"
include "caller.pxi"
include "proxy.pxi"
