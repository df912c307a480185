"""Torch's default generators on the workers of a run, so that dropout goes on as if it had never stopped.

Two processes are never given one state, since replicas that load one checkpoint must not draw alike. So a
process takes only the state that was saved under its own name.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from cudarpc._base.current import Process
from cudarpc._base.errors import RpcError
from cudarpc._rpc.api import get_worker_info, rpc_async, workers
from cudarpc._training.placement import generator_states
from cudarpc._training.remote_tensor import RemoteTensor
from cudarpc.futures import wait_all
from cudarpc.nn._data_parallel import DistributedDataParallel
from cudarpc.nn._remote_module import RemoteModule

Generators = dict[str, torch.Tensor]
"""What `generator_states` gives for one process."""


def random_state(model: torch.nn.Module, weights: Iterable[Any]) -> dict[str, Any]:
    """The random state of this process, of `model`'s other replicas, and of the workers that run it."""
    hosts = [rpc_async(name, generator_states) for name in _hosts(model, weights)]
    replicas = {name: rpc_async(name, generator_states) for name in _other_replicas(model)}
    callers = {_own_name(): generator_states()}
    for name, asked in replicas.items():
        with contextlib.suppress(RpcError):  # the survivors of a lost replica must still be able to save
            callers[name] = asked.wait()
    return {"saver": _own_name(), "callers": callers, "hosts": wait_all(hosts)}


def restore_random_state(saved: Mapping[str, Any], model: torch.nn.Module, weights: Iterable[Any]) -> None:
    """The workers that run parts of `model` are paired with the saved ones in order, whatever their names."""
    if _own_name() == saved["saver"]:
        pairs = zip(_hosts(model, weights), saved["hosts"], strict=False)
        wait_all([rpc_async(name, _set_generators, (states,)) for name, states in pairs])
    _set_generators(saved["callers"].get(_own_name(), {}))


def _own_name() -> str:
    if Process.worker is not None:
        return get_worker_info().name
    is_ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
    return f"rank:{torch.distributed.get_rank()}" if is_ranked else ""


def _hosts(model: torch.nn.Module, weights: Iterable[Any]) -> list[str]:
    """The other workers that run parts of `model`, in the order of those parts."""
    names = [each.on for each in model.modules() if isinstance(each, RemoteModule)]
    names += [each.worker for each in weights if isinstance(each, RemoteTensor)]
    return [name for name in dict.fromkeys(names) if name != _own_name()]


def _other_replicas(model: torch.nn.Module) -> set[str]:
    replicas = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    names = {name for each in replicas for name in each._membership.names} - {_own_name()}
    return names & {each.name for each in workers()} if names and Process.worker is not None else set()


def _set_generators(states: Generators) -> None:
    """A device that this process lacks is passed over."""
    for name, state in states.items():
        kind, _, index = name.partition(":")
        if kind == "cpu":
            torch.set_rng_state(state)
        elif (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
            continue
        elif kind == accelerator.type and int(index) < torch.accelerator.device_count():
            # This starts the accelerator, which would otherwise apply an earlier seed after this state.
            torch.accelerator.current_device_index()
            torch.get_device_module(accelerator).set_rng_state(state, torch.device(name))
