# The common path of the turns on a referenced value. _rpc/turns.py has the ways in which a thread waits for one.

cdef object turns_lock = tracked_lock()  # one for all values, since each tracked lock costs every wait a little
TURNS_LOCK = turns_lock
cdef object lock_turns = turns_lock.acquire, unlock_turns = turns_lock.release


cdef class TurnsBase:
    """A first-in, first-out semaphore. No turn starts before `open`, which says that the value exists."""

    cdef public Py_ssize_t limit, _taken
    cdef public Affinity affinity
    cdef public object streams
    cdef readonly object _devices, _waiting
    cdef bint opened

    def __init__(self, devices, streams):
        self._devices, self.streams, self._waiting = devices, streams, OrderedDict()

    # Supplied by the subclass, in _rpc/turns.py.

    def _note_work(self):
        """A turn is ending on a worker that has devices: later turns must follow what it has queued on them."""
        raise NotImplementedError

    # The common path.

    def open(self):
        self.opened = True
        self._start_waiting(0)

    cpdef take(self, start, bint exclusive=False):
        """Call `start`, which must not block, when its turn has come. Then `end` is owed.

        No other turn overlaps with an `exclusive` one.
        """
        lock_turns()
        try:
            if self._waiting or not self.try_take(exclusive):
                self._waiting[start] = exclusive
            else:
                self.begin(start)
        finally:
            unlock_turns()

    def admit(self, IncomingCall call not None):
        """Hold `call` back until its turn, which lasts for as long as its function's own code."""
        call.turns, call.streams = self, self.streams
        call.holds += 1
        self.take(call)

    cpdef end(self, bint exclusive=False):
        """With the streams current on which the turn has queued its work."""
        try:
            if (self.limit or exclusive) and self._devices.bounds:
                self._note_work()
        finally:
            self._start_waiting(self.share(exclusive))

    cdef skip(self, IncomingCall call):
        """It has queued no device work, so the next turn follows the same work as this one would have."""
        cdef bint had_turn
        with turns_lock:
            self._waiting.pop(call, None)
            had_turn, call.has_turn = call.has_turn, False
            self._start_waiting(had_turn)

    cpdef _start_waiting(self, Py_ssize_t ended):
        lock_turns()
        try:
            self._taken -= ended
            while self._waiting and self.try_take(next(iter(self._waiting.values()))):
                self.begin(self._waiting.popitem(False)[0])
        finally:
            unlock_turns()

    cdef inline Py_ssize_t share(self, bint exclusive) noexcept:
        return (self.limit or PY_SSIZE_T_MAX) if exclusive else 1

    cdef bint try_take(self, bint exclusive) noexcept:
        if not self.opened or self.share(exclusive) > self.share(True) - self._taken:
            return False
        self._taken += self.share(exclusive)
        return True

    cdef begin(self, start):
        if type(start) is not WorkerCall:
            start()
            return
        cdef IncomingCall call = <IncomingCall>start
        if call.unopened is None:  # its caller was lost as it arrived
            self._taken -= 1
            return
        call.has_turn = True
        if self.affinity is not None:
            call.affinity = self.affinity
        call.callee.release(call)
