# Plain values, which most calls have: a small tree of tuples, lists and dicts, over atoms and ordinary CPU tensors.
#
# They name no class or function, so pickle's own functions will do for them. A payload is PLAIN and the value's
# pickle, with a list for each tensor: an empty bytearray, its layout, and its bytes or None for the next buffer.

cdef enum:
    # These bound the work that is lost on a value which turns out not to be plain, and end the walk of a cycle.
    MOST_NODES = 2048
    MOST_LEVELS = 8
    TEXT_PER_NODE = 16
    MOST_ITEMS = 512  # a long list of numbers takes more time to walk than the walk saves

PLAIN = b"P"  # no pickle of protocol 5 begins with it
cdef object dumps = pickle.dumps, loads = pickle.loads
cdef object NOT_PLAIN = object()
cdef bytearray TENSOR_MARK = bytearray()  # a plain value has no bytearray of its own


@cython.final
cdef class Walk:
    """Copies a value with a list in place of each tensor, which holds that tensor for now."""

    cdef list places
    cdef set seen
    cdef Py_ssize_t nodes

    def __cinit__(self):
        self.places, self.seen = [], set()

    cdef copy(self, value, int depth):
        kind = type(value)
        self.nodes += 1 + (len(value) // TEXT_PER_NODE if kind is str or kind is bytes else 0)
        if self.nodes > MOST_NODES:
            return NOT_PLAIN
        if value is None or kind is str or kind is int or kind is bool or kind is float or kind is bytes:
            return value
        if kind is Tensor:
            self.places.append([TENSOR_MARK, value, None])
            return self.places[-1]
        if not (kind is tuple or kind is list or kind is dict) or depth == MOST_LEVELS or len(value) > MOST_ITEMS:
            return NOT_PLAIN
        if kind is tuple and not value:
            return value
        if <uintptr_t><PyObject *>value in self.seen:  # its copies would be two
            return NOT_PLAIN
        self.seen.add(<uintptr_t><PyObject *>value)
        if kind is dict:
            return self.copy_dict(value, depth + 1)
        cdef list items = []
        for item in value:
            item = self.copy(item, depth + 1)
            if item is NOT_PLAIN:
                return item
            items.append(item)
        return items if kind is list else tuple(items)

    cdef copy_dict(self, dict value, int depth):
        cdef dict entries = {}
        for key, item in value.items():
            if self.copy(key, MOST_LEVELS) is not key:  # which only an atom is
                return NOT_PLAIN
            entries[key] = item = self.copy(item, depth)
            if item is NOT_PLAIN:
                return item
        return entries


cdef bint encode_plain(value, recipient, Encoded encoded) except -1:
    """Encode a plain value into `encoded`. False, with nothing done, for any other value."""
    cdef Walk walk = Walk.__new__(Walk)
    cdef list place, addresses = []
    outline = walk.copy(value, 0)
    if outline is NOT_PLAIN or (walk.places and recipient.maps_cpu):
        return False
    for place in walk.places:
        if not is_ordinary(place[1]):
            return False
        addresses.append(place[1].data_ptr())
    if len(addresses) > 1 and len(set(addresses)) < len(addresses):  # they may be tied
        return False
    for index, place in enumerate(walk.places):
        description, data = reduce_host_tensor(place[1], addresses[index], None, encoded)[1]
        place[1], place[2] = description, None if data is NEXT_VIEW else data
    encoded.pieces.append(PLAIN + dumps(outline, 5))
    return True


def decode_plain(payload, buffers):
    return with_tensors(loads(payload[1:]), iter(buffers), 0)


cdef with_tensors(value, buffers, int depth):
    kind = type(value)
    if depth > MOST_LEVELS:
        raise ValueError("a plain value is nested too deeply")
    if kind is dict:
        return {key: with_tensors(item, buffers, depth + 1) for key, item in (<dict>value).items()}
    if kind is list and value and type(value[0]) is bytearray:
        return rebuild_host_tensor(value[1], next(buffers, b"") if value[2] is None else value[2])
    if kind is list or kind is tuple:
        items = [with_tensors(item, buffers, depth + 1) for item in value]
        return items if kind is list else tuple(items)
    return value
