# Reads and writes of a peer's memory through NIXL's C API, which need no GIL.

cdef enum:
    NIXL_READ = 0
    NIXL_WRITE = 1
    NIXL_IN_PROGRESS = 1  # 0 is success, and errors are negative
    NIXL_OVERDUE = -100  # our own

cdef struct NixlCalls:  # in the order of `library.agents_calls`
    int (*create_list)(int, void **) noexcept nogil
    int (*add_to_list)(void *, uintptr_t, size_t, uint64_t) noexcept nogil
    int (*destroy_list)(void *) noexcept nogil
    int (*create_request)(void *, int, void *, void *, const char *, void **, void *) noexcept nogil
    int (*post)(void *, void *, void *) noexcept nogil
    int (*status)(void *, void *) noexcept nogil
    int (*release)(void *, void *) noexcept nogil
    int (*destroy_request)(void *) noexcept nogil
    int (*destroy_agent)(void *) noexcept nogil

cdef struct NixlRange:
    int segment
    uint64_t device_index
    uintptr_t address
    size_t size


cdef NixlRange range_of(span) except *:
    return NixlRange(span[0], span[1], span[2], span[3])


cdef inline NixlRange part_of(NixlRange whole, size_t offset, size_t size) noexcept nogil:
    return NixlRange(whole.segment, whole.device_index, whole.address + offset, size)


@cython.final
@cython.no_gc
cdef class NixlAgent:
    """Owns the agent `handle`, which is destroyed with this, and before `memory` is freed."""

    cdef readonly uintptr_t handle
    cdef readonly list memory
    cdef NixlCalls calls

    def __init__(self, uintptr_t handle, calls):
        cdef size_t index
        for index in range(sizeof(NixlCalls) // sizeof(uintptr_t)):
            (<uintptr_t *>&self.calls)[index] = calls[index]
        self.handle, self.memory = handle, []

    def __dealloc__(self):
        if self.handle:
            self.calls.destroy_agent(<void *>self.handle)

    cdef int post(self, int kind, NixlRange ours, NixlRange theirs, const char *peer, void **request) noexcept nogil:
        """Returns the status. `request` is set for as long as that is in progress."""
        cdef void *own_list = NULL
        cdef void *their_list = NULL
        cdef void *made = NULL
        cdef int status = self.list_of(ours, &own_list) or self.list_of(theirs, &their_list)
        status = status or self.calls.create_request(<void *>self.handle, kind, own_list, their_list, peer, &made, NULL)
        self.calls.destroy_list(own_list)  # it refuses NULL
        self.calls.destroy_list(their_list)
        if status:
            return status
        request[0] = made
        return self.concluded(self.calls.post(<void *>self.handle, made, NULL), request)

    cdef int poll(self, void **request) noexcept nogil:
        return self.concluded(self.calls.status(<void *>self.handle, request[0]), request) if request[0] else 0

    cdef int concluded(self, int status, void **request) noexcept nogil:
        if status != NIXL_IN_PROGRESS and request[0]:
            self.calls.release(<void *>self.handle, request[0])
            self.calls.destroy_request(request[0])
            request[0] = NULL
        return status

    cdef int list_of(self, NixlRange span, void **made) noexcept nogil:
        return self.calls.create_list(span.segment, made) or self.calls.add_to_list(
            made[0], span.address, span.size, span.device_index
        )


@cython.final
@cython.no_gc
cdef class NixlRequest:
    """One read, which starts when this is made."""

    cdef NixlAgent agent
    cdef void *request
    cdef readonly int status

    def __init__(self, NixlAgent agent not None, ours, theirs, bytes peer not None):
        cdef NixlRange own_range = range_of(ours), their_range = range_of(theirs)
        cdef const char *name = peer
        self.agent = agent
        with nogil:
            self.status = agent.post(NIXL_READ, own_range, their_range, name, &self.request)

    def __dealloc__(self):
        if self.request:
            self.agent.concluded(0, &self.request)

    def poll(self):
        with nogil:
            self.status = self.agent.poll(&self.request)


cdef struct RemoteProgress:
    uint32_t filled, emptied, failure  # as in a `RingProgress`
    uint32_t unused
    uint64_t lease


@cython.final
@cython.no_gc
cdef class RemoteRing:
    """Reads the pieces of a peer's ring into the same slots of ours, for one `Pump.move`.

    The peer's progress is read too, and a piece counts only if the lease is still there afterwards. The
    number of pieces that have been read is written back. `page` is registered host memory for those two.
    """

    cdef NixlAgent agent
    cdef bytes peer
    cdef const char *name
    cdef NixlRange slots, their_slots, page, their_progress
    cdef RemoteProgress *seen
    cdef uint64_t lease
    cdef double patience
    cdef bint has_looked
    cdef void *reading
    cdef void *writing
    cdef readonly int status
    """Of the request that failed."""
    cdef readonly bint lease_ended

    def __init__(
        self, NixlAgent agent not None, bytes peer not None, slots, their_slots, page, their_progress, uint64_t lease,
        double patience
    ):
        self.agent, self.peer, self.name, self.lease, self.patience = agent, peer, peer, lease, patience
        self.slots, self.their_slots = range_of(slots), range_of(their_slots)
        self.page, self.their_progress = range_of(page), range_of(their_progress)
        self.seen = <RemoteProgress *>self.page.address

    def __dealloc__(self):
        if self.agent is not None:
            self.agent.concluded(0, &self.reading)
            self.agent.concluded(0, &self.writing)

    def is_under_way(self):
        """Whether NIXL may still use our memory, after a move that broke off."""
        with nogil:
            self.agent.poll(&self.reading)
            self.agent.poll(&self.writing)
        return self.reading != NULL or self.writing != NULL

    cdef bint fetch(self, uint32_t piece, size_t offset, size_t size, const uint32_t *stopped) noexcept nogil:
        """Wait for the piece with this number, and read it. False if that failed or was stopped."""
        cdef double since = now()
        while not self.has_looked or self.seen.filled == piece:
            if self.has_looked:
                pause_after(since, 16)
            if not self.look(stopped):
                return False
        if size and not self.read(part_of(self.slots, offset, size), part_of(self.their_slots, offset, size), stopped):
            return False
        if not (self.look(stopped) and self.finish(&self.writing, stopped)):
            return False
        (<uint32_t *>(self.seen + 1))[0] = piece + 1
        return self.started(
            self.agent.post(
                NIXL_WRITE,
                part_of(self.page, sizeof(RemoteProgress), sizeof(uint32_t)),
                part_of(self.their_progress, sizeof(uint32_t), sizeof(uint32_t)),
                self.name,
                &self.writing,
            )
        )

    cdef bint look(self, const uint32_t *stopped) noexcept nogil:
        cdef size_t size = sizeof(RemoteProgress)
        self.seen.lease = 0
        if not self.read(part_of(self.page, 0, size), part_of(self.their_progress, 0, size), stopped):
            return False
        self.has_looked, self.lease_ended = True, self.seen.lease != self.lease
        return not self.lease_ended

    cdef bint read(self, NixlRange ours, NixlRange theirs, const uint32_t *stopped) noexcept nogil:
        if load_count(stopped) or not self.started(self.agent.post(NIXL_READ, ours, theirs, self.name, &self.reading)):
            return False
        return self.finish(&self.reading, stopped)

    cdef bint started(self, int status) noexcept nogil:
        if status < 0:
            self.status = status
        return status >= 0

    cdef bint finish(self, void **request, const uint32_t *stopped) noexcept nogil:
        cdef double since = now()
        while self.started(self.agent.poll(request)):
            if request[0] == NULL:
                return True
            if load_count(stopped) or not self.started(NIXL_OVERDUE if now() - since > self.patience else 0):
                break
            pause_after(since, 16)
        return False


cdef void pause_after(double since, double share) noexcept nogil:
    """NIXL tells of no completion. The longer a wait has taken, the less often it is looked at."""
    cdef timespec pause = timespec(0, <long>(1e9 * min(0.00002 + (now() - since) / share, 0.1)))
    nanosleep(&pause, NULL)
