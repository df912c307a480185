# Who owns a CPU tensor's memory. We read it while another thread may resize the tensor, or free its storage.
#
# A reference to a storage does not keep its memory, and `resize_` frees that without the GIL. Torch's own
# copy-on-write would move a tensor that is merely written to, and is not safe between threads. So for as long
# as we read, we own the memory: the storage keeps its address, but loses the pointer that it would free.
# Afterwards it gets that back, or if it has moved meanwhile, we free the old memory in its stead.

FREED_STORAGE = "a tensor's storage has been freed or resized"

ctypedef void (*Deleter)(void *) noexcept

cdef struct StorageFields:  # the start of a c10::StorageImpl
    void *methods
    uint64_t references
    char *data
    Deleter deleter
    void *allocation  # what the deleter is given, unless it is NULL
    uint64_t device
    int64_t size

cdef object storage_address = _torch.storage_address
cdef dict claims = {}  # the address of each storage's latest `Claim`, which is not kept alive by this
cdef Deleter deleter_of_buffers = NULL  # that of `frombuffer` and `from_numpy`
cdef int fields_checked = -1


cdef inline bint knows_fields() except -1:
    """Whether this torch lays a storage out as `StorageFields` says."""
    global fields_checked
    if fields_checked < 0:
        fields_checked = check_fields()
    return fields_checked


cdef bint check_fields() except -1:
    global deleter_of_buffers
    own = empty_on_cpu((77,), (1,), torch.uint8).untyped_storage()
    cdef StorageFields *fields = <StorageFields *><uintptr_t>storage_address(own)
    if not (<uintptr_t>fields.data == own.data_ptr() and fields.allocation == fields.data and fields.size == 77):
        return False
    wrapped = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()
    deleter_of_buffers = (<StorageFields *><uintptr_t>storage_address(wrapped)).deleter
    return True


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Claim:
    """Keeps the memory that a storage had when this was made, and exports it as a buffer."""

    cdef object storage, key
    cdef StorageFields *fields
    cdef char *data
    cdef Py_ssize_t size
    cdef void *allocation  # NULL if the storage still owns the memory
    cdef Deleter deleter

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        if self.allocation == NULL:
            return
        if claims.get(self.key) == <uintptr_t><PyObject *>self:
            del claims[self.key]
        if not (self.fields.data == self.data and swap_if(&self.fields.allocation, NULL, self.allocation)):
            self.deleter(self.allocation)


cdef Claim claim(storage):
    """Take a storage's memory. None if that is not safe, as torch reads a pinned one's `allocation`."""
    if not knows_fields():
        return None
    key = storage_address(storage)
    cdef StorageFields *fields = <StorageFields *><uintptr_t>key
    cdef Claim made
    if fields.allocation == NULL and key in claims:
        made = <Claim><PyObject *><uintptr_t>claims[key]
        if made.data == fields.data:
            return made
    made = Claim.__new__(Claim)
    made.storage, made.key, made.fields = storage, key, fields
    made.size, made.data, made.deleter = fields.size, fields.data, fields.deleter
    cdef void *allocation = fields.allocation
    if allocation == NULL:
        return made
    cdef bint is_own = allocation == made.data, is_buffer = made.deleter == deleter_of_buffers
    if not (is_own or is_buffer):
        return made if storage.is_shared() or not storage.resizable() else None
    # It is both while `resize_` has stored the new memory, and not yet its deleter.
    if (is_own and is_buffer) or not swap_if(&fields.allocation, allocation, NULL):
        raise ValueError(FREED_STORAGE)
    made.allocation = allocation
    claims[key] = <uintptr_t><PyObject *>made
    return made


cdef swap_memory(storage, other):
    """Only for new storages, which no other thread has."""
    cdef StorageFields *one = <StorageFields *><uintptr_t>storage_address(storage)
    cdef StorageFields *two = <StorageFields *><uintptr_t>storage_address(other)
    one.data, two.data = two.data, one.data
    one.deleter, two.deleter = two.deleter, one.deleter
    one.allocation, two.allocation = two.allocation, one.allocation
    one.size, two.size = two.size, one.size


cdef Py_ssize_t offset_in(uintptr_t start, Py_ssize_t length, uintptr_t address, Py_ssize_t size) except -1:
    if not start or address < start or address + size > start + length:
        raise ValueError(FREED_STORAGE)
    return address - start


cdef copy_from(storage, uintptr_t address, Py_ssize_t size, char *target):
    """Copy the `size` bytes at `address`, which must lie in `storage`."""
    cdef Claim claimed = claim(storage)
    if claimed is not None:
        offset_in(<uintptr_t>claimed.data, claimed.size, address, size)
        memcpy(target, <char *>address, size)
        return
    start = storage.data_ptr()
    offset_in(start, storage.nbytes(), address, size)
    memcpy(target, <char *>address, size)
    if storage.data_ptr() != start:
        raise ValueError(FREED_STORAGE)


cpdef borrow(storage, uintptr_t address, Py_ssize_t size):
    """A view of the `size` bytes at `address` in `storage`, which stays valid whatever becomes of that."""
    cdef Claim claimed = claim(storage)
    if claimed is None:
        copy = bytearray(size)
        if size:
            copy_from(storage, address, size, copy)
        return memoryview(copy)
    cdef Py_ssize_t offset = offset_in(<uintptr_t>claimed.data, claimed.size, address, size)
    view = memoryview(claimed)
    return view if size == claimed.size else view[offset : offset + size]
