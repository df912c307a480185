"""Each public member of `Tensor`, on a stand-in for a weight or a gradient, acts as on the real one or raises."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from cudarpc.huggingface import from_pretrained
from tests.huggingface.models import PLAIN, whole
from tests.huggingface.test_stand_ins import loss_of

VALUES = torch.rand(32, 32, generator=torch.Generator().manual_seed(0)) / 40 + torch.eye(32) / 2
ROWS = torch.tensor([3, 1])
INDEX, MASK = ROWS.expand(32, 2), VALUES > 0.01
ARGUMENTS = [
    (), (VALUES,), (1,), (0.5,), (0, 1), (VALUES, VALUES), (VALUES, 0.5), (MASK, 0.5), (MASK, VALUES), (MASK,),
    (ROWS,), (0, ROWS), (1, INDEX), (0, ROWS, 0.5), (0, ROWS, VALUES[:2]), (1, INDEX, VALUES), (0, 1, 2),
    ((ROWS,), VALUES[:2]), (ROWS, VALUES[0, :2]), (0, ROWS, VALUES[:2], "prod"), (1, INDEX, VALUES, "sum"),
    (32, 32), ((2, 2), (1, 1)), ((2, 2), 1), (0, (2, 16)), (VALUES[0],), (VALUES[0], 0, 1), (2, 0, 1.0),
    (VALUES[0], VALUES[0]), (VALUES[None], VALUES[None]), (abs,), (VALUES, max), ("cpu",), ([16, 16],),
]  # fmt: skip
SPECIAL = """
    abs add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv floordiv mod pow rpow ipow neg pos
    matmul rmatmul eq ne lt le gt ge getitem setitem len iter reversed contains array dlpack"""
MEMBERS = [
    *(name for name in dir(torch.Tensor) if name[0] != "_"),
    *(f"__{each}__" for each in SPECIAL.split()),
]
NOT_COMPARABLE = {
    *("data_ptr", "untyped_storage", "storage", "storage_type", "const_data_ptr"),
    *("new_empty", "new_empty_strided", "new"),
}
REFUSED = set([])


def use(tensor, name, arguments):
    torch.manual_seed(0)
    member = getattr(tensor, name)
    result = member(*arguments) if callable(member) else member
    return list(result) if name == "__iter__" else result


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True) if value.layout is torch.strided else value.to_dense()
    if isinstance(value, tuple | list):
        return list(map(comparable, value))
    return value if hasattr(value, "__array__") else torch.tensor(list(repr(value).encode()))


def arguments_for(name):
    for arguments in ARGUMENTS:
        try:
            use(VALUES.clone(), name, arguments)
        except Exception:
            continue
        return arguments
    return None


@pytest.mark.parametrize("part", ["weight", "gradient"])
def test_every_member(group, saved, part):
    models = from_pretrained(saved("llama"), PLAIN), whole(saved("llama"))
    for model in models:
        loss_of(model).backward()
    weights = [model.model.layers[1].self_attn.q_proj.weight for model in models]
    ours, theirs = weights if part == "weight" else [each.grad for each in weights]
    refused, compared = set(), 0
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for name in MEMBERS:
            if name in ("requires_grad_", "detach_") or (arguments := arguments_for(name)) is None:
                continue
            for each in (ours, theirs):
                each.copy_(VALUES)
            try:
                found = use(ours, name, arguments)
            except RuntimeError as error:
                if "on worker 'a'" in str(error):
                    refused.add(name)
                    assert torch.equal(ours, VALUES), name
                else:
                    with pytest.raises(RuntimeError):
                        use(theirs, name, arguments)
                        pytest.fail(f"Only the stand-in's {name} raises: {error}")
                continue
            expected = use(theirs, name, arguments)
            if name not in NOT_COMPARABLE:
                compared += 1
                pairs = comparable([found, ours]), comparable([expected, theirs])
                assert_close(*pairs, equal_nan=True, check_stride=True, msg=lambda text: f"{name}: {text}")  # noqa: B023
    print(compared, sorted(refused), [n for n in MEMBERS if arguments_for(n) is None])
    assert compared > 450 and refused <= REFUSED
