"""A trainer: computes gradients, and trades them for new parameters."""

from torch import nn

from cudarpc import CUDAFuture, RRef
from cudarpc.futures import collect_all, wait_all

from .log import Log
from .server import Server
from .task import Data, Settings, Tensors, batch_of, make_model


def merged(answers: CUDAFuture[list[CUDAFuture[Tensors]]]) -> Tensors:
    return {name: value for answer in answers.value() for name, value in answer.wait().items()}


def train(
    trainer: int, start: int, servers: list[RRef[Server]], data: Data, log: RRef[Log], settings: Settings
) -> None:
    """Runs on a trainer, from step `start` to the last."""
    model = make_model(settings).to(settings.device)
    shards = wait_all([server.rpc_async().pull() for server in servers])
    model.load_state_dict({name: value for shard in shards for name, value in shard.items()})
    fresh: CUDAFuture[Tensors] | None = None
    for step in range(start, settings.steps):
        images, labels = (each.to(settings.device) for each in batch_of(data, trainer, step, settings))
        if fresh is not None and settings.mode == "sync":
            model.load_state_dict(fresh.wait())
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        if fresh is not None and settings.mode == "async":  # the last push was under way while we computed
            model.load_state_dict(fresh.wait())
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        pushes = [
            server.rpc_async().push(trainer, {name: gradients[name] for name in shard})
            for server, shard in zip(servers, shards, strict=True)
        ]
        fresh = collect_all(pushes).then(merged)
        if step % 10 == 9 or step + 1 == settings.steps:
            log.rpc_async().report(trainer, step + 1, loss.item())
    if fresh is not None:
        fresh.wait()
