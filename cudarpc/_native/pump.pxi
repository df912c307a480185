# The loop that copies device bytes into a ring of slots, or out of it, piece by piece and without the GIL.

cdef extern from * nogil:
    """
    #include <linux/futex.h>
    #include <sys/syscall.h>
    #define load_count(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define store_count(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #define sleep_while(place, value, limit) syscall(SYS_futex, place, FUTEX_WAIT, value, limit, NULL, 0)
    #define wake_sleeper(place) syscall(SYS_futex, place, FUTEX_WAKE, 1, NULL, NULL, 0)
    """
    uint32_t load_count(const uint32_t *place)
    void store_count(uint32_t *place, uint32_t value)
    long sleep_while(uint32_t *place, uint32_t value, const timespec *limit)
    long wake_sleeper(uint32_t *place)

cdef enum:
    PUMP_SLOTS = 4  # a power of two, so that the counts may wrap round
    PUMP_IN_FLIGHT = 2  # the device starts one copy while the host hears of the one before
    INFER_DIRECTION = 4  # cudaMemcpyDefault

# cudaMemcpyAsync, cudaEventRecord and cudaEventSynchronize.
ctypedef int (*CopyCall)(void *, const void *, size_t, int, void *) noexcept nogil
ctypedef int (*RecordCall)(void *, void *) noexcept nogil
ctypedef int (*SynchronizeCall)(void *) noexcept nogil

cdef struct RingProgress:
    uint32_t filled, emptied  # how many pieces, ever
    uint32_t failure  # the sender's first error

cdef struct DeviceRun:
    char *address
    size_t size

cdef struct PumpJob:
    DeviceRun *run
    size_t size
    void *stream
    void *events[PUMP_IN_FLIGHT]


@cython.final
cdef class Pump:
    """One end of a ring of four slots. One thread at a time calls `move`.

    Both ends move the same sizes in the same order. Each counts a piece in `progress`, which starts as
    zeros, when the host has seen its copy finish. So no device stream ever waits for another process.
    If the ring `is_remote`, its receiver has slots and a progress of its own, which a `RemoteRing` fills.
    """

    cdef object memory
    cdef RingProgress *progress
    cdef uint32_t *ours
    cdef uint32_t *theirs
    cdef char *slots
    cdef size_t slot_bytes
    cdef bint sends, is_remote
    cdef uint32_t stopped
    cdef CopyCall copy
    cdef RecordCall record
    cdef SynchronizeCall synchronize

    def __init__(self, slots, memoryview progress not None, bint sends, bint is_remote, calls):
        """`slots` is a tensor of bytes. `calls` are the addresses of the three functions above."""
        if progress.readonly or <size_t>progress.nbytes < sizeof(RingProgress):
            raise ValueError("a ring's progress needs more memory, which can be written")
        self.memory, self.sends, self.is_remote = (slots, progress), sends, is_remote
        self.slots, self.slot_bytes = <char *><uintptr_t>slots.data_ptr(), slots.nbytes // PUMP_SLOTS
        self.progress = <RingProgress *>PyMemoryView_GET_BUFFER(progress).buf
        self.ours = &self.progress.filled if sends else &self.progress.emptied
        self.theirs = &self.progress.emptied if sends else &self.progress.filled
        self.copy, self.record = <CopyCall><uintptr_t>calls[0], <RecordCall><uintptr_t>calls[1]
        self.synchronize = <SynchronizeCall><uintptr_t>calls[2]

    def move(self, size_t size, list runs not None, uintptr_t stream, events, RemoteRing remote):
        """Move `size` bytes from or into the tensors `runs`, or with none only let them pass.

        Returns CUDA's error or 0, or None if it broke off. `stream` and the two `events` are handles.
        """
        cdef PumpJob job
        cdef DeviceRun *first = <DeviceRun *>malloc((len(runs) + 1) * sizeof(DeviceRun))
        cdef size_t index, total = 0
        cdef int error = 0
        cdef bint whole
        if first == NULL:
            raise MemoryError
        try:
            job.run, job.size, job.stream = first if runs else NULL, size, <void *>stream
            for index, run in enumerate(runs):
                first[index] = DeviceRun(<char *><uintptr_t>run.data_ptr(), run.nbytes)
                total += first[index].size
            if runs:
                if total != size:
                    raise ValueError(f"tensors of {total} bytes for a move of {size}")
                for index in range(<size_t>PUMP_IN_FLIGHT):
                    job.events[index] = <void *><uintptr_t>events[index]
            with nogil:
                whole = self.run_job(&job, remote, &error)
        finally:
            free(first)
        return error if whole or error else None

    def senders_error(self):
        return load_count(&self.progress.failure)

    def in_use(self):
        return load_count(self.ours) != load_count(self.theirs)

    def stop(self):
        store_count(&self.stopped, 1)
        wake_sleeper(self.theirs)

    cdef bint run_job(self, PumpJob *job, RemoteRing remote, int *error) noexcept nogil:
        """False if it broke off. After an error it copies no more, but keeps step with the other end."""
        cdef size_t pieces = (job.size + self.slot_bytes - 1) // self.slot_bytes, begun = 0, ended = 0
        cdef uint32_t first = load_count(self.ours), seen
        cdef int outcome
        cdef double since = 0
        cdef timespec limit = timespec(0, 100_000_000)  # `stop` may come just before the sleep
        while ended < pieces:
            seen = load_count(self.theirs)
            if begun < pieces and begun - ended < PUMP_IN_FLIGHT and self.may_begin(first + begun, seen):
                if job.run != NULL:
                    if not error[0]:
                        error[0] = self.copy_piece(job, first + begun, job.size - begun * self.slot_bytes)
                    outcome = self.record(job.events[begun % PUMP_IN_FLIGHT], job.stream)
                    error[0] = error[0] or outcome
                begun += 1
                since = 0
            elif remote is not None and <uint32_t>(seen - first) < min(pieces, ended + PUMP_SLOTS):
                if not self.fetch(job, remote, seen, job.size - <uint32_t>(seen - first) * self.slot_bytes):
                    if job.run != NULL and ended < begun:  # the copies so far still write to the tensors
                        self.synchronize(job.events[(begun - 1) % PUMP_IN_FLIGHT])
                    return False
            elif ended < begun:
                if job.run != NULL:
                    outcome = self.synchronize(job.events[ended % PUMP_IN_FLIGHT])
                    error[0] = error[0] or outcome
                if error[0] and self.sends:
                    store_count(&self.progress.failure, error[0])
                ended += 1
                store_count(self.ours, first + ended)
                wake_sleeper(self.ours)
            elif load_count(&self.stopped):
                return False
            elif self.is_remote:  # a write by NIXL wakes nobody
                since = since or now()
                pause_after(since, 2)
            else:
                sleep_while(self.theirs, seen, &limit)
        if remote is not None:
            remote.finish(&remote.writing, &self.stopped)
        return True

    cdef bint fetch(self, PumpJob *job, RemoteRing remote, uint32_t piece, size_t left) noexcept nogil:
        cdef size_t size = min(left, self.slot_bytes) if job.run != NULL else 0
        if not remote.fetch(piece, piece % PUMP_SLOTS * self.slot_bytes, size, &self.stopped):
            return False
        store_count(&self.progress.failure, remote.seen.failure)
        store_count(self.theirs, piece + 1)
        return True

    cdef inline bint may_begin(self, uint32_t piece, uint32_t seen) noexcept nogil:
        """A receiver that is stopped still takes the pieces that are there."""
        if self.sends:
            return <uint32_t>(piece - seen) < PUMP_SLOTS and not load_count(&self.stopped)
        return piece != seen

    cdef int copy_piece(self, PumpJob *job, uint32_t piece, size_t left) noexcept nogil:
        cdef char *place = self.slots + piece % PUMP_SLOTS * self.slot_bytes
        cdef size_t count
        cdef int error = 0
        left = min(left, self.slot_bytes)
        while left and not error:
            while not job.run.size:
                job.run += 1
            count = min(left, job.run.size)
            if self.sends:
                error = self.copy(place, job.run.address, count, INFER_DIRECTION, job.stream)
            else:
                error = self.copy(job.run.address, place, count, INFER_DIRECTION, job.stream)
            place += count
            left -= count
            job.run.address += count
            job.run.size -= count
        return error
