"""One worker's part of one backward. It is a single run of torch's engine, so every node runs once."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from cudarpc._base import _torch
from cudarpc.agent import Peer
from cudarpc.autograd._abandoning import WhileWanted, require_wanted
from cudarpc.autograd._attaching import Export
from cudarpc.autograd._contexts import Context, context_listeners
from cudarpc.autograd._exchange import Exchange
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._links import LEAF_NODE, Address, Link, Node, new_token, node_of, running
from cudarpc.autograd._stranded import refuse_stranded_gradients

Results = tuple[torch.Tensor | None, ...]

_ADVICE = (
    "This graph spans workers: a tensor stays attached to its graph when a call sends or returns it. "
    "If you keep such a tensor as data for several steps, call detach() on it"
)


BackwardOptions = tuple[bool, bool, bool, int | None, dict[str, Any]]
"""What the other workers need to know of a job. A class would cost a lookup on each side."""


@dataclasses.dataclass
class Job:
    """What torch's engine is asked to do, and the context that takes the place of `.grad`."""

    roots: Sequence[Any] = ()
    gradients: Sequence[Any] = ()
    keep_graph: bool = False
    create_graph: bool = False
    inputs: Sequence[Any] = ()
    accumulate: bool = True
    context: Context | None = None
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Keywords that a later torch gives its engine. They are passed on, and not understood."""
    leaves: dict[int, Any] = dataclasses.field(default_factory=dict)
    """References to the leaves of other workers for which some `inputs` stand in, by their positions."""
    leaf_gradients: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)

    def options(self) -> BackwardOptions:
        context_id = self.context.id if self.context else None
        flags = {name: value for name, value in self.flags.items() if value}  # a peer's torch may be older
        return self.keep_graph, self.create_graph, not self.inputs, context_id, flags


def run_locally(
    job: Job, graph: Graph, tokens: Sequence[Any] = (), more_inputs: Sequence[Any] = ()
) -> Results:
    """Run torch's engine, from `tokens` too. If not all gradients are wanted, those of `more_inputs` are."""
    inputs = [*job.inputs, *more_inputs]
    if job.context is not None:
        inputs = [GradientEdge(leaf, 0) for leaf in graph.leaves] + inputs
        if not inputs:
            return ()
    results: Results = _torch.run_backward(
        (*job.roots, *tokens),
        (*job.gradients, *[new_token()] * len(tokens)),
        job.keep_graph,
        job.create_graph,
        tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=job.accumulate and job.context is None,
        **job.flags,
    )
    if job.context is not None:
        require_wanted()
        pending = list(zip(graph.leaves, results, strict=False))
        results = ()
        job.context.add(pending)
        for listener in list(context_listeners) if context_listeners else ():
            with torch.no_grad():
                listener.on_context_backward(job.context, (leaf.variable for leaf in graph.leaves))
    return results[: len(job.inputs)] if results else ()


class Part:
    """The nodes of one backward that are on this worker, and the exports that join them to the others."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.senders: dict[int, Peer] = {}
        """The worker from which each export's gradients are to come."""
        self.sends: dict[Node, Address] = {}
        self.leaves: dict[int, torch.Tensor] = {}
        """Those of the leader's `Job.leaves` that are here."""
        self._selective = graph.selective
        self._tokens: dict[Node, torch.Tensor] = {}
        self._wanted_sends: list[Node] = []
        self._wanted_sinks: list[Address] = []

    def explore(self, address: Address, export: Export) -> list[Address]:
        """A gradient will come for `address`. Returns the other exports that this makes us owe one."""
        token = export.tokens[address.slot]
        send = token.grad_fn
        self.sends[send], self._tokens[send] = address, token
        self.senders[address.time] = export.receiver
        if export.graphs and not self._selective:
            return self.graph.add(export.graphs[address.slot])
        return self.graph.explore([send])

    def want(self, sinks: Sequence[Address], inputs: Sequence[Any] = ()) -> list[Address]:
        """`sinks` and `inputs` need their gradients. Returns our exports that therefore need theirs."""
        self._wanted_sinks += sinks
        ends = [*(self.graph.sinks[address][1] for address in sinks), *map(node_of, inputs)]
        sends = [node for node in self.graph.leading_to(ends) if node in self.sends]
        self._wanted_sends += sends
        return [self.sends[node] for node in sends]

    def run(self, job: Job, exchange: Exchange) -> Results:
        graph = self.graph
        owed = self._wanted_sinks if self._selective else graph.sinks
        tokens = [self._tokens[node] for node in (self._wanted_sends if self._selective else self.sends)]
        if not (tokens or job.roots):
            return ()
        if not (job.roots or self._selective):
            refuse_stranded_gradients(tokens)
        if len(tokens) + bool(job.roots) > 1:
            graph.put_sends_last(self.sends)
        exchange.owe(owed)
        ends, hooks = [], []
        outer, running.exchange = running.exchange, exchange
        try:
            for link, node in map(graph.sinks.__getitem__, owed):
                if type(node) is LEAF_NODE:
                    hooks.append(node.variable.register_hook(functools.partial(_pass_on, exchange, link)))
                if self._selective or job.context is not None:
                    ends.append(
                        GradientEdge(node if type(node) is LEAF_NODE else node.next_functions[0][0], 0)
                    )
            # A part with no roots serves another worker, which may be interrupted and go on without it.
            work = contextlib.nullcontext() if job.roots else WhileWanted(graph, job.context is None)
            # On this thread alone. A device's one autograd thread must never wait for another worker.
            with work, torch.autograd.set_multithreading_enabled(False):
                return run_locally(job, graph, tokens, ends)
        except BaseException as error:
            _advise_detaching(error)
            _drop_queued_nodes()
            raise
        finally:
            running.exchange = outer
            for hook in hooks:
                hook.remove()


def _pass_on(exchange: Exchange, link: Link, gradient: torch.Tensor | None) -> None:
    if running.exchange is exchange:  # another backward may be going through the same leaf
        exchange.put(link, gradient)


def _advise_detaching(error: BaseException) -> None:
    """Torch advises `retain_graph`, but the usual cause here is a result that nobody knew to have a graph."""
    text = error.args[0] if type(error) is RuntimeError and error.args else None
    if isinstance(text, str) and "backward through the graph a second time" in text and _ADVICE not in text:
        error.args = (f"{text}\n{_ADVICE}",)


def _drop_queued_nodes() -> None:
    """After an error torch leaves nodes, and so graphs, in this thread's queue until its next backward."""
    leaf = new_token().requires_grad_()
    _torch.run_backward(
        (leaf,), (new_token(),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
