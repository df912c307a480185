"""The worst state in which a driver can be killed."""

import ctypes
import os

import cudarpc
from tests.puppets import eventually


def _hold_the_gil(flag):
    ctypes.PyDLL(None).system(f"touch '{flag}'; exec sleep 600 # cudarpc".encode())


def get_stuck_and_fork(worker, flag):
    """Returns the id of a child that has all of this process's descriptors: no hook of Python's has run."""
    cudarpc.rpc_async(worker, _hold_the_gil, (flag,), timeout=0)
    eventually(flag.exists)
    if (child := ctypes.PyDLL(None).fork()) == 0:
        ctypes.PyDLL(None).sleep(600)
        os._exit(0)
    return child
