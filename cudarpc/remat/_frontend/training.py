"""Keeps track of the modules on a remat device, so that an error's advice can count their gradients."""

import weakref

import torch

from cudarpc._base import _torch
from cudarpc.remat._graph.forecast import Training
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.invocation import in_backward_pass

_plain_grad = vars(torch.Tensor.__base__)["grad"].__get__  # a remat tensor's own may copy, and so lock


class _Modules:
    """The modules of one device. It is called under the engine's lock, by the thread whose call failed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.by_id: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    def __call__(self) -> Training:
        weights = {
            weight._cell.value: weight
            for reference in self.by_id.valuerefs()
            if (module := reference()) is not None
            for weight in module.parameters()
            if isinstance(weight, Handle) and weight.requires_grad and weight.device == self._device
        }
        in_a_pass = torch.is_grad_enabled() or in_backward_pass()
        if not in_a_pass and all(_plain_grad(weight) is None for weight in weights.values()):
            weights = {}
        has_stepped = in_a_pass and any(map(_torch.version_of, weights.values()))
        return Training(list(weights), has_stepped, updates_together=self._device.type != "cpu")


def note_module(engine: RematEngine, module: torch.nn.Module) -> None:
    with engine.exclusive() as pool:
        modules = pool.forecast.training
        if not isinstance(modules, _Modules):
            modules = pool.forecast.training = _Modules(engine.device)
        modules.by_id[id(module)] = module
