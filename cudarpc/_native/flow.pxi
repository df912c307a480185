# Byte credit for requests to one peer.
#
# A request takes credit when it is sent and gives it back when it leaves the callee's queue, not when it is
# answered: an answer may depend on a later request. The callee reports in batches. A call that goes on to wait
# in a second queue, for a batch or for the event loop, counts again until it leaves that one.
#
# Whatever a queue waits for, such as a busy actor or a running batch, may itself be waiting for a nested call.
# So each depth of nesting has a channel of its own, and a flood blocks nothing that it waits for. Calls on
# references have their own channels too, so that a busy actor holds up no plain call.

cdef enum:
    OVERHEAD = 1024  # about what a queued request costs beyond its payload
    DEEPEST = 7
    CHANNEL_COUNT = 2 * (DEEPEST + 1)
    BATCHES = 8  # in a window

REQUEST_OVERHEAD = OVERHEAD
CHANNELS = CHANNEL_COUNT


cpdef int channel_of(bint on_reference, uint64_t depth) noexcept:
    return 2 * min(depth, <uint64_t>DEEPEST) + on_reference


cdef inline int checked_channel(uint64_t channel) except -1:
    if channel >= CHANNEL_COUNT:
        raise ValueError(f"there is no channel {channel}")
    return <int>channel


@cython.final
cdef class SendWindow:
    """The caller's count of the bytes that may still be queued at the callee."""

    cdef int64_t limit
    cdef readonly int64_t[CHANNEL_COUNT] queued

    def __cinit__(self, int64_t limit):
        self.limit = limit

    cpdef bint try_take(self, uint64_t channel, int64_t size) except -1:
        cdef int64_t queued = self.queued[checked_channel(channel)]
        # Less than a batch may never be reported, so that counts as empty: any one message may go.
        if size > self.limit - queued and queued >= self.limit // BATCHES:
            return False
        self.queued[channel] = queued + size
        return True

    def overdraw(self, uint64_t channel, int64_t size):
        self.queued[checked_channel(channel)] += size

    def give_back(self, uint64_t channel, int64_t size):
        self.queued[checked_channel(channel)] -= size


@cython.final
cdef class ReceiveWindow:
    """The callee's count of the bytes that have left its queue, and that it has yet to report."""

    cdef int64_t batch
    cdef readonly int64_t[CHANNEL_COUNT] unreported

    def __cinit__(self, int64_t senders_limit):
        self.batch = senders_limit // BATCHES

    cpdef int64_t dequeued(self, uint64_t channel, int64_t size) except -1:
        """The bytes to report now, or 0."""
        cdef int64_t total = self.unreported[checked_channel(channel)] + size
        self.unreported[channel] = total if total < self.batch else 0
        return 0 if total < self.batch else total

    cpdef requeued(self, uint64_t channel, int64_t size):
        """Undo `dequeued`. If those bytes have been reported, as many of the next requests' are not."""
        self.unreported[checked_channel(channel)] -= size
