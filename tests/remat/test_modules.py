"""Moving modules, and where plain tensors may meet remat ones."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from cudarpc import remat
from tests.remat.support import KIB, Calls, assert_same, block, evicted, on_remat

MIXED = r"two devices, cpu\+remat and cpu\b"


def inside_forward(function, *args):
    module = on_remat(Calls(function))
    remat.allow_mixing(False)
    return module(*args)


class TestMoving:
    @pytest.mark.parametrize("kind", [nn.Linear, nn.RNNCell, nn.RNN])
    def test_a_pickled_module_runs_with_no_remat(self, kind):
        model, x = on_remat(kind(4, 4)), torch.ones(2, 4)
        pickled = pickle.dumps(model)
        assert b"cudarpc" not in pickled
        assert_same(pickle.loads(pickled)(x)[0], model(x)[0])

    def test_a_module_moves_in_place_and_back(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model[0].bias.requires_grad_(False)
        model[0].weight.note = "kept"
        model(torch.randn(3, 4)).sum().backward()
        reference, grad = copy.deepcopy(model), model[0].weight.grad.clone()
        parameters = list(model.parameters())
        for device in ("cpu+remat", "cpu+remat", "cpu"):
            assert remat.to(model, device) is model
            assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
            assert all(isinstance(parameter, nn.Parameter) and parameter.is_leaf for parameter in parameters)
            assert (model[0].weight.note, model[0].bias.requires_grad) == ("kept", False)
            for name, tensor in {**model.state_dict(), "grad": model[0].weight.grad}.items():
                assert remat.device_of(tensor) == device
                assert_same(tensor, reference.state_dict().get(name, grad))
        assert type(model[0].weight) is nn.Parameter and remat.stats().resident_bytes == 0
        assert not remat.is_remat(model(torch.ones(3, 4)))

    def test_tied_weights_and_shared_storage_stay_tied(self):
        model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64, bias=False))
        model[1].weight = model[0].weight
        model.register_buffer("row", model[0].weight.detach()[3])
        on_remat(model)
        assert model[1].weight is model[0].weight and remat.stats().resident_bytes == 16 * KIB
        model.row.fill_(7)
        assert model[1].weight[3].tolist() == [7] * 64

    def test_an_optimizer_and_hooks_from_before_the_move_keep_working(self):
        layer, calls = nn.Linear(2, 1, bias=False), []
        optimizer = torch.optim.SGD(layer.parameters(), lr=1.0, momentum=0.5)
        layer.weight.register_hook(lambda grad: grad * 2)
        layer.weight.register_post_accumulate_grad_hook(lambda _: calls.append(1))
        nn.init.zeros_(layer.weight)
        for device in ("cpu", "cpu+remat"):
            optimizer.zero_grad()
            remat.to(layer, device)(remat.to(torch.ones(2), device)).backward()
            optimizer.step()
        assert layer.weight.tolist() == [[-5, -5]] and len(calls) == 2

    def test_a_live_graph_does_not_part_a_parameter_from_its_optimizer(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        optimizer, before = torch.optim.SGD(model.parameters(), lr=1.0), model[0].weight.detach().clone()
        output = model(torch.ones(4, requires_grad=True))
        on_remat(model)
        assert model[1].weight is model[0].weight and all(map(remat.is_remat, model.parameters()))
        assert_same(model(on_remat(torch.ones(4))), output)
        with pytest.raises(RuntimeError, match="Run the forward pass again"):
            output.sum().backward()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        assert_same(model[0].weight, before - model[0].weight.grad)

    def test_a_copy_of_a_module_is_a_remat_module_of_its_own(self):
        model = on_remat(nn.Sequential(nn.Linear(4, 4), Calls(lambda x: x + torch.ones(4))))
        twin, x = copy.deepcopy(model), on_remat(torch.ones(4))
        expected = model(x).tolist()
        nn.init.zeros_(model[0].weight)
        del model
        assert twin(x).tolist() == expected and isinstance(twin[0].weight, nn.Parameter)

    def test_casts_and_state_dicts(self):
        model, source = on_remat(nn.Linear(4, 4)).double(), nn.Linear(4, 4).double()
        model.load_state_dict(source.state_dict())
        x = torch.ones(4, dtype=torch.float64)
        assert_same(evicted(model(on_remat(x))), source(x))
        source.load_state_dict(on_remat(nn.Linear(4, 4)).state_dict())
        assert type(source.weight) is nn.Parameter

    def test_all_is_freed_with_the_last_tensor_and_no_collection(self, policy):
        remat.set_budget("1MiB", policy=policy)
        gc.disable()
        try:
            model = on_remat(nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(16))))
            output = model(on_remat(block().view(-1, 64)))
            output.sum().backward()
            del model
            assert remat.stats().resident_bytes > 0 and remat.stats().recomputations > 0
            del output
            assert remat.stats().resident_bytes == 0
        finally:
            gc.enable()


class TestMixing:
    @pytest.mark.parametrize(
        "mix",
        [
            lambda r, p: r + p,
            lambda r, p: p * r,
            lambda r, p: p.add_(r),
            lambda r, p: torch.cat([r, p]),
            lambda r, p: torch.add(r, r, out=p),
            lambda r, p: F.linear(r, p),
            lambda r, p: F.mse_loss(r, p),
            lambda r, p: nn.Linear(2, 2)(r),
            lambda r, p: r[p.long()],
        ],
    )
    def test_the_users_own_call_is_an_error_that_names_both_devices(self, mix):
        with pytest.raises(RuntimeError, match=MIXED):
            mix(on_remat(torch.ones(2, 2)), torch.ones(2, 2))

    def test_a_plain_scalar_is_allowed_and_captured(self):
        scale = torch.tensor(2.0)
        y = evicted(on_remat(block()) * scale)
        scale.fill_(5)
        assert_same(y, block() * 2)

    @pytest.mark.parametrize(
        "layout", [lambda t: t, lambda t: t.t(), lambda t: t[0].expand(128, 128), lambda t: t[:, :1]]
    )
    def test_a_later_write_to_a_plain_tensor_changes_no_replay(self, layout):
        x, table = block().view(128, 128), block(seed=1).view(128, 128)
        expected = x @ layout(table)
        y = evicted(inside_forward(lambda x: x @ layout(table), on_remat(x)))
        table.numpy()[:] = 0
        assert_same(y, expected)

    def test_copy_from_a_plain_tensor_is_captured(self):
        source, y = block(seed=1), on_remat(block()).sin()
        y.copy_(source)
        source.zero_()
        assert_same(evicted(y), block(seed=1))

    def test_factories_in_a_forward_make_evictable_tensors(self):
        def make():
            return torch.zeros(8), torch.arange(9), torch.randn(4, 4), torch.full((2,), 1), torch.eye(3)

        torch.manual_seed(0)
        expected = make()
        torch.manual_seed(0)
        for actual, wanted in zip(inside_forward(make), expected, strict=True):
            assert_same(evicted(actual), wanted)

    @pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
    def test_an_exception_ends_the_forwards_licence(self, error):
        def fail():
            raise error

        with pytest.raises(error):
            inside_forward(fail)
        with pytest.raises(RuntimeError, match=MIXED):
            on_remat(torch.ones(2)) + torch.ones(2)

    def test_composites_that_use_plain_tensors_inside(self):
        labels = on_remat(torch.tensor([0, 2]))
        assert (F.one_hot(labels, 3) * labels[:, None]).tolist() == [[0, 0, 0], [0, 0, 2]]
        assert labels[[1, 0]].tolist() == [2, 0]
        with remat.allow_mixing():
            assert remat.is_remat(torch.distributions.Normal(labels.float(), 1.0).rsample())

    def test_a_view_of_a_plain_tensor_by_a_remat_index_is_a_view(self):
        table, row = torch.zeros(3, 2), on_remat(torch.tensor(1))
        with remat.allow_mixing():
            table[row].add_(1)
            table.narrow(0, row, 2).add_(1)
        assert table[:, 0].tolist() == [0, 2, 1]

    def test_plain_tensors_in_backward(self):
        x = on_remat(torch.ones(3)).requires_grad_()
        y = x * 2
        y.register_hook(lambda grad: grad * torch.arange(3.0))
        y.backward(torch.ones(3))
        assert remat.is_remat(x.grad) and x.grad.tolist() == [0, 2, 4]

    def test_packed_sequences(self):
        lstm, x = nn.LSTM(4, 8), torch.randn(5, 3, 4)

        def run(x):
            packed = rnn.pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
            output = rnn.pad_packed_sequence(lstm(packed)[0])[0]
            return output, *torch.autograd.grad(output.sum(), lstm.weight_ih_l0)

        expected = [each.detach() for each in run(x)]
        on_remat(lstm)
        for actual in (run(on_remat(x)), inside_forward(run, on_remat(x))):
            assert remat.is_remat(actual[0])
            assert_same(actual[0], expected[0])
            assert_same(actual[1], expected[1])

    @pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
    def test_sparse_gradients(self, kind):
        reference = nn.Embedding(10, 4, sparse=True)
        table = on_remat(copy.deepcopy(reference))
        for model, move in ((reference, torch.clone), (table, on_remat)):
            optimizer = kind(model.parameters(), lr=0.1)
            for _ in range(2):
                index = move(torch.tensor([1, 1, 4]))
                model(index).square().sum().backward()
                if model is table:
                    index.zero_()  # the gradient must not be an alias of memory that can be evicted
                optimizer.step()
        assert table.weight.grad.is_sparse and remat.is_remat(table.weight)
        assert_same(table.weight, reference.weight)


def test_a_factory_for_the_meta_device_is_left_alone():
    module = on_remat(Calls(lambda: (torch.empty(2, device="meta"), torch.ones(2))))
    hollow, real = module()
    assert hollow.is_meta and not remat.is_remat(hollow) and remat.is_remat(real)
