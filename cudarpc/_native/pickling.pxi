# The common path of pickling a message. _wire/objects.py has the pickler, and what it does with rarer objects.

cdef enum:
    SPARE_PICKLERS = 16
    # A new pickler costs as much as a small message. One whose memo has grown is slow to clear.
    SMALL_PICKLE = 4096
    TABLE_FORM = 0x54  # the first byte of a payload whose pickle follows a table of tensors

TABLE = bytes([TABLE_FORM])

cdef object get_referents = gc.get_referents, entry_of_table = received_tensor


@cython.final
cdef class Encoded:
    """A pickled value. `buffers` are views of the value's own memory, and keep that memory alive."""

    cdef readonly list pieces, buffers, references, device_tensors
    cdef public object export  # autograd's record of the tensors that stay attached

    def __cinit__(self):
        self.pieces, self.buffers, self.references, self.device_tensors = [], [], [], []


@cython.final
cdef class Packing:
    """What a pickler knows of the message that it is writing."""

    cdef readonly Encoded encoded
    cdef readonly object recipient, attach, message
    cdef readonly int depth
    cdef readonly dict views
    cdef readonly list pieces, buffers  # to which the pickler writes
    cdef TableWriter table  # None until the first tensor
    cdef bint maps_cpu

    def __cinit__(self):
        self.pieces, self.buffers, self.views = [], [], {}

    def write(self, piece):
        """Take the pickler's output. A large bytearray comes as itself, and could be resized, so it is copied."""
        self.pieces.append(bytes(piece) if type(piece) is bytearray else piece)

    cpdef tuple reduce_dense(self, tensor, bint requires_grad=False):
        """Put a strided CPU tensor in the table. None if its bytes are not one run."""
        if self.table is None:
            self.table = begin_table(TABLE_FORM, self.attach, self.message, self.encoded)
        cdef Py_ssize_t number = self.table.add(tensor, requires_grad)
        return None if number < 0 else (entry_of_table, (number,))


@cython.binding(True)
def reducer_override(pickler, obj):
    """A pickler's method of this name. It has a `packing`, and `reduce_other` for what is not done here."""
    cdef Packing packing
    if type(obj) is Tensor or type(obj) is Parameter:
        packing = pickler.packing
        if not packing.maps_cpu and is_ordinary(obj):
            reduction = packing.reduce_dense(obj, obj.requires_grad)
            if reduction is not None:
                return reduction
    elif obj is entry_of_table:
        return "received_tensor"  # a name, which pickle would come to only after several searches
    return pickler.reduce_other(obj)


@cython.final
cdef class Encoder:
    """Pickles values with the picklers that `new_pickler` makes, and keeps a few of them for next time."""

    cdef object new_pickler
    cdef list spare

    def __cinit__(self, new_pickler):
        self.new_pickler, self.spare = new_pickler, []

    cpdef Encoded encode(self, value, recipient, int depth=0, attach=None, message=None):
        """`depth` counts the exceptions that `value` is a part of."""
        cdef Encoded encoded = encode_plain(value, recipient, attach, message)
        if encoded is not None:
            return encoded
        pickler = self.spare.pop() if self.spare else self.new_pickler()
        try:
            encoded = dump(pickler, value, recipient, depth, attach, message)
        except Exception as error:
            pickler = pickler.second_try(error)
            if pickler is None:
                raise
            encoded = dump(pickler, value, recipient, depth, attach, message)
        if total_size((<Packing>pickler.packing).pieces) < SMALL_PICKLE and pickler.reusable:
            self.recycle(pickler)
        return encoded

    cdef recycle(self, pickler):
        cdef Packing packing = pickler.packing
        packing.encoded = packing.table = packing.recipient = packing.attach = packing.message = None
        del packing.pieces[:], packing.buffers[:]
        packing.views.clear()
        # `clear_memo` frees entries while the collector can still reach them, and so would crash it.
        entries = get_referents(pickler)
        pickler.clear_memo()
        del entries
        if len(self.spare) < SPARE_PICKLERS:
            self.spare.append(pickler)


cdef Encoded dump(pickler, value, recipient, int depth, attach, message):
    cdef Packing packing = pickler.packing
    cdef Encoded encoded = Encoded()
    packing.encoded, packing.recipient, packing.maps_cpu = encoded, recipient, recipient.maps_cpu
    packing.depth, packing.attach, packing.message = depth, attach, message
    pickler.dump(value)
    encoded.pieces += packing.pieces
    if packing.table is not None:
        first = encoded.pieces[0]  # pickle begins with bytes of its own, and keeps large ones apart
        encoded.pieces[0] = packing.table.followed_by(<bytes?>first, len(first))
        encoded.buffers = packing.table.parts
    for buffer in packing.buffers:
        encoded.buffers.append(buffer.raw())
    return encoded
