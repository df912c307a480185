"""What a scenario knows of the machine that it runs on: the simulated device, the emulator or a GPU.

The first two report a missing wait by themselves. On a GPU it must show as a wrong value, so scenarios
queue `slow()` kernels ahead of the work that others have to wait for.
"""

import contextlib
import logging
import sys

import torch

from tests import emulator, puppets
from tests.internals import ring_ends, shared_rings, slots
from tests.sim.streams import on

WORKERS = ["caller", "callee", "third"]
SLOT_BYTES = 4096

# About 50 ms. The emulator puts off all work by itself, and needs only to answer a few polls with no.
_SLOW_CYCLES = 4_000_000 if emulator.active() else 100_000_000

state = {}
"""For handlers to keep things in. A lambda would take a copy of a global of its own module."""
sim = None
first = second = None
"""This worker's two declared devices. With one GPU they are the same."""


def declared(kind, name):
    """The workers' numbers differ where they can, so that a tensor that ignores the pairing shows."""
    count = 4 if kind == "sim" else torch.cuda.device_count()
    indices = (2, 3) if name == "callee" and count >= 4 else range(min(2, count))
    return [f"{kind}:{index}" for index in indices]


def prepare(kind, name, settings=None):
    """Run this in a new process. Returns the devices that the worker is to declare."""
    global sim, first, second
    logging.getLogger("cudarpc").setLevel(logging.INFO)
    # So that small tensors go round the rings.
    slots.PINNED_SLOT_BYTES = SLOT_BYTES
    shared_rings.SLOT_BYTES = dict.fromkeys(shared_rings.SLOT_BYTES, (SLOT_BYTES // 4, SLOT_BYTES))
    ring_ends._ANSWER_SECONDS = 60  # a loaded machine must not change the route
    slots.SMALL_SLOT_BYTES = 128
    if kind == "sim":
        from tests import simdev as sim
        from tests.simdev import ipc

        sim.reuse_streams(False)
        ipc.install()
    elif emulator.active():
        emulator.configure(**settings or {})
    devices = declared(kind, name)
    first, second = torch.device(devices[0]), torch.device(devices[-1])
    return devices


def start(stage, kind, names=WORKERS, own_options=None, settings=None, **options):
    """A group of puppets, each with its declared devices unless `own_options` says otherwise.

    `settings` are the emulator's, and have no effect elsewhere.
    """
    group = [stage.puppet() for _ in names]
    for puppet, name in zip(group, names, strict=True):
        puppet.start(prepare, kind, name, settings)
    for rank, (puppet, name) in enumerate(zip(group, names, strict=True)):
        own = {"devices": puppet.result()} | options | (own_options or {}).get(name, {})
        stage.joining(name, rank, len(names), puppet, **own)
    for puppet in group:
        puppet.result()
    return group


def play(group, scenario, *args):
    """Run `scenario` on the first worker, and check that no process has seen a race or logged an error."""
    group[0].run(scenario, *args)
    found = puppets.together(group, faults)
    assert not any(found), f"{scenario.__name__}: {found}"


class SharedGroup:
    """Plays scenarios on one group, which lasts until one fails or asks for other options."""

    def __init__(self, kind, **options):
        self._kind, self._common = kind, options
        self._stage = self._options = self._group = None

    def play(self, scenario, **options):
        try:
            if options != self._options:
                self.close()
                self._stage, self._options = puppets.Stage(), options
                self._group = start(self._stage, self._kind, **self._common | options)
            play(self._group, scenario)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._stage:
            self._stage.close()
        self._stage = self._options = self._group = None


def faults():
    for device in sim.DEVICES if sim else (first, second):  # pinned copies are checked when they finish
        torch.accelerator.synchronize(device)
    races = sim.races() if sim else emulator.races() if emulator.active() else []
    return races + [line for line in puppets.log_records if line.startswith("ERROR")]


def slow(*devices):
    """Queue a long kernel on the current streams. To the simulator, all work is as slow as can be."""
    if sim is None:
        for device in devices or {first, second}:
            with torch.cuda.device(device):
                torch.cuda._sleep(_SLOW_CYCLES)


def slow_for_cupy():
    """The same on CuPy's current stream."""
    handle = sys.modules["cupy"].cuda.get_current_stream().ptr
    with torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()):
        torch.cuda._sleep(_SLOW_CYCLES)


def stall(device):
    """Keep the current stream of `device` busy. Returns a function that lets it go on."""
    if sim:
        return sim.Gate(torch.accelerator.current_stream(device), patience=10).open
    if emulator.active():
        return emulator.Gate(torch.cuda.current_stream(device), patience=30).open
    for _ in range(20):
        slow(device)
    return lambda: None


@contextlib.contextmanager
def stalled(device):
    resume = stall(device)
    try:
        yield
    finally:
        resume()


@contextlib.contextmanager
def no_host_wait():
    if counter := sim or (emulator if emulator.active() else None):
        before = counter.host_waits()
        yield
        assert counter.host_waits() == before, "this thread waited for the device"
    else:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def place(name, suffix=""):
    """The last device of worker `name`, as `RemoteModule` and `shard` spell it."""
    return f"{name}/{declared(first.type, name)[-1]}{suffix}"


def side_streams():
    """Make new streams current, as a user with streams of their own would."""
    return on(*(torch.Stream(device) for device in {first, second}))


def filled(value, device=None, size=8):
    """A tensor that holds -1 until a slow kernel has run."""
    tensor = torch.full((size,), -1.0, device=device or first)
    slow(tensor.device)
    return tensor.fill_(value)


def check(tensor, value, device=None):
    assert tensor.device == (device or first), f"it is on {tensor.device}, not {device or first}"
    found = set(tensor.flatten().tolist())
    assert found == {value}, f"it holds {found}, not {value}"
