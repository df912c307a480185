"""Lends the caller's random generators to the workers, so that dropout draws what one process would."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator

import torch

from cudarpc.futures._blocking import block

States = dict[str, bytes]
"""The states of default generators, by the type of their device."""

_lending = threading.RLock()
_borrowing = threading.Lock()
_borrower: int | None = None


def states_of(device: torch.device) -> States:
    """Those of the CPU and of `device`."""
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {kind: state.numpy().tobytes() for kind, state in states.items()}


def set_states(states: States, device: torch.device) -> None:
    for kind in states.keys() & {"cpu", device.type}:
        state = torch.frombuffer(bytearray(states[kind]), dtype=torch.uint8)
        if kind == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def lent(device: torch.device) -> Iterator[States | None]:
    """On the caller, yields its states, and afterwards takes them as they have been updated.

    While another thread has them it yields None, since two forwards must not draw the same numbers.
    """
    if not _lending.acquire(False):
        yield None
        return
    try:
        before = states_of(device)
        yield (states := dict(before))
        if states != before and states_of(device) == before:  # never rewind another thread's draws
            set_states(states, device)
    finally:
        _lending.release()


@contextlib.contextmanager
def drawing_from(states: States, device: torch.device) -> Iterator[None]:
    """A block that draws from `states`, and updates them. This process's generators stay as they were.

    If `states` has none for the type of `device`, that is seeded from the CPU's.
    """
    own, seeded = states_of(device), None
    try:
        set_states(states, device)
        if device.type not in states:
            seed = int.from_bytes(hashlib.blake2b(states["cpu"], digest_size=7).digest())
            seeded = torch.Generator(device).manual_seed(seed).get_state().numpy().tobytes()
            set_states({device.type: seeded}, device)
        yield
        if seeded and states_of(device)[device.type] != seeded:
            torch.rand((), device="cpu")  # so that the next seed is another
        states |= {kind: state for kind, state in states_of(device).items() if kind in states}
    finally:
        set_states(own, device)


@contextlib.contextmanager
def borrowed(states: States, device: torch.device) -> Iterator[None]:
    """`drawing_from` on a worker, whose callers take turns at its generators."""
    _take_turn()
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
    states = states_of(device)
    _end_turn()
    try:
        yield states
    finally:
        _take_turn()
        set_states(states, device)


def _take_turn() -> None:
    global _borrower
    if not _borrowing.acquire(False):
        block(_borrowing.acquire, None)
    _borrower = threading.get_ident()


def _end_turn() -> None:
    global _borrower
    _borrower = None
    _borrowing.release()
