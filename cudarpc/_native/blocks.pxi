# The common path of lending blocks of memory, which agent/_transport/pool.py and shared_memory.py explain.
#
# A large copy empties the processor's cache, so each line that runs after one costs several times its usual price.

cdef enum:
    POOLED_FROM = 64 << 10
    MOST_IDLE_BYTES = 1 << 30
    IDLE_SECONDS = 5
    COPY_AT_ONCE = 8 << 20
    RING_ENTRIES = 1 << 16
    RING_BYTES = 8 * RING_ENTRIES

cdef object capacity_for = functools.lru_cache(256)(size_class)
cdef Py_ssize_t PAGE_BYTES = mmap.PAGESIZE


cdef class Lender:
    """The owner of blocks."""

    cdef take_back(self, item):
        """Called on any thread, at any point of any code. So it must run no Python and take no lock."""


cdef Block lent_block(Lender lender, item, memory, Py_ssize_t offset, Py_ssize_t size):
    cdef Block block = Block.__new__(Block)
    PyObject_GetBuffer(memory, &block.memory, PyBUF_WRITABLE)
    block.lender, block.item, block.offset, block.size = lender, item, offset, size
    return block


@cython.final
@cython.no_gc  # so it outlives the finalizers of a cycle that holds it, which may still use its bytes
cdef class Block:
    """A buffer that goes back to its lender once every view of it is gone."""

    cdef object __weakref__
    cdef Lender lender
    cdef object item
    cdef Py_buffer memory
    cdef Py_ssize_t offset, size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, <char *>self.memory.buf + self.offset, self.size, False, flags)

    def __dealloc__(self):
        PyBuffer_Release(&self.memory)
        if self.lender is not None:
            self.lender.take_back(self.item)


@cython.final
cdef class IdleBlocks:
    """Blocks that wait for reuse, by their capacity."""

    cdef dict queues
    cdef Py_ssize_t room

    def __cinit__(self, Py_ssize_t room=MOST_IDLE_BYTES):
        self.queues, self.room = {}, room

    cdef bint put(self, Py_ssize_t capacity, item) except -1:
        """Keep `item`, unless too much is idle already."""
        if capacity > self.room:
            return False
        self.room -= capacity
        queue = self.queues.get(capacity)
        if queue is None:
            queue = self.queues.setdefault(capacity, deque())
        queue.append((item, now()))
        return True

    cdef take(self, Py_ssize_t capacity):
        queue = self.queues.get(capacity)
        if not queue:
            return None
        self.room += capacity
        return queue.pop()[0]  # the latest is the likeliest to be in a cache

    cdef list take_stale(self):
        """Each with its capacity."""
        cdef list stale = []
        cdef double cutoff = now() - IDLE_SECONDS
        for capacity, queue in self.queues.copy().items():
            while queue and queue[0][1] < cutoff:
                item = queue.popleft()[0]
                self.room += <Py_ssize_t>capacity
                stale.append((item, capacity))
        return stale


cdef class BufferPoolBase(Lender):
    """Private memory for receiving, and for holding what cannot be sent yet."""

    cdef IdleBlocks idle
    cdef readonly Py_ssize_t lent

    def __cinit__(self):
        self.idle = IdleBlocks()

    def _fresh_block(self, capacity, leave_headroom):
        """Supplied by the subclass: an `mmap`, or None if there is no room."""
        raise NotImplementedError

    def take(self, Py_ssize_t size, bint leave_headroom=False):
        """Raises MemoryError if there is no room, or with `leave_headroom` if little would be left."""
        if size < POOLED_FROM:
            return memoryview(bytearray(size))
        capacity = capacity_for(size)
        memory = self.idle.take(capacity) or self._fresh_block(capacity, leave_headroom)
        if memory is None:
            self.idle = IdleBlocks()  # which frees those of other sizes
            memory = self._fresh_block(capacity, leave_headroom)
            if memory is None:
                raise MemoryError(f"no room for a buffer of {format_size(size)}")
        block = lent_block(self, memory, memory, 0, size)
        self.lent += 1
        return memoryview(block)

    def trim(self):
        self.idle.take_stale()
        free_spare_memory()

    def clear(self):
        """Free what is idle, and whatever comes back later."""
        self.idle = IdleBlocks(0)
        free_spare_memory()

    cdef take_back(self, memory):
        self.lent -= 1
        self.idle.put(len(memory), memory)


cdef class SendArenaBase:
    """The sender's side of shared memory: it owns the file, and lends its blocks."""

    cdef readonly dict _lent  # the capacity at each offset
    cdef object view, without_pages
    cdef OffsetRing ring
    cdef IdleBlocks idle
    cdef Py_ssize_t unused_from, size

    def __init__(self, memory):
        self.view = memoryview(memory)
        self.ring, self.idle = OffsetRing(self.view[:RING_BYTES]), IdleBlocks()
        self._lent, self.without_pages = {}, {}
        self.unused_from, self.size = RING_BYTES, len(memory)

    def _free_pages(self, offset, capacity):
        """Supplied by the subclass."""
        raise NotImplementedError

    def store(self, list regions):
        """Copy each region into a block and return the offsets, or None if the arena is full."""
        cdef list offsets = []
        cdef Py_ssize_t offset, size, total = 0
        self.collect_returns()
        for region in regions:
            size = total_size(region)
            offset, total = self.reserve(size), total + size
            if not offset:
                for offset in offsets:
                    self.reclaim(offset)
                return None
            offsets.append(offset)
        for index, region in enumerate(regions):
            offset, size = offsets[index], total_size(region)
            for run in cut(region, COPY_AT_ONCE) if size > COPY_AT_ONCE else (region,):
                copy_into(self.view, run, offset, total >= UNCACHED_BYTES)
                offset += COPY_AT_ONCE
                if size > COPY_AT_ONCE:
                    yield_cpu()
        return offsets

    def lend(self, Py_ssize_t size):
        """The offset and the memory of a block for the sender to fill in place."""
        cdef Py_ssize_t offset = self.reserve(size)
        if not offset:
            raise MemoryError("the lane's shared memory is full")
        return offset, self.view[offset : offset + size]

    def trim(self):
        self.collect_returns()
        for offset, capacity in self.idle.take_stale():
            self.discard(offset, capacity)

    cdef Py_ssize_t reserve(self, Py_ssize_t size) except -1:
        """The offset of a block, or 0 if there is none."""
        cdef Py_ssize_t capacity = capacity_for(size)
        if len(self._lent) >= RING_ENTRIES:
            return 0
        offset = self.idle.take(capacity)
        if offset is None and self.without_pages.get(capacity):
            offset = self.without_pages[capacity].pop()
        if offset is None:
            if capacity > self.size - self.unused_from:
                return 0
            offset = self.unused_from
            self.unused_from += capacity
        self._lent[offset] = capacity
        return offset

    cdef collect_returns(self):
        while offset := self.ring.take():
            self.reclaim(offset)

    cdef reclaim(self, offset):
        capacity = self._lent.pop(offset, 0)
        if capacity and not self.idle.put(capacity, offset):
            self.discard(offset, capacity)

    cdef discard(self, offset, capacity):
        self._free_pages(offset, capacity)
        self.without_pages.setdefault(capacity, []).append(offset)


@cython.final
cdef class HeldBlock:
    """A block that the receiver has open. `holder` is a weak reference to its buffer."""

    cdef readonly object capacity, holder
    cdef readonly bint stays_shared
    cdef public bint private, refused


cdef class ReceiveArenaBase(Lender):
    """The receiver's side of shared memory: it wraps the blocks that messages name, and gives them back."""

    cdef readonly object _memory, _freed
    cdef readonly dict _held
    cdef readonly OffsetRing _ring
    cdef readonly int _pid
    cdef public bint _sender_gone

    def __init__(self, memory):
        self._memory, self._ring = memory, OffsetRing(memoryview(memory)[:RING_BYTES])
        self._held, self._freed, self._pid = {}, deque(), getpid()

    def _open(self, uint64_t offset, uint64_t size, bint stays_shared):
        cdef uint64_t end = len(self._memory)
        if not RING_BYTES <= offset <= end or size > end - offset or offset % PAGE_BYTES or offset in self._held:
            raise FramingError(f"a shared block at {offset} that cannot be")
        cdef HeldBlock held = HeldBlock.__new__(HeldBlock)
        block = lent_block(self, offset, self._memory, offset, size)
        held.capacity, held.holder, held.stays_shared = capacity_for(size), PyWeakref_NewRef(block, None), stays_shared
        self._held[offset] = held
        return memoryview(block)

    cdef take_back(self, offset):
        cdef HeldBlock held = self._held.get(offset)
        if held is None or held.private or self._sender_gone or getpid() != self._pid:
            self._freed.append(offset)  # for the subclass
        else:
            del self._held[offset]
            self._ring.put(offset)
