"""Keeps track of the modules on a remat device, whose gradients plans and an error's advice must count."""

import weakref

import torch

from cudarpc._base import _torch
from cudarpc.remat._graph.forecast import Training
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.handle import Handle, raw_grad
from cudarpc.remat._operators.invocation import in_backward_pass


class _Modules:
    """The modules of one device. It is called under the engine's lock."""

    def __init__(self, engine: RematEngine) -> None:
        self._engine = engine
        self.by_id: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    def weights(self) -> list[Handle]:
        """Those that take gradients."""
        modules = [module for reference in self.by_id.valuerefs() if (module := reference()) is not None]
        weights = {id(weight): weight for module in modules for weight in module.parameters()}.values()
        return [
            w for w in weights if isinstance(w, Handle) and w._cell.engine is self._engine and w.requires_grad
        ]

    def __call__(self) -> Training:
        weights = {weight._cell.value: weight for weight in self.weights()}
        in_a_pass = torch.is_grad_enabled() or in_backward_pass()
        if not in_a_pass and all(raw_grad.__get__(weight) is None for weight in weights.values()):
            weights = {}
        has_stepped = in_a_pass and any(map(_torch.version_of, weights.values()))
        return Training(list(weights), has_stepped, updates_together=self._engine.device_type != "cpu")


def note_module(engine: RematEngine, module: torch.nn.Module) -> None:
    with engine.exclusive() as pool:
        modules = pool.forecast.training
        if not isinstance(modules, _Modules):
            modules = pool.forecast.training = _Modules(engine)
            engine.weights = modules.weights
        modules.by_id[id(module)] = module
