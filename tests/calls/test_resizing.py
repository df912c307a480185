"""A tensor may be resized, or its storage freed or moved, while a message that holds it is being sent."""

import threading

import numpy as np
import pytest
import torch

import cudarpc
from cudarpc import rpc_sync
from tests import internals
from tests.handlers import echo
from tests.puppets import eventually

COUNT = 3 << 18  # 3 MiB, which goes in pieces

CHANGES = {
    "resize_": lambda tensor: tensor.resize_(2 * tensor.numel()),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "set_": lambda tensor: tensor.set_(torch.zeros(3)),
    "shared": lambda tensor: tensor.share_memory_(),
}


class Meddler:
    """Runs `change` when it is pickled: after the values before it, and before their bytes are sent."""

    def __init__(self, change):
        self.change = change

    def __reduce__(self):
        self.change()
        return type(None), ()


def numbers(count=COUNT):
    return torch.arange(count, dtype=torch.float32)


def changed_while_sent(change, count=COUNT):
    tensor, litter = numbers(count), []

    def meddle():
        CHANGES[change](tensor)
        litter.extend(torch.full((count,), -1.0) for _ in range(3))  # takes the memory, if it was freed

    return tensor, tensor[5:], Meddler(meddle)


def is_intact(message, count=COUNT):
    return torch.equal(message[0], numbers(count)) and torch.equal(message[1], numbers(count)[5:])


def one_item(change):
    yield changed_while_sent(change)


@pytest.mark.parametrize("change", CHANGES)
def test_a_message_has_the_values_that_were_pickled(change):
    assert rpc_sync("a", is_intact, (changed_while_sent(change),))
    assert rpc_sync("a", is_intact, (changed_while_sent(change, 10_000), 10_000))
    assert rpc_sync("main", is_intact, (changed_while_sent(change),))
    assert is_intact(rpc_sync("a", changed_while_sent, (change,)))
    assert list(map(is_intact, cudarpc.rpc_stream("a", one_item, (change,)))) == [True]


def test_a_received_tensor_may_move_to_shared_memory_while_it_is_sent_on():
    tensor = rpc_sync("a", numbers)

    def meddle():
        tensor.share_memory_()
        for _ in range(3):  # takes the buffer, if it was freed
            rpc_sync("a", torch.zeros, (COUNT,))

    assert torch.equal(rpc_sync("b", echo, ((tensor, Meddler(meddle)),))[0], numbers())


def test_a_received_tensor_can_be_resized_and_gives_its_buffer_back():
    tensor = rpc_sync("a", numbers)
    assert torch.equal(tensor.resize_(2 * COUNT)[:COUNT], numbers())
    eventually(lambda: internals.blocks_in_use("a") == rpc_sync("a", internals.blocks_in_use, ("main",)) == 0)
    tensor = rpc_sync("a", numbers)
    freeing = Meddler(lambda: (tensor.untyped_storage().resize_(0), rpc_sync("a", torch.zeros, (COUNT,))))
    assert torch.equal(rpc_sync("b", echo, ((tensor, freeing),))[0], numbers())


def test_a_tensor_stays_in_place_and_owns_its_memory_afterwards():
    tensor = numbers()
    address = tensor.data_ptr()
    nested = Meddler(lambda: rpc_sync("a", len, (tensor,)))
    rpc_sync("a", len, ((tensor, nested, Meddler(lambda: tensor.add_(1))),))
    assert tensor.data_ptr() == address
    assert torch.equal(torch._lazy_clone(tensor), numbers() + 1)  # which a storage that owns nothing refuses
    assert torch.equal(tensor.resize_(2 * COUNT)[:COUNT], numbers() + 1)


def test_a_bytearray_may_be_resized_and_a_storage_too():
    data, storage = bytearray(b"x" * COUNT), numbers().untyped_storage()
    meddler = Meddler(lambda: (data.clear(), storage.resize_(0)))
    got_data, got_storage, _ = rpc_sync("a", echo, ((data, storage, meddler),))
    assert got_data == b"x" * COUNT and type(got_data) is bytearray
    assert torch.equal(torch.empty(0).set_(got_storage), numbers())
    assert got_storage.resizable()


def test_numpy_refuses_to_resize_an_array_only_while_it_is_being_sent():
    array = np.ones(COUNT)

    def meddle():
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(2 * COUNT)

    assert rpc_sync("a", echo, ((array, Meddler(meddle)),))[0].sum() == COUNT
    array.resize(2 * COUNT)


@pytest.mark.parametrize("view", [lambda base: base[:COUNT], lambda base: base[:COUNT:2]])
def test_another_thread_may_keep_growing_a_tensor(view):
    base, done = torch.ones(COUNT), threading.Event()
    sent = view(base)

    def grow():
        while not done.is_set():
            base.resize_(len(base) + 16)

    grower = threading.Thread(target=grow)
    grower.start()
    try:
        for _ in range(6):
            try:
                assert rpc_sync("a", torch.sum, (sent,)) == len(sent)
            except cudarpc.SerializationError as error:  # it moved between two looks at it
                assert "freed or resized" in str(error)
    finally:
        done.set()
        grower.join()
