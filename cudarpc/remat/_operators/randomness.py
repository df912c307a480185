"""The random state of a call, kept so that a replay draws the same numbers.

Both runs draw from a private generator. So other threads, which may draw from the shared one at any moment,
neither disturb a replay nor notice it.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc.remat._operators.generators import default_generator
from cudarpc.remat._operators.guards import bare_kernels, not_traced, own_mode_only
from cudarpc.remat._operators.template import operands_in
from cudarpc.remat._operators.traits import Operator, Operators


class RngState:
    """The state from which one call drew its random numbers."""

    __slots__ = ("_device", "_state", "operator")

    def __init__(self, operator: Operator, device: torch.device) -> None:
        self.operator = operator
        self._device = device

    def first(self, arguments: list[Any], names: tuple[str, ...]) -> Any:
        """Run the call, and move the shared generator on as if it had been used."""
        shared = _shared_generator(arguments, self._device)
        self._state = shared.get_state()
        private = self._private()
        result = self._run_with(private, arguments, names)
        if _replace_state(shared, self._state, private.get_state()):
            return result
        # Another thread drew meanwhile, and got these very numbers. Draw others.
        del result
        seed = torch.randint(1 << 62, (), generator=shared, device=self._device)
        self._state = private.manual_seed(int(seed)).get_state()
        return self._run_with(private, arguments, names)

    def again(self, arguments: list[Any], names: tuple[str, ...]) -> Any:
        return self._run_with(self._private(), arguments, names)

    def _private(self) -> torch.Generator:
        return torch.Generator(self._device).set_state(self._state)

    def _run_with(self, generator: torch.Generator, arguments: list[Any], names: tuple[str, ...]) -> Any:
        function = self.operator.with_generator
        assert function is not None
        first = len(arguments) - len(names)
        positional, named = arguments[:first], dict(zip(names, arguments[first:], strict=True))
        position = self.operator.positions.get("generator", first)
        if position < first:
            positional[position] = generator
        else:
            named["generator"] = generator
        return function(*positional, **named)


def _shared_generator(arguments: list[Any], device: torch.device) -> torch.Generator:
    given = (item for item in arguments if isinstance(item, torch.Generator))
    shared = next(given, None) or default_generator(device)
    assert shared is not None
    return shared


def _replace_state(generator: torch.Generator, old: torch.Tensor, new: torch.Tensor) -> bool:
    """Put `generator` in the state `new` if it is still in the state `old`, and return whether it was."""
    if not torch.equal(generator.get_state(), old):
        return False
    found = generator.get_state()  # again, since that comparison released the GIL
    generator.set_state(new)
    if torch.equal(found, old):
        return True
    generator.set_state(found)
    return False


class GraphDraws(_torch.TorchDispatchMode):
    """The random states of one call of a compiled graph. As a mode, it sees the operators that it calls."""

    def __init__(self, operators: Operators) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.repeatable = True
        """False once an operator has drawn that takes no generator."""
        self.idle: set[str] = set()
        """The random operators that ran and drew nothing, as attention without dropout does."""
        self.states: list[RngState] = []
        self._operators = operators
        self._position = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps each call

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around each run of the graph. A later one draws what the first did."""
        self._position = 0
        with own_mode_only():
            _torch.push_dispatch_mode(self)  # `with self` would also set flags that all threads share
            try:
                yield
            finally:
                _torch.pop_dispatch_mode(None)

    @not_traced
    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        operator = self._operators[func]
        with bare_kernels():
            if not operator.random:
                return func(*args, **kwargs)
            if not operator.draws(args, kwargs):
                self.idle.add(operator.base_name)
                return func(*args, **kwargs)
            arguments, names = [*args, *kwargs.values()], tuple(kwargs)
            device = next((tensor.device for tensor in operands_in(arguments)), None) or _device_in(kwargs)
            if operator.with_generator is None or default_generator(device) is None:
                self.repeatable = False
                return func(*args, **kwargs)
            self._position += 1
            if self._position <= len(self.states):
                return self.states[self._position - 1].again(arguments, names)
            state = RngState(operator, device)
            result = state.first(arguments, names)
            self.states.append(state)
            return result


def _device_in(options: Mapping[str, Any]) -> torch.device:
    """Where a factory with these options makes its result."""
    return torch.empty(0, device=options.get("device") or "cpu").device
