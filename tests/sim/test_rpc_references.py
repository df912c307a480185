"""References whose device work is still running. A held reply would otherwise finish it, and hide a race."""

import queue

import pytest
import torch

import cudarpc
from tests.devices import rig
from tests.puppets import eventually


class Writer:
    """Its tensor is outside the value, where no search finds it."""

    def __init__(self):
        rig.state["go"].get()
        self._write()

    def write_on_own_stream(self):
        stream = torch.Stream(rig.first)
        stream.wait_stream(torch.accelerator.current_stream(rig.first))
        torch.accelerator.set_stream(stream)
        self._write()

    def _write(self):
        rig.state["gates"].append(rig.stall(rig.first))
        rig.state["written"] = rig.filled(1)

    def read(self):
        rig.state["read"].put(rig.state["written"] + 1)


class Replacer:
    def __init__(self):
        self.tensor = rig.filled(1)

    def replace(self):
        rig.state["gates"].append(rig.stall(rig.first))
        self.tensor = self.tensor + 1
        rig.state["read"].put(None)


def an_actor_runs_after_its_constructor():
    actor = cudarpc.actor("caller", Writer)
    actor.rpc_async().read()
    rig.state["go"].put(None)


def a_cancelled_call_keeps_an_actors_order():
    actor = cudarpc.actor("caller", Writer)
    assert actor.rpc_async().read().cancel()
    actor.rpc_async().read()
    rig.state["go"].put(None)


def an_actors_method_changes_streams():
    actor = cudarpc.actor("caller", Writer)
    actor.rpc_async().write_on_own_stream()
    actor.rpc_async().read()
    rig.state["go"].put(None)


def a_method_frees_what_an_earlier_one_made():
    rref = cudarpc.remote("caller", Replacer)
    rref.rpc_async().replace()
    rig.state["read"].get(timeout=30)
    rig.state["gates"].pop()()
    rref.to_here()
    rref.rpc_async().replace()


def a_value_is_freed_under_its_reader():
    rref = cudarpc.RRef(rig.filled(1))
    with rig.side_streams():
        rig.state["gates"].append(rig.stall(rig.first))
        result = rref.local_value() + 1
    del rref
    eventually(lambda: rig.sim.device_bytes() == result.nbytes)
    rig.state["read"].put(result)


@pytest.mark.parametrize(
    "program",
    [
        an_actor_runs_after_its_constructor,
        a_cancelled_call_keeps_an_actors_order,
        an_actors_method_changes_streams,
        a_method_frees_what_an_earlier_one_made,
        a_value_is_freed_under_its_reader,
    ],
)
def test_no_race(stage, program):
    def scenario():
        rig.state.update(go=queue.Queue(), read=queue.Queue(), gates=[])
        with rig.no_host_wait():
            program()
        rig.state["kept"] = rig.state["read"].get(timeout=30)
        for resume in rig.state["gates"]:
            resume()

    rig.play(rig.start(stage, "sim", ["caller"]), scenario)
