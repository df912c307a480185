"""Values that hold a tensor in every way that a future must see through."""

import collections
import dataclasses
import functools
import threading

import numpy as np
import torch


class Plain:
    def __init__(self, held):
        self.held = held

    def method(self):
        return self.held


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


class Wrapper(torch.Tensor):
    """A tensor subclass with no memory of its own."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


def _in_a_cycle(tensor):
    cycle = [tensor]
    cycle.append(cycle)
    return cycle


def _nested_deeply(value):
    for _ in range(5000):
        value = [value]
    return value


def _on_a_cpu_tensor(tensor):
    carrier = torch.ones(1)
    carrier.held = tensor
    return carrier


def _in_an_object_array(tensor):
    array = np.empty(1, dtype=object)
    array[0] = Plain(tensor)
    return array


HOLDERS = {
    "itself": lambda tensor: tensor,
    "view": lambda tensor: tensor[1:],
    "tuple": lambda tensor: (1, "text", (tensor,)),
    "dict value": lambda tensor: {"key": tensor},
    "dict key": lambda tensor: {tensor: 1},
    "set": lambda tensor: {tensor},
    "deque": lambda tensor: collections.deque([tensor]),
    "named tuple": collections.namedtuple("Named", "held"),
    "object": Plain,
    "object with slots": Slotted,
    "unpicklable object": lambda tensor: Plain([threading.Lock(), tensor]),
    "exception": ValueError,
    "closure": lambda tensor: lambda: tensor,
    "default argument": lambda tensor: lambda held=tensor: held,
    "partial": lambda tensor: functools.partial(print, tensor),
    "bound method": lambda tensor: Plain(tensor).method,
    "module": lambda tensor: torch.nn.Sequential(torch.nn.ParameterList([tensor])),
    "wrapper subclass": Wrapper,
    "attribute of a tensor": _on_a_cpu_tensor,
    "object array": _in_an_object_array,
    "cycle": _in_a_cycle,
    "deep nesting": _nested_deeply,
}


def check_found(holder, futures, sim):
    """Fails unless waiting for the held tensor orders its use and protects its memory."""
    future, producer = futures.CUDAFuture(devices=[0, 1]), torch.Stream("sim:1")
    default = torch.accelerator.current_stream(1)
    torch.accelerator.set_stream(producer)
    tensor = torch.ones(2, device="sim:1")
    future.set_result(HOLDERS[holder](tensor))
    torch.accelerator.set_stream(default)
    future.wait()
    tensor.sum()
    assert sim.races() == []
    assert "record_stream d1s0 8 bytes" in sim.trace()
