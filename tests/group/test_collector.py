"""The garbage collector may run at any moment, on any thread."""

import gc

import cudarpc


class Litter:
    """Only the pickler's memo holds one. Freeing a tensor likewise lets another thread collect."""

    def __reduce__(self):
        return int, ()

    def __del__(self):
        self.overwrite_what_was_freed = [bytes(size) for size in range(1, 100) for _ in range(20)]
        gc.collect()


class Litterer:
    def __reduce__(self):
        return len, ([Litter() for _ in range(20)],)


def call_with_litter():
    gc.freeze()  # so that collections are quick
    return [cudarpc.rpc_sync("x", int, (Litterer(),)) for _ in range(3)]


def test_a_collection_while_a_pickler_is_being_emptied(stage):
    assert stage.joined("x", 0, 1).run(call_with_litter) == [20] * 3
