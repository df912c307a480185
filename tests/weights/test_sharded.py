"""Sources and targets that are DTensors, under FSDP2 and tensor parallelism."""

import pytest
import torch
import torch.distributed as dist

import cudarpc
from cudarpc import weights
from tests import handlers, internals
from tests.puppets import eventually, hosting
from tests.weights.support import Engine, assert_same, nudge, use_small_buckets, waiting_pushes

RANKS = ["r0", "r1", "r2", "r3"]


def join_process_group(path, rank):
    use_small_buckets()
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=len(RANKS))


def on_ranks(function, *args, **kwargs):
    return cudarpc.futures.wait_all([cudarpc.rpc_async(rank, function, args, kwargs) for rank in RANKS])


@pytest.fixture(scope="module", autouse=True)
def _ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        with hosting(RANKS, {"r3": {"transport": "tcp"}}):
            path = tmp_path_factory.mktemp("ranks") / "store"
            joining = [
                cudarpc.rpc_async(name, join_process_group, (path, rank)) for rank, name in enumerate(RANKS)
            ]
            cudarpc.futures.wait_all(joining)
            yield


def network(seed):
    """Sizes that do not divide evenly, and a layer with fewer rows than there are ranks."""
    torch.manual_seed(seed)
    layers = [
        torch.nn.Linear(37, 44),
        torch.nn.Linear(44, 101),
        torch.nn.BatchNorm1d(101),
        torch.nn.Linear(101, 2),
    ]
    layers[2].running_mean.normal_()
    return torch.nn.Sequential(*layers).eval()


def sharded(layout, seed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if "meshes" not in handlers.kept:
        square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        handlers.kept["meshes"] = init_device_mesh("cpu", (4,)), square
    (line, square), model = handlers.kept["meshes"], network(seed)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    if layout == "tp":
        return parallelize_module(model, line, plan)
    if layout == "fsdp+tp":
        return fully_shard(parallelize_module(model, square["tensor"], plan), mesh=square["data"])
    return fully_shard(model, mesh={"fsdp": line, "hsdp": square}[layout])


def build(layout, seed):
    """A reference to each rank's part."""
    parts = [cudarpc.remote(rank, sharded, (layout, seed)) for rank in RANKS]
    cudarpc.futures.wait_all([part.rpc_async().extra_repr() for part in parts])
    return parts


def own(parts):
    return parts[dist.get_rank()].local_value()


def push(parts, targets, as_state_dict=False, **options):
    weights.push(own(parts).state_dict() if as_state_dict else own(parts), targets, **options)


def gather(parts):
    state = own(parts).state_dict()
    return {
        name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in state.items()
    }


def forward(parts, x):
    with torch.no_grad():
        return own(parts)(x)


def train(parts):
    model = own(parts)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(3, 37)).sum().backward()
    optimizer.step()
    model(torch.ones(3, 37))  # which leaves the root's parameters unsharded


@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "tp", "fsdp+tp"])
def test_each_rank_pushes_its_shards_into_a_plain_target(layout):
    parts, model = build(layout, 1), network(0)
    on_ranks(train, parts)
    for version in (1, 2):
        on_ranks(push, parts, [cudarpc.RRef(model)], as_state_dict=version == 2)
        assert weights.version(model) == version
        assert_same(model.state_dict(), on_ranks(gather, parts)[0])
        model.load_state_dict(network(0).state_dict())


def nudge_own(parts, seed):
    nudge(own(parts), 0.01, seed)


def push_in_background(parts, targets, **options):
    pushing = weights.push_async(own(parts), targets, **options)
    kept = {name: each.clone() for name, each in own(parts).state_dict().items()}
    nudge(own(parts), 1)
    pushing.wait()
    own(parts).load_state_dict(kept)


def count_stale():
    """Starts counting the deltas that this process applies. The second call returns if each one fitted."""
    module = internals.module("weights._deltas")
    if "apply" in handlers.kept:
        module.apply = handlers.kept.pop("apply")
        return [each is not None for each in handlers.kept.pop("results")]
    apply, results = handlers.kept.setdefault("apply", module.apply), handlers.kept.setdefault("results", [])
    module.apply = lambda *args: (results.append(found := apply(*args)), found)[1]
    return None


@pytest.mark.parametrize("send", [push, push_in_background])
def test_ranks_send_deltas_of_their_own_shards_to_targets_of_any_layout(send):
    parts, sharded_targets, model = build("fsdp", 1), build("tp", 0), network(0).bfloat16()
    targets = [*sharded_targets, cudarpc.RRef(model)]
    on_ranks(send, parts, targets, delta=True)
    on_ranks(nudge_own, parts, 1)
    on_ranks(count_stale)
    on_ranks(send, parts, targets, delta=True)
    assert all(fitted and all(fitted) for fitted in on_ranks(count_stale))
    expected = on_ranks(gather, parts)[0]
    assert_same(on_ranks(gather, sharded_targets)[0], expected)
    assert_same(model.state_dict(), expected, torch.bfloat16)


def with_lora(is_sharded, seed=1):
    import peft
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    config = peft.LoraConfig(r=2, target_modules=["0", "3"], init_lora_weights=False)
    model = peft.get_peft_model(network(seed), config)
    if is_sharded:
        mesh = init_device_mesh("cpu", (4,))
        fully_shard(model.base_model.model[0].lora_A["default"], mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ranks_push_their_adapters_alone_or_merged():
    parts, model = [cudarpc.remote(rank, with_lora, (True,)) for rank in RANKS], network(0)
    on_ranks(push, parts, [cudarpc.RRef(model)], adapters="merge")
    assert_same(model.state_dict(), with_lora(False).merge_and_unload())
    on_ranks(push, parts, [cudarpc.RRef(adapted := with_lora(False, seed=2))], adapters="only")
    assert_same(
        *({n: p for n, p in m.state_dict().items() if "lora" in n} for m in (adapted, with_lora(False)))
    )


@pytest.mark.parametrize("layout", ["fsdp", "fsdp+tp"])
def test_a_loader_gets_whole_tensors_from_the_ranks(layout):
    parts, engines = build(layout, 1), [cudarpc.actor(to, Engine) for to in ("main", "r3")]
    on_ranks(push, parts, engines, loader="load_weights")
    for engine in engines:
        assert_same(engine.rpc_sync().get("state"), network(1))


@pytest.mark.parametrize(("source", "target"), [("fsdp", "tp"), ("tp", "fsdp+tp"), (None, "fsdp")])
def test_targets_may_be_sharded_in_another_way(source, target):
    targets, x = build(target, 0), torch.randn(3, 37)
    on_ranks(forward, targets, x)
    if source is None:
        weights.push(network(1), targets)
    else:
        on_ranks(push, build(source, 1), targets)
    torch.testing.assert_close(on_ranks(forward, targets, x)[0], network(1)(x))
    assert list(map(weights.version, targets)) == [1] * 4  # while FSDP2 has them gathered
    assert_same(on_ranks(gather, targets)[0], network(1))
    cudarpc.rpc_sync("r1", change, (targets,))
    assert list(map(weights.version, targets)) == [1, None, 1, 1]


def change(parts):
    own(parts)[1].weight.data.to_local().add_(1)


def test_a_rank_that_steps_while_it_waits_for_the_others_fails_the_push():
    parts, model = build("fsdp", 1), network(0)
    targets = [cudarpc.RRef(model)]
    early = start_push("r1", parts, targets, version=3)
    eventually(waiting_pushes, "the first rank's offer")
    cudarpc.rpc_sync("r1", change, (parts,))
    for each in [early, *(start_push(rank, parts, targets, version=3) for rank in RANKS if rank != "r1")]:
        with pytest.raises(cudarpc.RpcError, match=r"changed while they were being sent|has broken off"):
            each.wait()
    assert weights.version(model) is None


def test_a_rank_sends_only_its_own_shards():
    parts, target = build("fsdp", 1), cudarpc.RRef(network(0))
    before = cudarpc.stats().peers["r3"].bytes_received
    on_ranks(push, parts, [target])
    size = sum(each.nbytes for each in network(0).parameters())
    assert size / 5 < cudarpc.stats().peers["r3"].bytes_received - before < size / 2


def start_push(rank, parts, targets, **options):
    return cudarpc.rpc_async(rank, push, (parts, targets), options)


def assert_refused(pushes, cause):
    for each in pushes:
        with pytest.raises(weights.PushError, match=cause):
            each.wait()


def test_nothing_is_written_unless_all_ranks_come():
    parts, model = build("fsdp", 1), network(0)
    targets = [cudarpc.RRef(model)]
    for rank, timeout in zip(RANKS, (0.2, None, None, None), strict=True):  # each after the last has left
        assert_refused([start_push(rank, parts, targets, timeout=timeout)], "RpcTimeoutError|'r0' gave up")
    with pytest.raises(ValueError, match="Have each of them call push"):
        weights.pull(parts[0], model)
    assert_same(model.state_dict(), network(0))
    on_ranks(push, parts, targets)
    assert_same(model.state_dict(), network(1))


@pytest.mark.parametrize("groups", [[RANKS], [RANKS[:2], RANKS[2:3], RANKS[3:]]], ids=["together", "late"])
def test_every_rank_is_told_that_the_versions_disagree(groups):
    parts, model = build("fsdp", 1), network(0)
    targets = [cudarpc.RRef(model)]
    for ranks in groups:
        pushes = [start_push(rank, parts, targets, version=RANKS.index(rank), timeout=None) for rank in ranks]
        assert_refused(pushes, "One rank pushes version")
    assert_same(model.state_dict(), network(0))
    on_ranks(push, parts, targets)
    assert_same(model.state_dict(), network(1))
