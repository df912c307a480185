"""Operators on a split model's weights, gradients and optimizer state run on the workers that have them."""

import contextlib
import copy
import functools
import io
import logging
import signal
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch.optim import swa_utils
from torch.testing import assert_close

import cudarpc
from cudarpc.huggingface import from_pretrained
from tests import handlers, internals
from tests.huggingface.models import PLAIN, REMAT, references_owned, whole
from tests.huggingface.test_stand_ins import assert_alike, loss_of, twins, weight_of  # noqa: F401
from tests.puppets import eventually

# ruff: noqa: F811

OPTIMIZERS = [
    each
    for each in vars(torch.optim).values()
    if isinstance(each, type) and each not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]


@contextlib.contextmanager
def traffic():
    """The calls and the bytes of the block, once it has ended."""

    def now():
        peers = cudarpc.stats().peers.values()
        return sum(each.calls_made for each in peers), sum(e.bytes_sent + e.bytes_received for e in peers)

    found, before = [], now()
    yield found
    found += [after - each for after, each in zip(now(), before, strict=True)]


def step(model, optimizer, **clipping):
    loss = loss_of(model)
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5, **clipping)
    optimizer.step()
    return norm


def test_every_optimizer_of_torchs_in_each_of_its_forms(twins):
    def program(model):
        weights = [weight_of(model, 0), model.lm_head.weight, weight_of(model, 3), weight_of(model, 1)]
        loss_of(model).backward()
        for kind in OPTIMIZERS:
            forms = kind(weights).defaults.keys() & {"foreach", "fused"}
            for options in ({}, *({each: True} for each in sorted(forms))):
                optimizer = kind(
                    weights, lr=1e-3, **options, **{"momentum": 0.9} if kind is torch.optim.SGD else {}
                )
                for _ in range(2):
                    optimizer.step(lambda: torch.ones(()))
                yield from weights

    assert len(OPTIMIZERS) >= 14
    assert_alike(program, twins, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_training_within_budgets_that_the_state_exceeds(group, saved, options):
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
        yield from (step(model, optimizer, foreach=options.get("foreach")) for _ in range(2))
        yield from model.parameters()

    split = from_pretrained(saved("llama"), REMAT, offload=True)
    assert_alike(program, (split, whole(saved("llama"))))
    assert 4 * sum(each.nbytes for each in split.model.layers[:2].parameters()) > 256 << 10


def test_training_with_this_process_under_remat_too(group, saved):
    def program(model):
        for options in ({}, {"foreach": True}, {"fused": True}):
            optimizer = torch.optim.AdamW(model.parameters(), **options)
            yield from (step(model, optimizer) for _ in range(2))
        yield from model.parameters()

    split = from_pretrained(saved("llama"), PLAIN, local_device="cpu+remat")
    assert_alike(program, (split, whole(saved("llama"))))


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_step_moves_no_weights_even_after_its_state_is_loaded(group, saved, tmp_path, options):
    model = whole(saved("llama"), intermediate_size=8192, ignore_mismatched_sizes=True)
    model.save_pretrained(tmp_path)
    split = from_pretrained(tmp_path, PLAIN)
    ours, theirs = (torch.optim.AdamW(each.parameters(), **options) for each in (split, model))
    for _ in range(2):
        step(split, ours), step(model, theirs)
        torch.save(ours.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()))
        assert_close(state["state"], theirs.state_dict()["state"])
        ours.load_state_dict(state)
    for _ in range(2):
        with traffic() as found:
            step(split, ours)
        step(model, theirs)
    calls, nbytes = found
    assert calls < len(list(split.model.layers.parameters()))
    assert nbytes < sum(each.nbytes for each in split.parameters()) / 50
    assert_close(copy.deepcopy(split.state_dict()), model.state_dict())


def test_a_checkpoint_has_a_torch_optimizers_state(twins, tmp_path):
    def program(model):
        for resumes in (False, True):
            optimizer = torch.optim.AdamW(model.parameters())
            if not resumes:
                step(model, optimizer)
            (cudarpc.nn.load if resumes else cudarpc.nn.save)(model, tmp_path, optimizer)
            yield from (step(model, optimizer), weight_of(model))

    assert_alike(program, twins)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_a_step_for_one_workers_overflow(twins, fused):
    def program(model):
        optimizer, scaler = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler("cpu")
        for overflows in (False, True, False):
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            if overflows:
                weight_of(model, 3).grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            yield from (torch.tensor(scaler.get_scale()), weight_of(model, 0), model.lm_head.weight)

    assert_alike(program, twins)


def test_moving_averages_stay_on_the_workers(twins):
    def program(model):
        weights = list(model.parameters())
        shadows = [each.clone().detach() for each in weights]
        for _ in range(2):
            step(model, torch.optim.SGD(weights, lr=0.1))
            with torch.no_grad():
                shadows = [0.5 * shadow + 0.5 * each for shadow, each in zip(shadows, weights, strict=True)]
            swa_utils.get_ema_multi_avg_fn(0.9)(shadows, weights, None)
        kept = [each.data for each in weights]
        for values in (shadows, kept):
            with traffic() as found:
                for weight, each in zip(weights, values, strict=True):
                    weight.data = each
                yield loss_of(model)
            assert found[1] < sum(each.nbytes for each in weights) / 3

    assert_alike(program, twins)


@pytest.mark.parametrize("devices", [PLAIN, REMAT])
def test_an_averaged_model_is_split_too(group, saved, devices):
    def program(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        for _ in range(3):
            step(model, torch.optim.SGD(model.parameters(), lr=1))
            with traffic() as found:
                average.update_parameters(model)
        assert found[1] < sum(each.nbytes for each in model.parameters()) / 4
        assert type(average.module) is type(model)
        yield from (loss_of(model), loss_of(average), loss_of(copy.copy(model.get_base_model())))
        del model
        yield step(average, torch.optim.SGD(average.parameters(), lr=1))

    split = from_pretrained(saved("llama"), devices, offload=devices is REMAT)
    assert_alike(program, (split, whole(saved("llama"))))


def test_random_operators_draw_from_this_process(twins):
    def program(model):
        torch.manual_seed(0)
        torch.nn.init.normal_(weight_of(model, 0))
        yield from (weight_of(model, 0), torch.randn_like(weight_of(model, 3)), torch.rand(1))

    assert_alike(program, twins)


def test_a_backward_that_another_worker_begins_is_seen(twins):
    split, local = twins
    loss_of(split).backward()
    loss = loss_of(split)
    split.zero_grad()
    cudarpc.rpc_sync("b", torch.Tensor.backward, (loss,))
    loss_of(local).backward()
    assert_close(weight_of(split).grad, weight_of(local).grad)


def test_a_write_is_seen_through_a_reference_that_was_taken_before(twins):
    reference = dict(zip(twins[0].parameters(), twins[0].remote_parameters(), strict=True))[
        weight_of(twins[0])
    ]
    for value in (1.0, 2.0, 3.0):
        weight_of(twins[0]).data.fill_(value)
        assert reference.to_here().unique().tolist() == [value]


def fail_later(model):
    """Returns a tensor from before the failed operator, and one from after it."""
    weight = weight_of(model).detach()
    weight.clone().fill_(1.0)  # from now on, nobody waits for these
    before = weight.clone()
    after = weight.clone().fill_(1e300)
    return before, after.clone()


@pytest.mark.parametrize(
    "use", [loss_of, lambda model: weight_of(model).tolist(), lambda model: weight_of(model).grad]
)
def test_a_deferred_error_is_raised_by_the_next_use(twins, use):
    split, local = twins
    loss_of(split)
    with pytest.raises(RuntimeError, match="overflow") as raised:
        tensors = fail_later(split)
        use(split)
    assert "aten.fill_" in str(raised.value.__notes__)
    assert_close(loss_of(split), loss_of(local))
    if "tensors" in locals():  # else the error came sooner still
        assert_close(tensors[0], weight_of(local).detach())
        with pytest.raises(RuntimeError, match="has no values"):
            tensors[1].sum().item()


def test_a_deferred_error_is_raised_by_its_step_and_logged_if_nothing_follows(twins, caplog):
    weight = weight_of(twins[0])
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.1).step()
    with pytest.raises(RuntimeError, match="overflow"):
        torch.optim.SGD([weight], lr=1e300).step()
    with caplog.at_level(logging.ERROR, "cudarpc"):
        weight.data.add_(weight.grad, alpha=1e300)
        eventually(lambda: "An operator failed on worker 'a'" in caplog.text)
    with pytest.raises(RuntimeError, match="overflow"):
        weight.sum().item()


def test_ctrl_c_in_a_wait_loses_no_operator(twins):
    def interrupt():
        handlers.await_event("a", "at held")
        signal.raise_signal(signal.SIGINT)

    weight = weight_of(twins[0]).detach()
    weight.add_(1)
    internals.module("_training.operator_queue").queue_for("a").defer(handlers.pass_gate, "held")
    weight.add_(1)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        weight.tolist()
    weight.add_(1)
    cudarpc.rpc_sync("a", handlers.open_gate, ("held",))
    assert_close(weight, weight_of(twins[1]).detach() + 3)


def test_an_error_that_depends_on_values_is_raised_at_once(twins):
    square = weight_of(twins[0]).data[:32]
    for attempt in (functools.partial(torch.linalg.cholesky, square), lambda: square[torch.tensor([99])]) * 2:
        with pytest.raises((torch.linalg.LinAlgError, IndexError)):
            attempt()


def test_dropped_state_and_gradients_are_freed_with_no_further_use(twins):
    split = twins[0]
    loss_of(split).backward()
    split.zero_grad()
    weights = 18
    optimizer = torch.optim.Adam(split.parameters())
    step(split, optimizer)
    held = references_owned()
    split.zero_grad()
    del optimizer
    eventually(
        lambda: all(now <= then - 3 * weights for now, then in zip(references_owned(), held, strict=True))
    )


def test_a_result_with_a_graph_cannot_become_a_blocks_weight(twins):
    layer = twins[0].model.layers[1].mlp.up_proj
    doubled = layer.weight * 2
    del layer.weight
    layer.weight = doubled
    with pytest.raises(RuntimeError, match="has a graph or a tangent as a weight"):
        loss_of(twins[0])
