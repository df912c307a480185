# Plain values, which most calls have: a small tree of tuples, lists and dicts, over atoms and dense CPU tensors.
#
# They name no class or function, so they need no pickler, and opening one runs none of the user's code. A payload
# is PLAIN, the table of its tensors, and the tree. Each node is one of the tags below, and what that tag needs.

cdef enum:
    PLAIN_FORM = 0x50  # no pickle of protocol 5 begins with it
    # These bound the work that is lost on a value which turns out not to be plain, and end the walk of a cycle.
    MOST_PLAIN_BYTES = 24 << 10
    MOST_LEVELS = 8

cdef enum:
    NONE_NODE, FALSE_NODE, TRUE_NODE
    INT_NODE  # a number, whose lowest bit says to invert the others
    FLOAT_NODE  # 8 bytes
    STR_NODE, BYTES_NODE  # a length and the bytes
    TENSOR_NODE  # the number of its entry
    TUPLE_NODE, LIST_NODE, DICT_NODE  # the items, or keys and values in turn, up to an END_NODE
    END_NODE

PLAIN = bytes([PLAIN_FORM])
cdef object END = object()


@cython.final
cdef class PlainWriter:
    """Writes a tree. A method returns False as soon as the value turns out not to be plain."""

    cdef Output output
    cdef list tensors
    cdef set seen

    cdef bint write(self, value, int depth) except -1:
        cdef Output output = self.output
        cdef int overflow
        cdef int64_t integer
        cdef double real
        kind = type(value)
        if value is None or kind is bool:
            output.tag(NONE_NODE if value is None else TRUE_NODE if value is True else FALSE_NODE)
        elif kind is int:
            integer = PyLong_AsLongLongAndOverflow(value, &overflow)
            if overflow:
                return False
            output.tag(INT_NODE)
            output.number(<uint64_t>integer << 1 if integer >= 0 else <uint64_t>~integer << 1 | 1)
        elif kind is float:
            real = value
            output.tag(FLOAT_NODE)
            memcpy(output.extend(8), &real, 8)
        elif kind is str or kind is bytes:
            if len(value) > MOST_PLAIN_BYTES:
                return False
            data = value if kind is bytes else PyUnicode_AsEncodedString(value, "utf-8", "surrogatepass")
            output.tag(BYTES_NODE if kind is bytes else STR_NODE)
            output.text(PyBytes_AS_STRING(data), len(<bytes>data))
        elif kind is Tensor or kind is Parameter:
            if not (is_ordinary(value) and self.is_new(value)):
                return False
            output.tag(TENSOR_NODE)
            output.number(len(self.tensors))
            self.tensors.append(value)
        elif not (kind is tuple or kind is list or kind is dict) or not self.write_items(value, depth):
            return False
        return output.size <= MOST_PLAIN_BYTES

    cdef bint write_items(self, value, int depth) except -1:
        if depth == MOST_LEVELS or 2 * len(value) > MOST_PLAIN_BYTES or (depth and not self.is_new(value)):
            return False
        if type(value) is dict:
            self.output.tag(DICT_NODE)
            for key, item in (<dict>value).items():
                if not (self.write(key, depth + 1) and self.write(item, depth + 1)):
                    return False
        else:
            self.output.tag(LIST_NODE if type(value) is list else TUPLE_NODE)
            for item in value:
                if not self.write(item, depth + 1):
                    return False
        self.output.tag(END_NODE)
        return True

    cdef bint is_new(self, value) except -1:
        """What comes twice would arrive as two objects."""
        if self.seen is None:
            self.seen = set()
        cdef Py_ssize_t before = len(self.seen)
        self.seen.add(<uintptr_t><PyObject *>value)
        return len(self.seen) > before or (type(value) is tuple and not value)


cpdef Encoded encode_plain(value, recipient, attach=None, message=None):
    """None if the value is not plain."""
    cdef PlainWriter writer = PlainWriter.__new__(PlainWriter)
    writer.output, writer.tensors = Output.__new__(Output), []
    if not writer.write(value, 0) or (writer.tensors and recipient.maps_cpu):
        return None
    cdef Encoded encoded = Encoded.__new__(Encoded)
    cdef TableWriter table = begin_table(PLAIN_FORM, attach, message, encoded)
    for tensor in writer.tensors:
        if table.add(tensor, tensor.requires_grad) < 0:
            return None
    encoded.pieces.append(table.followed_by(writer.output.start, writer.output.size))
    encoded.buffers = table.parts
    return encoded


cpdef decode_plain(payload, parts):
    cdef Input unread = input_of(payload)
    unread.tag()
    value = read_node(unread, read_table(unread, iter(parts)), 0)
    if value is END or unread.position != unread.view.len:
        raise ValueError("a plain value does not end where its payload does")
    return value


cdef read_node(Input payload, list tensors, int depth):
    cdef uint64_t number
    cdef double real
    cdef int tag = payload.tag()
    if tag <= TRUE_NODE:
        return None if tag == NONE_NODE else tag == TRUE_NODE
    if tag == INT_NODE:
        number = payload.number()
        return ~<int64_t>(number >> 1) if number & 1 else <int64_t>(number >> 1)
    if tag == FLOAT_NODE:
        memcpy(&real, payload.take(8), 8)
        return real
    if tag == STR_NODE:
        number = payload.number()
        return PyUnicode_DecodeUTF8(payload.take(number), number, "surrogatepass")
    if tag == BYTES_NODE:
        return payload.text()
    if tag == TENSOR_NODE:
        return tensors[payload.number()]
    if tag == END_NODE:
        return END
    if tag > END_NODE or depth == MOST_LEVELS:
        raise ValueError("a plain value has an unknown tag, or is nested too deeply")
    items = {} if tag == DICT_NODE else []
    while (item := read_node(payload, tensors, depth + 1)) is not END:
        if tag != DICT_NODE:
            (<list>items).append(item)
            continue
        (<dict>items)[item] = value = read_node(payload, tensors, depth + 1)
        if value is END:
            raise ValueError("a plain dict has a key with no value")
    return tuple(items) if tag == TUPLE_NODE else items
