# Completing a future. futures/_future.py has the future itself, with its callbacks and its devices.
#
# A future has no lock. Nothing between the test of `_done` and the stores can run any other code.

cdef object init_torch_future = _torch.Future.__init__
cdef object complete_torch_future = _torch.Future.set_result
cdef list NO_DEVICES = []

cdef extern from "Python.h":
    bint PyObject_IS_GC(object)


class ValueOnlyInPython:
    """What torch's C++ finds in a future whose value it is not given. Searching it for tensors raises."""

    def __reduce__(self):
        raise TypeError("Torch's C++ can read a CUDAFuture only if its result is one tensor. Call its wait()")


cdef object WITHHELD = ValueOnlyInPython()


cpdef begin_future(future):
    init_torch_future(future, NO_DEVICES)
    future._done = False  # which makes its dict now


cpdef bint store_outcome(future, value, failure, fence, bint cancelled) except -1:
    """Store the outcome and wake the waiters, unless there is one already."""
    if future._done:
        return False
    future._value = value
    if failure is not None or fence is not None:
        future._failure, future._fence, future._cancelled = failure, fence, cancelled
    future._done = True
    watchers = future._watchers
    if watchers:
        future._watchers = None
        for watcher in tuple(watchers):
            try:
                watcher()
            except BaseException:
                log_exception("Telling a waiter that a future is complete failed")
    return True


cpdef complete_base(future):
    """Complete the C++ base, for which torch's C++ waits if a hook of DistributedDataParallel returns the future.

    The garbage collector cannot see what the base holds, so it gets nothing that could lead back to the future.
    """
    if not future._has_base:
        return
    value = future._value
    if type(value) is Tensor:
        value = value.data  # the same memory, without the attributes and the graph
    elif PyObject_IS_GC(value) or future._failure is not None:
        value = WITHHELD
    complete_torch_future(future, value)


def add_unless_done(future, str name, item):
    """Add `item` to the list that is the future's attribute `name`. False if it is complete."""
    cdef list first = [item]
    if future._done:
        return False
    items = getattr(future, name)
    if items is None:
        setattr(future, name, first)
    else:
        items.append(item)
    return True


cdef class PromiseBase:
    """A new future of the class `future_type`, and the common way in which it ends: a value, and no devices."""

    cdef readonly object future

    def __init__(self, tuple devices=(), call=None, bint private=False):
        """A `private` future reaches neither the user nor torch, and so does without its C++ base."""
        future_type = self.future_type
        self.future = future_type.__new__(future_type)
        if private:
            self.future._has_base = False
        else:
            begin_future(self.future)
        self.future._call = call
        if devices:
            self.future._devices = devices

    # Supplied by the subclass, in futures/_promise.py.

    future_type = None

    # The common path.

    cpdef bint settle_result(self, result) except -1:
        if self.future._devices:
            return self.future._settle_with(result)
        return store_outcome(self.future, result, None, None, False)

    cpdef bint has_callbacks(self) except -1:
        return bool(self.future._callbacks)

    cpdef run_callbacks(self):
        future = self.future
        if future._callbacks:
            future._run_callbacks()
        else:
            complete_base(future)
