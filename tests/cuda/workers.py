"""Workers on the emulator as a user would start them: unlike `rig.start`, with the product's own sizes."""

import contextlib
import logging

import torch

import cudarpc
from tests import emulator, internals
from tests.gpu import test_nixl
from tests.puppets import Stage, together

MIB = 1 << 20
PAIR = ["caller", "callee"]


def echo(value):
    return value


def prepare(settings):
    logging.getLogger("cudarpc").setLevel(logging.INFO)
    emulator.configure(**settings)
    internals.set_limit("_devices.ring_ends", "_ANSWER_SECONDS", 60)  # or the load would choose the route


def join(stage, name, rank, world_size, settings=None, **options):
    """A puppet that has begun `init_rpc`, by default with "cuda:0"."""
    puppet = stage.puppet()
    puppet.run(prepare, settings or {})
    if options.get("transport") == "nixl":
        puppet.run(test_nixl.prepare)
    return stage.joining(name, rank, world_size, puppet, **{"devices": ["cuda:0"]} | options)


@contextlib.contextmanager
def workers(names=PAIR, settings=None, own_options=None, **options):
    """Puppets that have joined. A race, or an error in a log, on one that is still alive fails the test."""
    with contextlib.closing(Stage()) as stage:
        group = [
            join(stage, name, rank, len(names), settings, **options | (own_options or {}).get(name, {}))
            for rank, name in enumerate(names)
        ]
        for puppet in group:
            puppet.result()
        yield group
        alive = [puppet for puppet in group if puppet.is_alive()]
        assert not any(together(alive, emulator.races))
        assert not [line for puppet in alive for line in puppet.log() if line.startswith("ERROR")]


def echo_checked(elements, device="cuda:0", to="callee"):
    sent = torch.arange(elements, dtype=torch.int32)
    assert cudarpc.rpc_sync(to, echo, (sent.to(device),)).cpu().equal(sent)
