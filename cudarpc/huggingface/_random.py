"""Lends the caller's random generators to the workers, so that dropout draws what one process would."""

import contextlib
import hashlib
import pickle
import random
import threading
from collections.abc import Iterator

import numpy.random
import torch

from cudarpc.futures._blocking import block

States = dict[str, bytes]
"""The states of default generators, by the type of their device."""

PYTHON = "python"
"""The key for those of `random` and NumPy. Other threads may count on them, so they are lent only if used."""

_lending = threading.RLock()
_borrowing = threading.Lock()
_borrower: int | None = None
_has_borrowed_python = False


def is_python_draw(function: object) -> bool:
    """Whether it is a function of `random` or `numpy.random`, under any name."""
    owner = getattr(function, "__self__", None)
    return any(owner is each.random.__self__ for each in (random, numpy.random))


def states_of(device: torch.device, python: bool = False) -> States:
    """Those of the CPU and of `device`."""
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    found = {kind: state.numpy().tobytes() for kind, state in states.items()}
    if python:
        found[PYTHON] = pickle.dumps((random.getstate(), numpy.random.get_state(legacy=False)))
    return found


def set_states(states: States, device: torch.device) -> None:
    if PYTHON in states:
        of_python, of_numpy = pickle.loads(states[PYTHON])
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)
    for kind in states.keys() & {"cpu", device.type}:
        state = torch.frombuffer(bytearray(states[kind]), dtype=torch.uint8)
        if kind == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def lent(device: torch.device, python: bool) -> Iterator[States | None]:
    """On the caller, yields its states, and afterwards takes them as they have been updated.

    While another thread has them it yields None, since two forwards must not draw the same numbers.
    """
    if not _lending.acquire(False):
        yield None
        return
    try:
        before = states_of(device, python)
        yield (states := dict(before))
        if states != before:
            now = states_of(device, python)
            # Never rewind another thread's draws.
            set_states({kind: states[kind] for kind in now if now[kind] == before[kind]}, device)
    finally:
        _lending.release()


@contextlib.contextmanager
def drawing_from(states: States, device: torch.device) -> Iterator[None]:
    """A block that draws from `states`, and updates them. This process's generators stay as they were.

    If `states` has none for the type of `device`, that is seeded from the CPU's.
    """
    own, seeded = states_of(device, PYTHON in states), None
    try:
        set_states(states, device)
        if device.type not in states:
            seed = int.from_bytes(hashlib.blake2b(states["cpu"], digest_size=7).digest())
            seeded = torch.Generator(device).manual_seed(seed).get_state().numpy().tobytes()
            set_states({device.type: seeded}, device)
        yield
        if seeded and states_of(device)[device.type] != seeded:
            torch.rand((), device="cpu")  # so that the next seed is another
        states |= {
            kind: state for kind, state in states_of(device, PYTHON in states).items() if kind in states
        }
    finally:
        set_states(own, device)


@contextlib.contextmanager
def borrowed(states: States, device: torch.device) -> Iterator[None]:
    """`drawing_from` on a worker, whose callers take turns at its generators."""
    _take_turn(PYTHON in states)
    try:
        with drawing_from(states, device):
            yield
    finally:
        _end_turn()


@contextlib.contextmanager
def handed_back(device: torch.device) -> Iterator[States | None]:
    """Inside `borrowed`, a block in which the lender has the states again, and may update them."""
    if _borrower != threading.get_ident():
        yield None
        return
    states = states_of(device, _has_borrowed_python)
    _end_turn()
    try:
        yield states
    finally:
        _take_turn(PYTHON in states)
        set_states(states, device)


def _take_turn(python: bool) -> None:
    global _borrower, _has_borrowed_python
    if not _borrowing.acquire(False):
        block(_borrowing.acquire, None)
    _borrower, _has_borrowed_python = threading.get_ident(), python


def _end_turn() -> None:
    global _borrower
    _borrower = None
    _borrowing.release()
