"""A repeated step runs on plain tensors, within the budget, and nothing of it shows outside the modules."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from cudarpc import remat
from tests.internals import playback
from tests.remat.support import KIB, assert_same, block, in_threads, on_remat, tiny_llama, tokens

UNIT = 16 * KIB


class Chain(nn.Module):
    """Layers, and in their middle as many `rounds` as it is told of operators that read no weight."""

    def __init__(self, depth=8):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(depth))
        self.norm = nn.BatchNorm1d(16)
        self.rounds, self.hook, self.plain = 2, lambda gradient: None, []

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = layer(x).tanh()
            if number == 2:
                self.plain = [not remat.is_remat(x := self.norm(x))]
                x.register_hook(lambda grad: self.plain.append(not remat.is_remat(grad)) or self.hook(grad))
                for _ in range(self.rounds):
                    x = x.sin()
        return x


class Pair:
    """A model on plain tensors and one on remat tensors, which take the same steps."""

    def __init__(self, budget, steps=4, make=Chain):
        self.reference, self.model = make(), remat.manage(make(), budget)
        for _ in range(steps):
            self.step()

    def set(self, **attributes):
        for model in (self.reference, self.model):
            vars(model).update(attributes)

    def step(self, rows=256, around=contextlib.nullcontext):
        x, outputs = block(rows // 16).view(rows, 16), []
        for model, move, context in (
            (self.reference, torch.clone, contextlib.nullcontext),
            (self.model, on_remat, around),
        ):
            model.zero_grad()
            remat.reset_stats()
            with context():
                outputs.append(model(move(x)))
                outputs[-1].square().mean().backward()
        self.compare()
        assert remat.is_remat(outputs[1])
        assert_same(*outputs)
        return self.model.plain

    def compare(self):
        for ours, theirs in zip(self.model.parameters(), self.reference.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            if ours.grad is not None:
                assert remat.is_remat(ours.grad)
                assert_same(ours.grad, theirs.grad)
        assert_same(self.model.norm.running_var, self.reference.norm.running_var)


@contextlib.contextmanager
def allocating_at_most(nbytes, at_least=0.5):
    """By torch's own allocator, with room for a kernel's temporaries."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        yield
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert nbytes * at_least < max(itertools.accumulate(changes)) <= nbytes + UNIT


@pytest.mark.parametrize("budget", [None, 40 * UNIT, 20 * UNIT, 10 * UNIT])
def test_a_repeated_step_is_plain_and_is_counted_all_the_same(budget):
    pair = Pair(budget, steps=1)
    assert pair.step() == [False, False]
    before = remat.stats()
    assert pair.step() == [True, True]
    assert pair.step(
        around=lambda: allocating_at_most(budget if before.evictions else before.peak_bytes)
    ) == [True, True]
    after = remat.stats()
    assert before.peak_bytes - UNIT <= after.peak_bytes <= (budget or before.peak_bytes + 2 * UNIT)
    assert after.resident_bytes == before.resident_bytes and after.planned_evictions == after.evictions
    assert bool(after.recomputations) == (budget == 10 * UNIT)


def test_a_step_that_grows_where_no_weight_is_read_stays_within_the_budget_and_later_ones_are_plain_again(
    way,
):
    pair = Pair(40 * UNIT)
    pair.set(rounds=100)
    assert pair.step(around=lambda: allocating_at_most(40 * UNIT))[0]
    assert remat.stats().recomputations > 0 and remat.stats().peak_bytes <= 40 * UNIT
    pair.set(rounds=2)
    assert [pair.step() for _ in range(4)][-1] == [True, True]


def test_each_shape_has_its_own_plan():
    pair = Pair(None, steps=0)
    rounds = [[pair.step(rows) for rows in (64, 128, 256)] for _ in range(4)]
    assert rounds[-1] == [[True, True]] * 3 and pair.step(512) == [False, False]


@pytest.mark.parametrize("budget", [None, 10 * UNIT])
def test_a_backward_pass_may_leave_its_plan_in_the_middle(budget):
    pair = Pair(budget)
    for model in (pair.model, pair.reference):
        model.layers[1].weight.requires_grad_(False), model.layers[4].bias.requires_grad_(False)
    pair.step()
    assert [pair.step() for _ in range(3)][-1][1]
    pair.reference.hook, pair.model.hook = (
        lambda g, m=m: g * m.norm.bias.cos() for m in (pair.reference, pair.model)
    )
    assert pair.step()[1] and remat.stats().peak_bytes <= (budget or 40 * UNIT)


@pytest.mark.parametrize("budget", [None, 10 * UNIT])
def test_a_backward_pass_that_raises_gives_its_room_back_and_keeps_its_gradients(budget):
    pair = Pair(budget)
    resident = remat.stats().resident_bytes
    pair.set(hook=lambda gradient: 1 / 0)
    for model in (pair.reference, pair.model):
        model.zero_grad()
        with contextlib.suppress(ZeroDivisionError):
            x = block(16).view(-1, 16)
            model(on_remat(x) if model is pair.model else x).square().mean().backward()
    assert pair.model.plain[1]
    torch.ones((), requires_grad=True).backward()  # autograd keeps a failed pass's tasks until the next
    counted = remat.stats().resident_bytes
    pair.compare()
    assert counted == remat.stats().resident_bytes < resident
    pair.set(hook=lambda gradient: None)
    assert [pair.step() for _ in range(3)][-1][1]


def test_plain_activations_are_counted_for_as_long_as_their_graph_lives(way):
    pair = Pair(40 * UNIT)
    pair.model.zero_grad()
    x = on_remat(block(16).view(-1, 16))
    resident = remat.stats().resident_bytes
    output = pair.model(x)
    output.square().mean().backward(retain_graph=True)
    assert pair.model.plain[0] and remat.stats().resident_bytes > resident + 10 * UNIT
    pair.model.zero_grad()
    del output
    assert remat.stats().resident_bytes == resident


def test_a_gradient_that_a_hook_keeps_stays_an_alias(way):
    pair, kept = Pair(40 * UNIT), []
    weight = pair.model.layers[0].weight
    weight.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad))
    assert pair.step() == [True, True]
    doubled, expected = weight.grad * 2, kept[0] * 2
    kept[0].zero_()
    assert remat.evict(doubled) is False and not weight.grad.any()
    assert_same(doubled, expected)
    weight.grad.fill_(1)
    assert kept[0].all()


def test_what_a_module_keeps_for_later_is_a_remat_tensor(way):
    pair, kept = Pair(40 * UNIT, steps=0), {}
    pair.model.layers[5].register_forward_hook(lambda module, args, output: kept.update(output=output))
    assert [pair.step() for _ in range(5)][-1] == [True, True] and remat.is_remat(kept["output"])


def test_a_model_that_evicts_by_hand_keeps_remat_activations():
    pair = Pair(None, steps=0)
    pair.model.layers[5].register_forward_hook(lambda module, args, output: remat.evict(output) and None)
    assert [pair.step() for _ in range(4)][-1] == [False, False]


def test_another_thread_gets_remat_tensors_in_the_middle_of_a_plain_step(way):
    x, made = on_remat(torch.ones(2)), []
    pair = Pair(40 * UNIT)
    meddle = lambda *_: made.extend(in_threads(lambda: torch.zeros_like(x), lambda: x + 1))  # noqa: E731
    pair.model.layers[5].register_forward_hook(meddle)
    assert pair.step()[0] and len(made) == 2 and all(map(remat.is_remat, made))


@pytest.mark.parametrize("budget", [None, "4000KiB"])
def test_a_llama_with_adam_and_accumulated_gradients(budget):
    models, plain = [tiny_llama(4), remat.manage(tiny_llama(4), budget)], []

    def watch(module, args, output):
        output.register_hook(lambda grad: plain.append((not remat.is_remat(grad), is_plain)))
        is_plain = not remat.is_remat(output)

    models[1].model.layers[1].mlp.register_forward_hook(watch)
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(10):
            model(tokens(4, 32, step), labels=tokens(4, 32, step)).loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert plain[-2:] == [(True, True)] * 2 and bool(remat.stats().planned_evictions) == bool(budget)
    for expected, actual in zip(*(model.parameters() for model in models), strict=True):
        assert_same(actual, expected)


def test_a_large_gradient_that_a_hook_keeps_stays_an_alias_under_a_budget(way, monkeypatch):
    monkeypatch.setattr(playback, "_WORTH_WARM_PAGES", 1)
    model, kept = remat.manage(nn.Sequential(nn.Linear(256, 256), nn.Tanh()), "8MiB"), []
    weight = model[0].weight
    for step in range(5):
        if step == 4:
            weight.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad))
        model.zero_grad()
        output = model(on_remat(block().view(-1, 256)))
        output.square().sum().backward()
    assert not remat.is_remat(kept[0]) and remat.is_remat(weight.grad)
    kept[0].fill_(3)  # as a collective does that the hook has started
    assert (weight.grad == 3).all()


class Ending(Chain):
    def __init__(self):
        super().__init__()
        self.ending = torch.Tensor.cos

    def forward(self, x):
        return self.ending(super().forward(x))


def test_the_outputs_of_a_call_that_leaves_its_plan_stay_aliases(way):
    pair, outputs = Pair(40 * UNIT, make=Ending), []
    pair.set(ending=lambda x: (doubled := x * 2, doubled[0]))
    for model, move in ((pair.reference, torch.clone), (pair.model, on_remat)):
        model.zero_grad()
        whole, row = model(move(block(16).view(-1, 16)))
        row.mul_(3)
        whole.square().mean().backward()
        outputs.append(whole)
    assert pair.model.plain[0]
    assert_same(*outputs)
    pair.compare()


def test_a_result_that_the_plan_did_not_expect_is_counted(way):
    pair, x = Pair(60 * UNIT, steps=0, make=Ending), on_remat(block(16).view(-1, 16))
    for times in (1, 1, 1, 1, 100):
        pair.model.ending = lambda x, n=times: (x.repeat(n, 1), x.sum())[1]
        with pytest.raises(remat.BudgetError) if times > 1 else contextlib.nullcontext():
            pair.model(x).backward()
        pair.model.zero_grad()
    assert pair.model.plain[0]


def test_a_hook_may_begin_to_evict_and_pin_after_many_steps(way):
    pair, evicted = Pair(40 * UNIT), []

    def by_hand(module, args, output):
        remat.pin(output), remat.unpin(output)
        evicted.append(remat.evict(output))

    pair.model.layers[5].register_forward_hook(by_hand)
    assert [pair.step()[0] for _ in range(3)] == [True, True, False] and evicted == [False, False, True]


def test_the_policy_may_change_between_a_plain_forward_pass_and_its_backward_pass(way):
    pair = Pair(40 * UNIT)
    for model, move in ((pair.reference, torch.clone), (pair.model, on_remat)):
        model.zero_grad()
        loss = model(move(block(16).view(-1, 16))).square().mean()
        if model is pair.model:
            remat.set_budget(24 * UNIT, policy="coop")
        loss.backward()
    assert pair.model.plain[0]
    pair.compare()


class Varied(nn.Module):
    """Tied and joined weights, an RNN, attention, dropout and writes to views. `odd` changes one step."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.rnn = nn.Embedding(128, 16), nn.GRU(16, 16, batch_first=True)
        self.convolution, self.norm = nn.Conv1d(16, 16, 3, padding=1), nn.LayerNorm(16)
        self.left, self.right = (nn.Parameter(torch.randn(8, 16) / 4) for _ in range(2))
        self.odd, self.plain = None, False

    def middle(self, x):
        x = nn.functional.linear(self.norm(x), torch.cat([self.left, self.right])).relu_().clone()
        x[:, 0] *= 2
        # The fused kernel, which newer torch picks here, has no second derivative.
        with sdpa_kernel(SDPBackend.MATH) if self.odd == "penalty" else contextlib.nullcontext():
            return nn.functional.dropout(nn.functional.scaled_dot_product_attention(x, x, x), 0.1)

    def forward(self, ids):
        x = self.convolution(self.rnn(self.embedding(ids))[0].mT).mT
        self.is_plain = not remat.is_remat(x)
        x.register_hook(lambda gradient: setattr(self, "plain", not remat.is_remat(gradient)))
        if self.odd == "deep copy":
            x = x * copy.deepcopy(torch.tensor([2.0]))
        if self.odd == "inner gradient":
            x = x + torch.autograd.grad(self.middle(x).sum(), x, retain_graph=True)[0]
        if self.odd == "packed":
            packed = nn.utils.rnn.pack_padded_sequence(x, [2, 3], batch_first=True, enforce_sorted=False)
            x = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]
        if self.odd == "retained":
            self.kept = x
            x.retain_grad()
        if self.odd in ("checkpoint", "reentrant"):
            x = checkpoint(self.middle, x, use_reentrant=self.odd == "reentrant")
        else:
            with torch.autocast(ids.device.type, torch.bfloat16, enabled=self.odd == "autocast"):
                x = self.middle(x).float()
        return nn.functional.linear(x, self.embedding.weight)


def odd_step(model, ids):
    odd, weights = model.odd, [*model.parameters()]
    optimizers = {weight: torch.optim.SGD([weight], lr=1e-4) for weight in weights}
    early = [weights[-1], model.norm.bias] if odd == "optimizer in backward" else []
    hooks = [weight.register_post_accumulate_grad_hook(lambda w: optimizers[w].step()) for weight in early]
    model.zero_grad()
    with torch.autograd.graph.save_on_cpu() if odd == "saved hooks" else contextlib.nullcontext():
        loss = model(ids).square().mean()
    if odd == "two forwards":
        loss = loss + model(ids.flip(0)).mean()
    if odd == "penalty":
        loss.backward(create_graph=True)
        loss = sum(weight.grad.square().sum() for weight in weights) / 1e5
        model.zero_grad()
    if odd == "evaluation":
        with torch.no_grad():
            model.norm(model.embedding(ids)).sum().item()
    loss.backward()
    for hook in hooks:
        hook.remove()
    for optimizer in optimizers.values():
        optimizer.step()
    extra = [vars(model).pop("kept").grad] if odd == "retained" else []
    return [loss.detach(), *extra, *weights, *(weight.grad for weight in weights if weight.grad is not None)]


ODD_STEPS = (
    *("checkpoint", "reentrant", "autocast", "retained", "optimizer in backward"),
    *("saved hooks", "two forwards", "penalty", "evaluation", "deep copy", "inner gradient", "packed"),
)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("odd", ODD_STEPS)
def test_a_step_unlike_the_plain_ones_before_it_equals_plain_torch(odd, way):
    reference, model = Varied(), remat.manage(Varied(), "4MiB")
    for step, kind in enumerate([None] * 4 + [odd] * 4 + [None]):
        results = []
        for each, move in ((model, on_remat), (reference, torch.clone)):
            torch.manual_seed(step)
            each.odd = kind
            results.append(odd_step(each, move(tokens(2, 3, step))))
        for number, (actual, expected) in enumerate(zip(*results, strict=True)):
            assert expected.isfinite().all()
            assert_same(actual, expected, (step, number))
        if step == 3:
            assert model.plain and model.is_plain


def test_a_late_second_derivative_through_a_reused_layer_sums_in_the_order_of_plain_torch():
    pair = Pair(None, steps=0)
    for model in (pair.reference, pair.model):
        model.layers[4] = model.layers[6] = model.norm
    assert [pair.step() for _ in range(3)][-1][1]
    for model, move in ((pair.reference, torch.clone), (pair.model, on_remat)):
        model.zero_grad()
        loss = model(move(block(16).view(-1, 16))).square().mean()
        slopes = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
    pair.compare()
