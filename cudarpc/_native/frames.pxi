# Messages as a byte stream: the sender's side.
#
# A frame is a little-endian uint32 length, an Envelope of that length, and the envelope's parts in "regions":
# all the small parts together, then each large part. A region is one block of memory on arrival.
#
# A large message sends its regions ahead, cut into frames of their own, so that it holds up no other.

cdef enum:
    LENGTH_BYTES = 4
    PIECE_BYTES = 1 << 20

cdef uint64_t last_pieces_id = 0


class LostParts(tuple):
    """Delivered in place of a message's parts, if its sender or its receiver had no memory for them.

    The envelope still arrives, so the message's credit and references are counted as those of any other.
    """

    size, by_sender = 0, False

    def __new__(cls, size, by_sender):
        parts = tuple.__new__(cls)
        parts.size, parts.by_sender = size, by_sender
        return parts

    def error(self):
        size = format_size(self.size)
        if self.by_sender:
            return MessageTooLargeError(f"the sending worker has no memory for a copy of its {size}")
        return MessageTooLargeError(f"the receiving worker has no memory for its {size}")


cpdef bytes head_of(envelope):
    cdef bytes data = envelope.SerializeToString()
    cdef Py_ssize_t size = len(data)
    cdef bytes head = PyBytes_FromStringAndSize(NULL, LENGTH_BYTES + size)
    cdef char *start = PyBytes_AS_STRING(head)
    cdef int index
    for index in range(LENGTH_BYTES):
        start[index] = <char>(size >> 8 * index)
    memcpy(start + LENGTH_BYTES, PyBytes_AS_STRING(data), size)
    return head


cpdef bytes abandon(envelope):
    """The frame that ends a message which has been laid out, in place of its frames that were not sent."""
    envelope.abandoned = True
    return head_of(envelope)


cpdef list lay_out(envelope, parts):
    """Note the parts' sizes in `envelope`, and group the parts into regions."""
    cdef list sizes = [], small = [], regions = []
    cdef Py_ssize_t size
    for part in parts:
        size = len(part)
        sizes.append(size)
        if size >= LARGE:
            regions.append([part])
        elif size:
            small.append(part)
    envelope.part_sizes.extend(sizes)
    if small:
        regions.insert(0, small)
    return regions


cpdef list frames_of(envelope, list regions):
    """The frames of a message that has been laid out."""
    global last_pieces_id
    cdef list buffers = [], frames = []
    for region in regions:
        buffers += region
    if total_size(buffers) <= 2 * PIECE_BYTES:
        return [[head_of(envelope), *buffers]]
    last_pieces_id += 1
    envelope.pieces_id = pieces_id = last_pieces_id
    piece = Piece(part_sizes=envelope.part_sizes)
    for run in cut(buffers, PIECE_BYTES):
        frames.append([head_of(Envelope(piece=piece, pieces_id=pieces_id, part_sizes=(total_size(run),))), *run])
        piece = Piece()
    frames.append([head_of(envelope)])
    return frames


cpdef list cut(buffers, Py_ssize_t size):
    """The bytes of `buffers` in runs of `size`, with the rest in the last."""
    cdef list runs = [], run = []
    cdef Py_ssize_t room = size
    for buffer in buffers:
        while len(buffer) >= room:
            view = memoryview(buffer)
            run.append(view[:room])
            runs.append(run)
            buffer, run, room = view[room:], [], size
        if len(buffer):
            run.append(buffer)
            room -= len(buffer)
    if run:
        runs.append(run)
    return runs


cpdef list split_regions(part_sizes, list regions):
    """The parts that `lay_out` grouped."""
    cdef list parts = []
    cdef Py_ssize_t size, offset = 0, next_large = 0
    for size in part_sizes:
        if 0 < size < LARGE:
            next_large = 1
            break
    small = regions[0] if next_large else memoryview(bytearray())
    for size in part_sizes:
        if size < LARGE:
            parts.append(small[offset : offset + size])
            offset += size
        else:
            parts.append(regions[next_large])
            next_large += 1
    return parts
