# The common path of pickling a message. _wire/objects.py has the pickler, and what it does with rarer objects.

cdef enum:
    SPARE_PICKLERS = 16
    # A new pickler costs as much as a small message. One whose memo has grown is slow to clear.
    SMALL_PICKLE = 4096

cdef object get_referents = gc.get_referents


@cython.final
cdef class Encoded:
    """A pickled value. `buffers` are views of the value's own memory, and keep that memory alive."""

    cdef readonly list pieces, buffers, references, device_tensors
    cdef public object export  # autograd's record of the tensors that stay attached
    cdef Py_ssize_t inlined  # bytes of tensors in the pickle, up to INLINE_PER_MESSAGE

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
    cdef bint maps_cpu

    def __cinit__(self):
        self.pieces, self.buffers, self.views = [], [], {}

    def write(self, piece):
        """Take the pickler's output. A large bytearray comes as itself, and could be resized, so it is copied."""
        self.pieces.append(bytes(piece) if type(piece) is bytearray else piece)


@cython.binding(True)
def reducer_override(pickler, obj):
    """A pickler's method of this name. It has a `packing`, and `reduce_other` for what is not done here."""
    cdef Packing packing
    if type(obj) is Tensor:
        packing = pickler.packing
        if not packing.maps_cpu and is_ordinary(obj):
            address = obj.data_ptr()
            if packing.views.setdefault(address, obj) is obj:
                return reduce_host_tensor(obj, address, None, packing.encoded)
    elif obj is rebuild:
        return "rebuild_host_tensor"  # a name, which pickle would come to only after several searches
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
        cdef Encoded encoded = Encoded()
        if not depth and encode_plain(value, recipient, encoded):  # a part of an exception is a bare pickle
            return encoded
        pickler = self.spare.pop() if self.spare else self.new_pickler()
        try:
            dump(pickler, value, encoded, recipient, depth, attach, message)
        except Exception as error:
            pickler, encoded = pickler.second_try(error), Encoded()
            if pickler is None:
                raise
            dump(pickler, value, encoded, recipient, depth, attach, message)
        if len(encoded.pieces) == 1 and len(encoded.pieces[0]) < SMALL_PICKLE + encoded.inlined and pickler.reusable:
            self.recycle(pickler)
        return encoded

    cdef recycle(self, pickler):
        cdef Packing packing = pickler.packing
        packing.encoded = packing.recipient = packing.attach = packing.message = None
        del packing.pieces[:], packing.buffers[:]
        packing.views.clear()
        # `clear_memo` frees entries while the collector can still reach them, and so would crash it.
        entries = get_referents(pickler)
        pickler.clear_memo()
        del entries
        if len(self.spare) < SPARE_PICKLERS:
            self.spare.append(pickler)


cdef dump(pickler, value, Encoded encoded, recipient, int depth, attach, message):
    cdef Packing packing = pickler.packing
    packing.encoded, packing.recipient, packing.maps_cpu = encoded, recipient, recipient.maps_cpu
    packing.depth, packing.attach, packing.message = depth, attach, message
    pickler.dump(value)
    encoded.pieces += packing.pieces
    if len(packing.buffers) > len(encoded.buffers):  # not only tensors have lent their memory
        views = iter(encoded.buffers)
        encoded.buffers = [next(views) if each is NEXT_VIEW else each.raw() for each in packing.buffers]
