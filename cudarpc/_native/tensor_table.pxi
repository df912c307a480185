# The table of a payload's dense CPU tensors. _wire/tensors.py peels every other kind of tensor down to these.
#
# An entry is a byte of the flags below and a number. With ALIAS that is the earlier entry whose memory it shares.
# Otherwise it is a layout's, and the description of a new layout follows. Then come the tensor's bytes, unless
# they are the message's next part. With REQUIRES_GRAD, its edge comes last.
# A zero byte ends the table, and the value that follows refers to the entries.

cdef enum:
    INLINE = 1
    IN_PART = 2
    ALIAS = 3
    WHERE = 3  # the bits of those three
    IS_PARAMETER = 4
    REQUIRES_GRAD = 8

cdef enum:
    INLINE_BYTES = 2 << 10  # up to this size, bytes cost less inside the table than as a part
    # A message that has no parts at all takes a shorter way, which is worth a few copies of this much.
    INLINE_PER_MESSAGE = 16 << 10


@cython.final
cdef class TableWriter:
    """Writes the entries. It keeps the tensors, so that no other can get the address of one."""

    cdef Output output
    cdef list tensors, parts
    cdef dict layout_numbers, entry_numbers
    cdef Py_ssize_t inlined
    cdef object attach, message, encoded  # autograd's hook, if any, and its arguments

    cdef Py_ssize_t add(self, tensor, bint requires_grad) except -2:
        """The number of a strided CPU tensor's new entry, or -1 if its bytes are not one run."""
        cdef Py_ssize_t number = self.add_bytes(tensor, requires_grad)
        if requires_grad and number >= 0:
            self.output.number(OWN_LEAF if self.attach is None else self.attach(self.message, self.encoded, tensor))
        return number

    cdef Py_ssize_t add_bytes(self, tensor, bint requires_grad) except -2:
        cdef DLTensor described
        dtype = tensor.dtype
        owner = describe_tensor(tensor, &described)
        cdef bytes description = description_of(&described, dtype)
        cdef Py_ssize_t size = layout_described(description).size
        if size < 0:
            return -1
        cdef int flags = IS_PARAMETER * (type(tensor) is Parameter) + REQUIRES_GRAD * requires_grad
        cdef Py_ssize_t number = len(self.tensors), new_layout = len(self.layout_numbers)
        cdef Py_ssize_t layout = self.layout_numbers.setdefault(description, new_layout)
        cdef uintptr_t address = <uintptr_t>described.data
        # At one address, each layout has another key. The first tensor there may have moved since.
        key = address + <uint64_t>layout * 0x9E3779B97F4A7C15ULL
        cdef Py_ssize_t first = self.entry_numbers.setdefault(key, number) if size else number
        self.tensors.append(owner)
        if first != number and self.tensors[first].data_ptr() == address:
            self.output.tag(flags | ALIAS)
            self.output.number(first)
            return number
        cdef bint is_inline = size <= INLINE_BYTES or (not self.parts and self.inlined + size <= INLINE_PER_MESSAGE)
        self.output.tag(flags | (INLINE if is_inline else IN_PART))
        self.output.number(layout)
        if layout == new_layout:
            self.output.text(PyBytes_AS_STRING(description), len(description))
        if not is_inline:
            self.parts.append(borrow(tensor.untyped_storage(), address, size))
        elif size:
            self.inlined += size
            copy_from(tensor.untyped_storage(), address, size, self.output.extend(size))
        return number

    cdef bytes followed_by(self, const char *data, Py_ssize_t size):
        self.output.tag(0)
        return self.output.followed_by(data, size)


cdef TableWriter begin_table(uint8_t form, attach, message, encoded):
    """`form` is the payload's first byte, which says what follows the table."""
    cdef TableWriter table = TableWriter.__new__(TableWriter)
    table.output = Output.__new__(Output)
    table.tensors, table.parts, table.layout_numbers, table.entry_numbers = [], [], {}, {}
    table.attach, table.message, table.encoded = attach, message, encoded
    table.output.tag(form)
    return table


cdef list read_table(Input payload, parts):
    """The tensors of the table that comes next. It takes their `parts` from that iterator."""
    cdef list tensors = [], known = []
    cdef uint64_t number
    cdef DenseLayout layout
    cdef int flags = payload.tag()
    while flags:
        number = payload.number()
        if flags & WHERE == ALIAS:
            tensor = tensors[number].detach()  # which shares the count of writes, so autograd notices any
        else:
            if number == <uint64_t>len(known):
                known.append(layout_described(payload.text()))
            layout = known[number]
            if layout.size < 0:
                raise ValueError("a tensor's strides are not dense")
            if flags & WHERE == INLINE:
                tensor = layout.copy_of(payload.take(layout.size))
            else:
                tensor = tensor_in(next(parts, b""), layout)
        if flags & IS_PARAMETER:
            tensor = _torch.make_subclass(Parameter, tensor, False)
        if flags & REQUIRES_GRAD:
            tensor = arrive(tensor, payload.number())
        tensors.append(tensor)
        flags = payload.tag()
    return tensors


cdef tensor_in(part, DenseLayout layout):
    cdef Input data = input_of(part)
    if data.view.len != layout.size:
        raise ValueError(f"a tensor of {layout.size} bytes came with {data.view.len}")
    return layout.over(part) if layout.size >= LARGE else layout.copy_of(<char *>data.view.buf)


def open_table(payload, parts):
    """The tensors of a payload whose pickle follows a table, and where that pickle begins."""
    cdef Input unread = input_of(payload)
    unread.tag()
    return read_table(unread, iter(parts)), unread.position


def received_tensor(number):
    """Stands in a pickle for an entry of the table. The unpickler of messages puts its own in its place."""
    raise RuntimeError("this pickle is a part of a message, and cannot be opened without the rest")
