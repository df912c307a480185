# Messages as a byte stream: the receiver's side. These bytes come from the network, so sizes are checked
# before any memory is taken for them, and tests run this under AddressSanitizer.

cdef enum:
    INBOX_BYTES = 128 << 10
    READ_AHEAD = 20 << 10  # what is read past an envelope may be a part's, and is then copied once more
    ENVELOPE_LIMIT = 64 << 20

MAX_ENVELOPE_BYTES = ENVELOPE_LIMIT

cdef object parse_envelope = Envelope.FromString

# Address space that is given up while a long envelope is read, so that there is room even at the process's
# limit. Unlike its parts, an envelope cannot be left out: it says whose call this is, and counts references.
cdef object envelope_room = None


cdef keep_envelope_room():
    global envelope_room
    if envelope_room is None:
        try:
            envelope_room = mmap.mmap(-1, ENVELOPE_LIMIT, mmap.MAP_PRIVATE)
        except (OSError, MemoryError):
            pass


cdef use_envelope_room():
    global envelope_room
    envelope_room = None


class FramingError(Exception):
    """The peer sent bytes that are no frame."""


@cython.final
cdef class Assembly:
    """The parts of a message whose pieces are arriving."""

    cdef list part_sizes
    cdef object parts, unfilled, missing

    def __cinit__(self, list part_sizes, list regions):
        """`regions` is None if there is no memory for them."""
        self.part_sizes, self.missing = part_sizes, sum(part_sizes)
        self.parts = LostParts(self.missing, False) if regions is None else split_regions(part_sizes, regions)
        self.unfilled = deque(regions or ())

    cdef list next_spaces(self, size):
        """Where the next `size` bytes belong. Nowhere, if the parts are lost."""
        cdef list spaces = []
        if size > self.missing:
            raise FramingError("more pieces than its message has room for")
        self.missing -= size
        while size and self.unfilled:
            region = self.unfilled.popleft()
            if len(region) > size:
                self.unfilled.appendleft(region[size:])
                region = region[:size]
            spaces.append(region)
            size -= len(region)
        return spaces


@cython.final
cdef class FrameReader:
    """The parser of one stream. Put bytes into `space()`, then call `advance`. Regions are received in place."""

    cdef object deliver, allocate, open_shared
    cdef uint64_t max_message_bytes
    cdef bytearray inbox
    cdef char *inbox_bytes
    cdef Py_ssize_t start, end  # of what is in the inbox and has not been read
    cdef object unfilled  # the views that the next bytes belong in
    cdef Py_ssize_t filled  # of the first of them
    cdef uint64_t unwanted  # how many of the next bytes belong to parts for which there is no memory
    cdef object long_envelope, envelope  # what they are, or what they are the parts of
    cdef list parts
    cdef dict assemblies

    def __cinit__(self, deliver, allocate, uint64_t max_message_bytes, open_shared=None):
        self.deliver, self.allocate, self.open_shared = deliver, allocate, open_shared
        self.max_message_bytes = max_message_bytes
        self.inbox = bytearray(INBOX_BYTES)
        self.inbox_bytes = self.inbox
        self.unfilled = deque()
        self.assemblies = {}
        keep_envelope_room()

    def space(self):
        return self.unfilled[0][self.filled :] if self.unfilled else memoryview(self.inbox)[self.end :][:READ_AHEAD]

    cdef Py_ssize_t find_space(self, char **place) except -1:
        """The place and size of the room for the next bytes. It is never empty, and lasts until `advance`."""
        cdef Py_buffer *view
        if not self.unfilled:
            place[0] = self.inbox_bytes + self.end
            return INBOX_BYTES - self.end if self.unwanted else min(INBOX_BYTES - self.end, <Py_ssize_t>READ_AHEAD)
        first = self.unfilled[0]
        view = PyMemoryView_GET_BUFFER(first)
        place[0] = <char *>view.buf + self.filled
        return view.len - self.filled

    cpdef advance(self, Py_ssize_t count):
        cdef char *place
        if not 0 <= count <= self.find_space(&place):
            raise ValueError("more bytes than there was space for")
        if self.unfilled:
            self.mark_filled(count)
        else:
            self.end += count
        while self.start < self.end:
            if self.unfilled:
                self.fill_from_inbox()
            elif self.unwanted:
                count = min(self.unwanted, <uint64_t>(self.end - self.start))
                self.start += count
                self.unwanted -= count
            elif not self.read_envelope():
                break
        if self.start:
            memmove(self.inbox_bytes, self.inbox_bytes + self.start, self.end - self.start)
            self.start, self.end = 0, self.end - self.start

    def feed(self, data):
        cdef Py_buffer source
        cdef char *place
        cdef Py_ssize_t count, offset = 0
        PyObject_GetBuffer(data, &source, PyBUF_SIMPLE)
        try:
            while offset < source.len:
                count = min(self.find_space(&place), source.len - offset)
                memcpy(place, <char *>source.buf + offset, count)
                offset += count
                self.advance(count)
        finally:
            PyBuffer_Release(&source)

    cdef fill_from_inbox(self):
        cdef char *place
        cdef Py_ssize_t count = min(self.find_space(&place), self.end - self.start)
        memcpy(place, self.inbox_bytes + self.start, count)
        self.start += count
        self.mark_filled(count)

    cdef mark_filled(self, Py_ssize_t count):
        self.filled += count
        if self.filled < len(self.unfilled[0]):
            return
        self.filled = 0
        self.unfilled.popleft()
        if self.unfilled:
            return
        if self.long_envelope is not None:
            data, self.long_envelope = self.long_envelope, None
            use_envelope_room()  # another lane may have taken it back
            self.open(data)
            keep_envelope_room()
        elif self.envelope is not None:
            envelope, parts, self.envelope, self.parts = self.envelope, self.parts, None, None
            self.deliver(envelope, parts)

    cdef bint read_envelope(self) except -1:
        """Read the next envelope. False if more of it must come into the inbox first."""
        cdef const uint8_t *first = <uint8_t *>self.inbox_bytes + self.start
        cdef Py_ssize_t size, available = self.end - self.start - LENGTH_BYTES
        if available < 0:
            return False
        size = first[0] | first[1] << 8 | first[2] << 16 | <Py_ssize_t>first[3] << 24
        if size <= available:
            self.start += LENGTH_BYTES + size
            self.open(PyBytes_FromStringAndSize(<char *>first + LENGTH_BYTES, size))
            return True
        if size > ENVELOPE_LIMIT:
            raise FramingError(f"an envelope of {size} bytes")
        if LENGTH_BYTES + size <= INBOX_BYTES:
            return False
        self.start += LENGTH_BYTES
        use_envelope_room()
        self.long_envelope = self.new_region(size)
        self.unfilled.append(self.long_envelope)
        return True

    cdef open(self, data):
        try:
            envelope = parse_envelope(data)
        except DecodeError:
            raise FramingError("an envelope that does not parse") from None
        announced = envelope.part_sizes
        if not announced:
            self.deliver(envelope, ())
            return
        cdef list sizes, regions, part_sizes = announced[:]
        if envelope.abandoned:
            self.region_sizes(part_sizes)
            self.assemblies.pop(envelope.pieces_id, None)
            self.deliver(envelope, LostParts(sum(part_sizes), True))
            return
        if envelope.pieces_id:
            self.assemble(envelope, part_sizes)
            return
        sizes = self.region_sizes(part_sizes)
        offsets = envelope.shared_offsets
        if not offsets:
            regions = self.new_regions(sizes)
            if regions is None:
                self.unwanted = sum(sizes)
                self.deliver(envelope, LostParts(self.unwanted, False))
                return
            self.unfilled.extend(regions)
        elif self.open_shared is not None and len(offsets) == len(sizes):
            regions = list(map(self.open_shared, offsets, sizes))
        else:
            raise FramingError("shared-memory offsets that match no parts")
        parts = split_regions(part_sizes, regions)
        if self.unfilled:
            self.envelope, self.parts = envelope, parts
        else:
            self.deliver(envelope, parts)

    cdef list region_sizes(self, list part_sizes):
        cdef list sizes = []
        cdef uint64_t size, small = 0, room = self.max_message_bytes
        for size in part_sizes:
            if size > room:
                raise FramingError(f"a message of {sum(part_sizes)} bytes, which is over max_message_bytes")
            room -= size
            if size < LARGE:
                small += size
            else:
                sizes.append(size)
        return [small, *sizes] if small else sizes

    cdef list new_regions(self, list sizes):
        """A buffer for each size, or None if there is no memory for them all."""
        keep_envelope_room()
        try:
            return [self.new_region(size) for size in sizes]
        except MemoryError:
            return None

    cdef new_region(self, Py_ssize_t size):
        region = memoryview(self.allocate(size)).cast("B")  # which refuses what is not one run of bytes
        if len(region) != size or region.readonly:
            raise ValueError("the allocator gave memory that cannot be used")
        return region

    cdef assemble(self, envelope, list part_sizes):
        cdef Assembly assembly
        cdef list announced = envelope.piece.part_sizes[:]
        if announced:
            regions = self.new_regions(self.region_sizes(announced))
            self.assemblies[envelope.pieces_id] = Assembly(announced, regions)
        assembly = self.assemblies.get(envelope.pieces_id)
        if assembly is None:
            raise FramingError("a piece of no message")
        if envelope.HasField("piece"):
            self.unfilled.extend(assembly.next_spaces(sum(part_sizes)))
            if not self.unfilled:
                self.unwanted = sum(part_sizes)
        elif assembly.missing or assembly.part_sizes != part_sizes:
            raise FramingError("a message that its pieces do not match")
        else:
            del self.assemblies[envelope.pieces_id]
            self.deliver(envelope, assembly.parts)
