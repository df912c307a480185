"""A recomputed tensor has the bits that it had at first, whatever happened in between."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cudarpc import remat
from tests.remat.support import (
    KIB,
    Calls,
    another_thread_drawing,
    assert_same,
    block,
    evicted,
    in_bfloat16,
    in_threads,
    on_remat,
    plain,
)


@pytest.fixture(autouse=True)
def roomy_budget(policy):
    remat.set_budget("16MiB", policy=policy)


class TestViewsAndWrites:
    def test_views_share_one_storage_and_need_no_data(self):
        y = evicted(on_remat(block()).sin())
        views = [y.view(128, 128).t()[3:, ::2], y.unfold(0, 4, 2), *y.chunk(2), y.view(torch.int16)]
        assert remat.stats().recomputations == 0 and not any(map(remat.is_resident, views))
        assert_same(views[0], block().sin().view(128, 128).t()[3:, ::2])
        assert all(map(remat.is_resident, views)) and remat.stats().resident_bytes == 128 * KIB

    def test_a_write_through_a_view_is_replayed(self):
        y, expected = on_remat(block()).sin(), block().sin()
        for tensor in (y, expected):
            tensor[::2].mul_(3)
            tensor[5] = 7
        assert_same(evicted(y), expected)

    def test_what_was_made_before_a_write_keeps_the_old_contents(self):
        y = on_remat(block()).sin()
        before = y + 1
        y.mul_(2)
        after = y + 1
        both = before * after
        for tensor in (y, before, after):
            evicted(tensor)
        assert_same(evicted(both), (block().sin() + 1) * (block().sin() * 2 + 1))

    def test_a_write_and_its_replay_take_no_extra_memory(self, policy):
        remat.set_budget(128 * KIB, policy=policy)
        y = on_remat(block()).sin()
        y.relu_().add_(1)
        assert_same(evicted(y), block().sin().relu() + 1)

    def test_overwritten_parameters_are_copied_for_the_recipes_that_read_them(self):
        layer = on_remat(nn.Linear(16, 16))
        optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
        x = on_remat(torch.ones(1024, 16))
        output = layer(x)
        expected = plain(output)
        output.sum().backward()
        evicted(output)
        optimizer.step()
        assert not remat.is_resident(output)
        assert_same(output, expected)

    def test_autograd_still_notices_a_write_to_a_saved_tensor(self):
        y = on_remat(block()).requires_grad_().exp()
        y.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    def test_a_write_that_fails_half_way_is_not_undone_by_a_replay(self):
        y, expected = on_remat(block()).sin(), block().sin()
        index = torch.tensor([0, 1, 1 << 20])
        for tensor, where in ((y, on_remat(index)), (expected, index)):
            with pytest.raises(RuntimeError, match="out of bounds"):
                tensor.scatter_(0, where, 5.0)
        assert expected[0] == 5 and not remat.evict(y)
        assert_same(y, expected)


class TestMetadata:
    @pytest.mark.parametrize(
        "change",
        [
            lambda t: t.t_(),
            lambda t: t.unsqueeze_(1),
            lambda t: t.as_strided_((3, 3), (2, 5), 1),
            lambda t: t.resize_(5, 5),
            lambda t: t.resize_(200, 128)[128:].zero_(),
            lambda t: torch.add(t[:4].clone(), 1, out=t.resize_(0)),
            lambda t: torch.cat([t.clone(), t.clone()], out=t.resize_(0)),
            lambda t: setattr(t, "data", t[1:, 2:] * 2),
            lambda t: setattr(t, "data", torch.ones(3, dtype=torch.float64)),
            lambda t: setattr(t, "data", torch.empty(0)),
            lambda t: t.set_(t.t() + 1),
            lambda t: t.set_(),
        ],
    )
    def test_changes_of_shape_in_place_are_followed(self, change):
        y, expected = on_remat(block().view(128, 128)).sin(), block().view(128, 128).sin()
        earlier = y.cos()
        change(evicted(y)), change(expected)
        assert (y.shape, y.stride(), y.storage_offset()) == (
            expected.shape, expected.stride(), expected.storage_offset(),
        )  # fmt: skip
        assert_same(evicted(y * 2), expected * 2)
        assert_same(evicted(earlier), block().view(128, 128).sin().cos())

    def test_conjugate_and_negative_bits(self):
        z = torch.view_as_complex(block().view(-1, 64, 2))
        y = (on_remat(z) * 2).conj()
        assert y.is_conj() and y.imag.is_neg()
        assert_same(evicted(y @ y.mH), (z * 2).conj() @ (z * 2).mT)
        assert_same(evicted(y).imag, -(z * 2).imag)

    @pytest.mark.parametrize("method", ["as_strided", "as_strided_"])
    def test_a_view_past_the_end_is_refused(self, method):
        y = on_remat(torch.ones(4))
        with pytest.raises(RuntimeError, match="out of bounds"):
            getattr(y, method)((5,), (1,))
        assert y.shape == (4,)


class TestRandomness:
    @pytest.mark.parametrize(
        "draw",
        [
            lambda x: F.dropout(x, 0.5),
            lambda x: torch.native_dropout(x, 0.5, True)[0],
            lambda x: torch.rand_like(x),
            lambda x: torch.randint_like(x, 9),
            lambda x: x.clone().exponential_(),
            lambda x: torch.poisson(x.abs()),
            lambda x: torch.multinomial(x.abs(), 4000),
        ],
    )
    def test_a_replay_draws_the_same_numbers_and_leaves_the_generator_alone(self, draw):
        torch.manual_seed(0)
        expected, following = draw(block()), torch.rand(8)
        torch.manual_seed(0)
        y = evicted(draw(on_remat(block())))
        assert_same(torch.rand(4), following[:4])
        assert_same(y, expected)
        assert_same(torch.rand(4), following[4:])

    def test_the_users_own_generator(self):
        ours, theirs = (torch.Generator().manual_seed(5) for _ in range(2))
        y = torch.bernoulli(on_remat(block()).sigmoid(), generator=ours)
        expected = torch.bernoulli(block().sigmoid(), generator=theirs)
        assert_same(evicted(y), expected)
        assert_same(ours.get_state(), theirs.get_state())

    @pytest.mark.parametrize("draw", [lambda x: torch.native_dropout(x, 0.5, True)[0], torch.rand_like])
    def test_another_threads_equal_draws_change_nothing_and_are_not_repeated(self, draw):
        x = on_remat(block())
        with another_thread_drawing() as theirs:
            y = draw(x)
            expected = plain(y)
            assert_same(evicted(y), expected)
        assert len(theirs) >= 2 and len({*theirs}) == len(theirs)


class TestSettingsOfAThread:
    @pytest.fixture(autouse=True)
    def restore_them(self):
        threads = torch.get_num_threads()
        yield
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)

    @pytest.mark.parametrize("compute", [torch.sum, lambda x: x.dot(x.flip(0))])
    @pytest.mark.parametrize("on_another_thread", [False, True])
    def test_a_replay_has_its_first_thread_count(self, compute, on_another_thread):
        rows = block(4096).view(8, -1)
        torch.set_num_threads(3)
        results = [evicted(compute(on_remat(row))) for row in rows]
        expected = [*map(compute, rows)]
        torch.set_num_threads(1)
        with_one = [*map(compute, rows)]
        assert with_one != expected

        def replay():
            assert [*map(plain, results)] == expected
            assert torch.get_num_threads() == 1 and [*map(compute, rows)] == with_one

        in_threads(replay) if on_another_thread else replay()
        assert in_threads(torch.get_num_threads) == [1]

    @pytest.mark.parametrize("flushed", [False, True])
    def test_a_replay_flushes_subnormal_numbers_only_if_its_first_run_did(self, flushed):
        x = on_remat(torch.full((4,), 1e-30))
        torch.set_num_threads(1)
        torch.set_flush_denormal(flushed)
        y = evicted(x * 1e-10)
        torch.set_num_threads(2)
        by_two = evicted(x * 1e-10)
        torch.set_flush_denormal(not flushed)
        assert plain(y).view(torch.int32).any() != flushed
        assert (torch.tensor(1e-30) * 1e-10).view(torch.int32).any() == flushed
        with pytest.raises(RuntimeError, match="set_flush_denormal"):
            remat.pin(by_two)


class TestHiddenState:
    @pytest.mark.parametrize("statistics", [on_remat, torch.clone])
    def test_a_replayed_batch_norm_does_not_update_its_statistics_again(self, statistics):
        norm, reference = on_remat(nn.BatchNorm1d(16)), nn.BatchNorm1d(16)
        norm.running_mean = statistics(torch.zeros(16))
        x = block().view(-1, 16)
        assert_same(evicted(norm(on_remat(x))), reference(x))
        for actual, expected in zip(norm.buffers(), reference.buffers(), strict=True):
            assert_same(actual, expected)

    def test_batch_norm_in_eval_mode_replays_with_the_statistics_of_its_time(self):
        norm, x = on_remat(nn.BatchNorm1d(16)), on_remat(block().view(-1, 16) + 3)
        y = norm.eval()(x)
        expected = plain(y)
        evicted(y)
        norm.train()(x)
        assert_same(y, expected)

    def test_an_lstm_replays_under_its_own_grad_mode(self):
        lstm, x = nn.LSTM(16, 64), block(16).view(-1, 4, 16)
        (expected,) = torch.autograd.grad(lstm(x)[0].sum(), lstm.weight_hh_l0)
        output = on_remat(lstm)(on_remat(x))[0]
        loss = output.sum()
        remat.set_budget(remat.stats().pinned_bytes)  # evicts the workspace too
        remat.set_budget(None)
        with torch.no_grad():
            remat.pin(output)
        assert_same(torch.autograd.grad(loss, lstm.weight_hh_l0)[0], expected)

    @pytest.mark.parametrize(
        "compute",
        [
            lambda n: n / 7,
            lambda n: n.sin(),
            lambda n: n * 0.1,
            lambda n: n * 1j,
            lambda n: n.logsumexp(0),
            lambda n: n + (1 << 24) > (1 << 24) + 0.5,
            lambda n: torch.div(n, n + 1),
            lambda n: n.masked_fill(n > 3, 1.5),
            lambda n: n.float() / 7,
            lambda n: torch.linspace(0, 1, 7),
            lambda n: torch.full((3,), 0.1, dtype=None),
            lambda n: torch.randn(9),
            lambda n: torch.arange(5),
        ],
    )
    def test_a_replay_has_its_own_default_dtype_and_never_sets_it(self, compute, monkeypatch):
        module, set_default_dtype = on_remat(Calls(compute)), torch.set_default_dtype
        torch.manual_seed(0)
        expected = compute(torch.arange(9))
        torch.manual_seed(0)
        y = evicted(module(on_remat(torch.arange(9))))
        set_default_dtype(torch.float64)
        try:
            monkeypatch.setattr(torch, "set_default_dtype", None)  # all threads would see it
            remat.pin(y)
        finally:
            set_default_dtype(torch.float32)
        assert_same(y, expected)

    def test_a_replay_ignores_the_modes_around_it(self):
        matrix = block().view(128, 128)
        x = on_remat(matrix)
        y = evicted(x @ x + x.new_ones(1))
        with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
            remat.pin(y)
        assert_same(y.add_(1), matrix @ matrix + 1 + 1)

    @pytest.mark.parametrize("autocast", [contextlib.nullcontext, lambda: torch.autocast("cpu")])
    def test_inference_mode(self, autocast):
        def program(x):
            y = x.sin()
            y.reshape(-1)[::3] = 0  # a composite that returns a view
            F.dropout(y, 0.0).add_(1)  # and one that returns its argument
            return F.layer_norm(torch.einsum("ij,jk->ik", y, F.linear(y, x.t())), (128,))

        x = on_remat(block().view(128, 128))
        with torch.inference_mode(), autocast():
            y, expected = program(x), program(block().view(128, 128))
        assert y.is_inference() and y[0].is_inference()
        assert_same(evicted(y), expected)


class TestWhatCannotBeReplayed:
    def test_a_custom_operator_is_pinned(self, policy):
        @torch.library.custom_op(f"remat_tests::noisy_{policy}", mutates_args=())
        def noisy(x: torch.Tensor) -> torch.Tensor:
            return x + torch.from_numpy(np.random.default_rng().random(len(x), dtype="float32"))

        y = noisy(on_remat(block()))
        z = y * 2
        assert remat.is_remat(y) and not remat.evict(y)
        assert_same(evicted(z), plain(y) * 2)

    def test_a_custom_operator_may_write_its_argument(self, policy):
        @torch.library.custom_op(f"remat_tests::bump_{policy}", mutates_args=["x"])
        def bump(x: torch.Tensor) -> None:
            x.numpy()[:] += 1

        y = on_remat(block()).sin()
        before = y * 2
        bump(evicted(y))
        assert_same(y, block().sin() + 1)
        assert_same(evicted(before), block().sin() * 2)

    def test_a_custom_operator_that_reaches_for_another_remat_tensor_is_refused(self, policy):
        @torch.library.custom_op(f"remat_tests::closure_{policy}", mutates_args=())
        def closure(x: torch.Tensor) -> torch.Tensor:
            return x + hidden[0].sum().item()

        hidden = [on_remat(torch.ones(2))]
        with pytest.raises(RuntimeError, match="from inside an operator"):
            closure(hidden[0])
        assert hidden.pop().sum().item() == 2

    def test_a_write_whose_order_depends_on_threads_is_pinned(self):
        y = on_remat(block()).sin()
        y.index_put_((on_remat(torch.zeros(9, dtype=torch.long)),), y.new_ones(9), accumulate=True)
        assert not remat.evict(y)
        assert not remat.evict(y.index_copy(0, on_remat(torch.zeros(9, dtype=torch.long)), y[:9]))

    @pytest.mark.filterwarnings("ignore:TF32 acceleration")
    @pytest.mark.parametrize(
        "compute",
        [
            F.gelu,
            lambda x: x.bfloat16() @ x.bfloat16(),
            lambda x: F.conv2d(x.view(4, 16, 16, 16), x[:16].view(2, 16, 8, 8)),
        ],
    )
    def test_another_library_is_an_error_where_it_matters(self, compute):
        x = on_remat(block().view(128, 128))
        y, unaffected = evicted(compute(x)), evicted(x.softmax(0).sum(1).sin())
        with torch.backends.mkldnn.flags(enabled=False):
            with pytest.raises(RuntimeError, match=r"mkldnn\.enabled as True"):
                remat.pin(y)
            remat.pin(unaffected)
        assert_same(y, compute(plain(x)))

    @pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
    def test_attention_keeps_its_backend_whatever_is_chosen_later(self, backend):
        x = block().view(1, 2, 128, 64)
        with sdpa_kernel(backend):
            y, expected = (F.scaled_dot_product_attention(*[each] * 3) for each in (on_remat(x), x))
        evicted(y)
        torch.use_deterministic_algorithms(True)
        try:
            with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                remat.pin(y)
        finally:
            torch.use_deterministic_algorithms(False)
        assert_same(y, expected)

    def test_a_layout_that_changes_with_the_settings_is_an_error(self):
        x = on_remat(block().view(4, 16, 16, 16).double()).contiguous(memory_format=torch.channels_last)
        volume = x.float().view(4, 16, 1, 16, 16).contiguous(memory_format=torch.channels_last_3d)
        y = evicted(F.conv3d(volume, volume[:, :, :, :3, :3]))
        with (
            torch.backends.mkldnn.flags(enabled=False),
            pytest.raises(RuntimeError, match="convolution"),
        ):
            remat.pin(y)
        remat.pin(y)

    @pytest.mark.parametrize(
        ("setting", "compute"),
        [
            ("matmul", lambda x: x @ x),
            ("matmul", lambda x: x.sin().addmm_(x, x)),
            ("matmul", lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)),
            ("matmul", lambda x: torch.linalg.matrix_exp(x / 100)),
            ("conv", lambda x: F.conv2d(x.view(4, 16, 16, 16), x[:16, :16, None, None])),
        ],
    )
    def test_another_precision_is_an_error_where_it_matters(self, setting, compute):
        x = on_remat(block().view(128, 128))
        for _ in range(2):  # the second time takes the fast path
            y, double = compute(x), compute(x.double())
            expected = plain(y), plain(double)
            evicted(y), evicted(double)
            with in_bfloat16(setting):
                with pytest.raises(RuntimeError, match=f"{setting} ran with a float32 precision of 'ieee'"):
                    remat.pin(y)
                assert_same(double, expected[1])
            assert_same(y, expected[0])

    @pytest.mark.parametrize(
        ("call", "name"),
        [
            (lambda y: y.set_(torch.ones(4).untyped_storage()), "set_"),
            (lambda y: y.share_memory_(), "share_memory_"),
            (lambda y: torch.nested.as_nested_tensor(y.view(2, 2)), "_nested_view_from_buffer"),
        ],
    )
    def test_an_alias_that_cannot_be_tracked_is_refused_by_name(self, call, name):
        with remat.allow_mixing(), pytest.raises(NotImplementedError, match=name):
            call(on_remat(torch.ones(4)))


@pytest.mark.parametrize("policy", ["dtr"])
def test_a_chain_of_30000_needs_no_recursion():
    chain = [on_remat(torch.zeros(2))]
    for _ in range(30_000):
        chain.append(chain[-1] + 1)
    remat.set_budget(remat.stats().pinned_bytes + 16)
    assert chain[15_000].tolist() == [15_000, 15_000] and chain[-1].tolist() == [30_000, 30_000]
    assert remat.stats().recomputations >= 29_000
    del chain
    assert remat.stats().resident_bytes == 0


class TestCallsThatHaveBeenSeen:
    """From the second time on, what a signature makes is known."""

    def test_numbers_that_compare_equal_stay_apart(self):
        x = on_remat(torch.ones(4, dtype=torch.bool))
        for number in (0.0, -0.0, 0, False, 0.0, -0.0, 0, False):
            assert_same(evicted(x * number), torch.ones(4, dtype=torch.bool) * number)

    @pytest.mark.filterwarnings("ignore:TF32 acceleration")
    def test_a_layout_that_has_changed_since_is_followed(self):
        x = block().view(4, 16, 1, 16, 16).contiguous(memory_format=torch.channels_last_3d)
        moved, strides = on_remat(x), set()
        for enabled in (True, True, False, False, True):
            with torch.backends.mkldnn.flags(enabled=enabled):
                expected, actual = (F.conv3d(each, each[:, :, :, :3, :3]) for each in (x, moved))
                assert actual.stride() == expected.stride()
                assert_same(evicted(actual), expected)
                strides.add(actual.stride())
        assert len(strides) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_scaled_as_in_torch(dtype):
    remat.set_budget("4MiB")  # so that the second call of each writes into given memory
    x, aten = block(256).to(dtype), torch.ops.aten
    for scale in (
        lambda x: torch.native_dropout(x, 0.3, True)[0],
        lambda x: aten.mul.Scalar(x, 1 / 0.7),
        lambda x: aten.div.Scalar(x, 0.7),
    ) * 2:
        torch.manual_seed(0)
        expected = scale(x)
        torch.manual_seed(0)
        assert_same(evicted(scale(on_remat(x))), expected)
