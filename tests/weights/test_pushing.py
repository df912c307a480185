"""What a push and a pull write, and what they refuse."""

import copy
import os

import pytest
import torch

import cudarpc
from cudarpc import remat, weights
from cudarpc.nn import Pipeline, RemoteModule
from tests import handlers, internals
from tests.puppets import eventually
from tests.weights.support import Holder, Level, Model, assert_same, holders, state_of, values_in

pytestmark = pytest.mark.usefixtures("group")

EVERYONE = ["main", "a", "b", "x", "y", "z"]


def state(holder):
    return holder.rpc_sync().apply(state_of)


def failure_of(source, target, **options):
    with pytest.raises(weights.PushError) as raised:
        weights.push(source, [target], **options)
    return raised.value.failed[0]


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_every_target_gets_every_tensor(as_state_dict):
    source, targets = Model(7), holders(EVERYONE, Model)
    weights.push(source.state_dict() if as_state_dict else source, targets, attribute="model")
    for target in targets:
        assert_same(state(target), source)


def test_targets_may_be_remote_modules_references_and_pools():
    source = Model(7)
    module, reference = RemoteModule("a", Model), cudarpc.remote("x", Model)
    weights.push(source, (each for each in [module, reference, module]))
    assert_same(module.state_dict(), source)
    assert_same(reference.to_here().state_dict(), source)
    assert weights.version(module) == weights.version(reference) == 1
    with cudarpc.ActorPool(["b", "y"], Holder, (Model,)) as pool:
        weights.push(source, pool, attribute="model")
        for future in pool.all().apply(state_of).values():
            assert_same(future.wait(), source)
    weights.push(source, [])


def test_a_weight_may_be_resized_while_it_is_packed(monkeypatch):
    source, target = Level(1, count=1, size=16), cudarpc.remote("a", Level, (0, 1, 16))
    module = internals.module("weights._buckets")
    copy_bytes = module._copy_bytes
    monkeypatch.setattr(module, "_copy_bytes", lambda *args: (torch.ones(1).copy_(0), copy_bytes(*args))[1])
    with handlers.MovedAtCopy(source.layers[0].data):
        weights.push(source, [target])
    assert source.layers[0].max() == -1
    assert target.to_here().layers[0].unique().tolist() == [1]


def test_values_are_cast_for_each_target():
    source, dtypes = Model(7), [torch.bfloat16, torch.float64, torch.float16, torch.float32]
    targets = [cudarpc.actor(to, Holder, (Model, 0, each)) for to, each in zip("axyz", dtypes, strict=True)]
    weights.push(source, targets, attribute="model")
    for target, dtype in zip(targets, dtypes, strict=True):
        assert_same(state(target), source, dtype)


def test_tensors_stay_the_same_objects_on_the_same_memory():
    model = Level(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    addresses = [each.data_ptr() for each in model.parameters()]
    loss = (model.layers[0] * model.layers[7]).sum()
    weights.push(Level(5), [cudarpc.RRef(model)])
    assert [each.data_ptr() for each in model.parameters()] == addresses
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    optimizer.zero_grad()
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    assert values_in(model) == {4}


def bytes_sent(worker):
    return cudarpc.stats(worker).bytes_sent


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_the_source_sends_a_tied_weight_once_and_far_targets_pass_it_on(as_state_dict, one_round):
    source, targets = Model(7, width=256), holders("xyzxyz", Model, width=256)
    size = sum(each.nbytes for each in (*source.parameters(), *source.buffers()))
    before = bytes_sent("main")
    weights.push(source.state_dict() if as_state_dict else source, targets, attribute="model")
    assert size < bytes_sent("main") - before < size + source.head.weight.nbytes


def test_near_targets_read_one_copy_of_each_bucket(monkeypatch, one_round):
    module, packed = internals.module("weights._source"), []
    pack = module.pack
    monkeypatch.setattr(module, "pack", lambda *args: (packed.append(len(args[2])), pack(*args)))
    source, targets = Level(3, size=16384), holders("abab", size=16384)
    before = bytes_sent("main")
    weights.push(source, targets, attribute="model")
    assert sum(packed) == 8 * 16384 * 4
    assert bytes_sent("main") - before < sum(packed) / 4
    assert [each.rpc_sync().look() for each in targets] == [{3}] * 4


def test_a_near_target_that_cannot_open_the_ring_is_sent_its_buckets(monkeypatch):
    monkeypatch.setattr(internals.module("_base.memory_files").MemoryFileAddress, "open", lambda _self: None)
    model = Level(0)
    weights.push(Level(3), [cudarpc.RRef(model)])
    assert values_in(model) == {3}


def test_ties_may_differ_where_the_values_allow_it():
    tied, (untied_target,), (tied_target,) = Model(7), holders("a", Model, tied=False), holders("a", Model)
    weights.push(tied, [untied_target], attribute="model")
    assert_same(state(untied_target), tied)
    weights.push(state_of(tied), [tied_target], attribute="model")
    as_saved = {name: value for name, value in Model(8).state_dict().items() if name != "head.weight"}
    weights.push(as_saved, [tied_target], attribute="model")
    error = failure_of(Model(9, tied=False), tied_target, attribute="model")
    assert "'embedding.weight' and 'head.weight' are tied in the target" in str(error)
    assert_same(state(tied_target), Model(8))


def test_wrappers_keep_their_names_out_of_it():
    (target,) = holders("a")
    weights.push(torch.compile(Level(2), backend="eager"), [target], attribute="model")
    assert target.rpc_sync().look() == {2}
    weights.push(cudarpc.nn.DistributedDataParallel(Level(3), ["main"]), [target], attribute="model")
    assert target.rpc_sync().look() == {3}


def test_wrappers_are_known_by_their_types_in_any_order_and_at_any_depth():
    def compiled(module):
        return torch.compile(module, backend="eager")

    def replica(module):
        return cudarpc.nn.DistributedDataParallel(module, ["main"])

    for value, wrapped in enumerate([compiled(replica(Level(0))), replica(compiled(Level(1)))]):
        weights.push(wrapped, [cudarpc.RRef(model := Level(9))])
        assert values_in(model) == {value}
    inner = torch.nn.Sequential(replica(Level(9)))
    weights.push(torch.nn.Sequential(compiled(Level(2))).state_dict(), [cudarpc.RRef(inner)])
    assert values_in(inner) == {2}


class LookAlike(torch.nn.Module):
    """An ordinary module, with the names by which wrappers, pools and remote modules might be guessed."""

    no_sync = remote_parameters = module_rref = None

    def __init__(self, value):
        super().__init__()
        self.module, self.my_orig_mod, self.value = Level(value), Level(value), value
        self.my_extra_state = torch.nn.Parameter(torch.full((2,), float(value)))

    def get_extra_state(self):
        return self.value


def test_names_alone_mean_nothing():
    model = LookAlike(0)
    for value, source in enumerate([LookAlike(1), LookAlike(2).state_dict()], 1):
        weights.push(source, [cudarpc.RRef(model)])
        assert (values_in(model), model.value, weights.version(model)) == ({value}, 0, value)


def test_a_module_made_in_inference_mode_is_written():
    with torch.inference_mode():
        source, model = Level(2), Level(0)
    weights.push(source, [cudarpc.RRef(model)])
    assert values_in(model) == {2}


def test_versions_count_up_from_the_one_given():
    (target,) = holders("a")
    seen = [target.rpc_sync().version()]
    for version in (None, None, 40, None, 0):
        weights.push(Level(), [target], attribute="model", version=version)
        seen.append(target.rpc_sync().version())
    assert seen == [None, 1, 2, 40, 41, 0]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (Level(1, count=7), "The source lacks 'layers.7'"),
        (Level(1, count=13), "The target lacks 'layers.8', 'layers.9', 'layers.10' and 2 more"),
        (state_of(Level(1)) | {"layers.7": torch.ones(1)}, "'layers.7' has the shape (1,) in the source"),
    ],
)
def test_a_target_that_does_not_fit_is_left_as_it_was(source, text):
    (target,) = holders("a")
    weights.push(Level(5), [target], attribute="model")
    error = failure_of(source, target, attribute="model")
    assert isinstance(error, ValueError)
    assert text in str(error)
    assert (target.rpc_sync().look(), target.rpc_sync().version()) == ({5}, 1)


class Copying(Level):
    def state_dict(self, **options):
        return {name: value.clone() for name, value in super().state_dict(**options).items()}


def on_meta():
    with torch.device("meta"):
        return Level()


def test_a_bad_target_fails_only_itself():
    good = cudarpc.remote("x", Level)
    bad = [cudarpc.remote("a", build) for build in (Holder, on_meta, Copying, lambda: 1 / 0)]
    with pytest.raises(
        weights.PushError, match="4 of 5 targets:\n  target 0, on worker 'a': TypeError"
    ) as raised:
        weights.push(Level(2), [*bad, good])
    texts = [
        "`attribute` names the module",
        "has no memory for 'layers.0'",
        "makes 'layers.0' anew",
        "by zero",
    ]
    assert list(raised.value.failed) == [0, 1, 2, 3]
    for error, text in zip(raised.value.failed.values(), texts, strict=True):
        assert text in str(error)
    assert good.rpc_sync().forward() == {2}
    assert isinstance(failure_of(Level(), good, attribute="absent"), AttributeError)


def test_bad_arguments_are_refused_at_once():
    target, module = cudarpc.remote("a", Level), RemoteModule("a", Level)
    for call, text in [
        (lambda: weights.push(Level(), target), "targets must be a list"),
        (lambda: weights.push(Level(), [Level()]), "must be a RemoteModule or an RRef, not a Level"),
        (lambda: weights.push(Level(), [Pipeline([module])]), "not a Pipeline"),
        (lambda: weights.push([torch.ones(1)], [target]), "must be a module, not a list"),
        (lambda: weights.push(module, [target]), "has weights on other workers"),
        (lambda: weights.push({"model": {}}, [target]), "has a dict as 'model'"),
        (lambda: weights.push({"w": torch.eye(2).to_sparse()}, [target]), "sparse"),
        (lambda: weights.push(Level(), [target], version="2"), "version must be an integer"),
        (lambda: weights.push(Level(), [target], attribute=0), "attribute must be a name"),
        (lambda: weights.pull(Level(), Level()), "must be a RemoteModule or an RRef"),
        (lambda: weights.pull(target, module), "has weights on other workers"),
        (lambda: weights.version({}), "takes a module"),
    ]:
        with pytest.raises(TypeError, match=text):
            call()


@pytest.mark.parametrize("owner", ["main", "a", "x"])
def test_a_pull_fills_a_local_module(owner):
    (holder,), model = holders([owner], Model, 7), Model(0, torch.float64)
    weights.pull(holder, model, attribute="model")
    assert_same(model.state_dict(), Model(7), torch.float64)
    weights.pull(RemoteModule(owner, Model, (8,)), model)
    assert_same(model.state_dict(), Model(8), torch.float64)
    with pytest.raises(ValueError, match="The source lacks"):
        weights.pull(cudarpc.remote(owner, Level), model)
    assert weights.version(model) is None  # neither source has been pushed


def test_a_pull_takes_the_version_of_weights_that_have_not_changed_since():
    learner, (first, late) = Level(3), holders("ab")
    weights.push(learner, [first], attribute="model", version=12)
    late.rpc_sync().pull(first, attribute="model")
    assert late.rpc_sync().version() == 12
    late.rpc_sync().pull(cudarpc.RRef(learner))
    assert late.rpc_sync().version() == 12
    for each in learner.parameters():
        each.data.fill_(4)
    late.rpc_sync().pull(cudarpc.RRef(learner))
    assert (late.rpc_sync().look(), late.rpc_sync().version()) == ({4}, None)


def fused_step(model):
    model.layers[7].grad = -torch.ones(2048)
    torch.optim.SGD(model.parameters(), lr=1, fused=True).step()


CHANGES = {
    "in place": lambda model: model.layers[7].detach().add_(1),
    "fused": fused_step,
    "data": lambda model: model.layers[7].data[-1].add_(1),
    "new data": lambda model: setattr(model.layers[7], "data", torch.zeros(2048)),
    "numpy": lambda model: model.layers[7].detach().numpy().fill(9),
}
REPLACEMENTS = {
    "new parameter": lambda model: model.layers.__setitem__(7, torch.zeros(2048)),
    "one more": lambda model: model.layers.append(torch.ones(1)),
    "cast": lambda model: model.double(),
}


@pytest.mark.parametrize("change", CHANGES | REPLACEMENTS)
def test_a_target_that_has_been_changed_has_no_version(change):
    model, late = Level(0), Level(0)
    weights.push(Level(1), [reference := cudarpc.RRef(model)], version=5)
    assert weights.version(model) == 5
    (CHANGES | REPLACEMENTS)[change](model)
    assert (weights.version(model), weights.version(reference)) == (None, None)
    if change != "one more":
        weights.pull(reference, late)
        assert weights.version(late) is None


def test_a_version_is_of_the_sources_values_even_if_others_arrive(monkeypatch):
    module, model = internals.module("weights._source"), Level(0)
    pack = module.pack
    monkeypatch.setattr(module, "pack", lambda *args: (pack(*args), args[2][:1].add_(1)))
    weights.push(Level(1), [cudarpc.RRef(model)], version=5)
    assert weights.version(model) is None


def test_pushes_in_a_row_share_a_ring_that_is_then_freed(monkeypatch):
    def rings():
        spares = internals.module("weights._rings")._spares[internals.agent()]
        return [file.address for file in spares.values()]

    target = cudarpc.remote("a", Level)
    weights.push(Level(1), [target])
    (ring,) = rings()
    monkeypatch.setattr(internals.module("weights._rings"), "_IDLE_SECONDS", 0)
    assert ring.name in os.readlink(ring.path)
    weights.push(Level(2), [target])
    eventually(lambda: ring.open() is None)
    assert values_in(target.to_here()) == {2}


def test_a_version_is_back_when_its_values_are():
    model = Level(0)
    weights.push(Level(1), [cudarpc.RRef(model)], version=5)
    model.load_state_dict(Level(2).state_dict())
    model.load_state_dict(Level(1).state_dict(), assign=True)
    assert weights.version(model) == 5


def test_a_source_that_is_changed_and_put_back_never_passes_for_unchanged(monkeypatch):
    module, source, model = internals.module("weights._source"), Level(1), Level(0)
    pack = module.pack

    def with_other_values(*args):
        source.layers[7].data.fill_(2)
        pack(*args)
        source.layers[7].data.fill_(1)

    monkeypatch.setattr(module, "pack", with_other_values)
    with pytest.raises(cudarpc.RpcError, match=r"were being sent, as 'layers\.7' was"):
        weights.push(source, [cudarpc.RRef(model)])
    assert 2 not in values_in(model)


@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changes_meanwhile_is_an_error_and_the_target_refuses_to_run(monkeypatch, change):
    module, source, model = internals.module("weights._source"), Level(1), Level(0)
    pack = module.pack
    with (
        monkeypatch.context() as patch,
        pytest.raises(cudarpc.RpcError, match="changed while they were being sent"),
    ):
        patch.setattr(module, "pack", lambda *args: (pack(*args), CHANGES[change](source)))
        weights.push(source, [reference := cudarpc.RRef(model)])
    with pytest.raises(cudarpc.RpcError, match="mix of two versions"):
        reference.rpc_sync().forward()
    with pytest.raises(cudarpc.RpcError, match="The source holds a mix"):
        weights.push(model, [cudarpc.remote("a", Level)])
    for each in (copy.deepcopy(model), model):
        with pytest.raises(cudarpc.RpcError, match="mix of two versions"):
            each()
        each.load_state_dict(Level(6).state_dict())
        assert (each(), weights.version(each)) == ({6}, None)


def stack(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))


def peak_of_remat():
    return remat.stats().peak_bytes


@pytest.mark.parametrize("offload", [False, True])
def test_remat_modules_are_written_and_read_within_their_budget(offload):
    budget, x = 80_000 if offload else 200_000, torch.randn(2, 64)
    cudarpc.rpc_sync("b", remat.set_budget, (budget,))
    try:
        module, source, pulled = RemoteModule("b/cpu+remat", stack, (0,), offload=offload), stack(1), stack(2)
        cudarpc.rpc_sync("b", remat.reset_stats)
        with torch.no_grad():
            module(x)
            weights.push(source, [module])
            torch.testing.assert_close(module(x), source(x))
        weights.pull(module, pulled)
        assert_same(pulled.state_dict(), source)
        assert cudarpc.rpc_sync("b", peak_of_remat) <= budget
        assert (cudarpc.stats("b").remat["cpu"].offloaded_bytes > 0) == offload
    finally:
        cudarpc.rpc_sync("b", remat.set_budget, (None,))
