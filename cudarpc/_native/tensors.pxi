# What the core knows of a CPU tensor, with no link to libtorch: DLPack's C interface tells its address and shape.

cdef enum:
    REMEMBERED_LAYOUTS = 4096
    MOST_TENSOR_WORDS = 26  # of a c10::TensorImpl

cdef struct DLTensor:
    char *data
    int device_type, device_id, ndim
    uint32_t dtype
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

cdef struct DLPackExchangeAPI:
    uint32_t major, minor
    void *older
    void *allocate
    void *export_owned
    void *import_owned
    int (*describe)(object tensor, DLTensor *described) except -1

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef object empty_on_cpu = _torch.empty_strided_cpu, dual_level = _torch.dual_level
cdef dict dtypes = {str(each).encode(): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
cdef dict dtype_names = {dtype: name for name, dtype in dtypes.items()}
cdef dict integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
cdef dict layouts = {}

cdef DLPackExchangeAPI *dlpack = NULL
cdef uint64_t[2] ordinary_keys  # outside inference mode, and in it
cdef int keys_word = 0  # the place of the dispatch keys in a c10::TensorImpl, or 0 if it was not found


cdef inline uint64_t *implementation_of(tensor) noexcept:
    """The first field of a tensor's Python object."""
    return (<uint64_t **>(<PyObject *>tensor + 1))[0]


cdef meet_torch():
    """DLPack is silent on lazy negation and conjugation, which the dispatch keys tell with device and layout.

    Asking torch for the keys takes longer than all the rest of sending a tensor, and `is_neg()` lets go of the
    GIL. So they are read in place, if three samples agree on where that is.
    """
    global dlpack, keys_word
    cdef DLPackExchangeAPI *api = <DLPackExchangeAPI *>PyCapsule_GetPointer(
        Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api"
    )
    while api != NULL and api.major != 1:
        api = <DLPackExchangeAPI *>api.older
    if api == NULL or api.describe == NULL:
        raise RuntimeError(f"torch {torch.__version__} lacks version 1 of DLPack's C interface")
    samples = []
    for inference in (False, True, False):
        with torch.inference_mode(inference):
            samples.append(empty_on_cpu((0,), (1,), torch.float32))
    _torch.set_negative(samples[2], True)
    keys = [_torch.dispatch_keys(sample).raw_repr() for sample in samples]
    ordinary_keys[0], ordinary_keys[1] = keys[:2]
    if <uintptr_t>implementation_of(samples[0]) == _torch.tensor_address(samples[0]):
        for word in range(1, MOST_TENSOR_WORDS):
            if [implementation_of(sample)[word] for sample in samples] == keys:
                keys_word = word
                break
    dlpack = api


cdef inline bint is_ordinary(tensor) except -1:
    """Whether a `Tensor` or `Parameter` is on the CPU, strided, and no more than its memory says."""
    if dlpack == NULL:
        meet_torch()
    cdef uint64_t keys
    if keys_word:
        keys = implementation_of(tensor)[keys_word]
    else:
        keys = _torch.dispatch_keys(tensor).raw_repr()
    return (keys == ordinary_keys[0] or keys == ordinary_keys[1]) and not tensor.__dict__ and dual_level() < 0


cdef object describe_tensor(tensor, DLTensor *described):
    """Fill in `described`, which points into what this returns."""
    if dlpack == NULL:
        meet_torch()
    try:
        dlpack.describe(tensor, described)
    except Exception:  # DLPack has no code for some dtypes, such as bits8
        tensor = tensor.view(integers.get(tensor.element_size(), tensor.dtype))
        dlpack.describe(tensor, described)
    described.data += described.byte_offset
    return tensor


cdef int64_t count_dense(Py_ssize_t rank, const int64_t *shape, const int64_t *strides) noexcept:
    """The number of elements, or -1 unless they fill one run of memory with no gap or overlap."""
    cdef Py_ssize_t axis, long_axes = 0
    cdef int64_t count = 1
    for axis in range(rank):
        if shape[axis] < 0 or strides[axis] < 0:
            return -1
        long_axes += shape[axis] > 1
        count &= shape[axis] > 0
    while count and long_axes:
        axis = rank - 1
        while axis >= 0 and not (shape[axis] > 1 and strides[axis] == count):
            axis -= 1
        if axis < 0 or product_overflows(count, shape[axis], &count):
            return -1
        long_axes -= 1
    return count


cdef void tidy_strides(Py_ssize_t rank, const int64_t *shape, int64_t *strides) noexcept:
    """Give a contiguous tensor the usual strides. Where an extent is 1, or it is empty, it may have any."""
    cdef Py_ssize_t axis
    cdef uint64_t count = 1
    cdef bint is_contiguous = True, is_empty = False
    for axis in reversed(range(rank)):
        is_contiguous &= shape[axis] == 1 or <uint64_t>strides[axis] == count
        is_empty |= shape[axis] == 0
        count *= shape[axis]
    count = 1
    for axis in reversed(range(rank if is_contiguous or is_empty else 0)):
        strides[axis] = count
        count *= max(1, shape[axis])


cdef bytes description_of(const DLTensor *tensor, dtype):
    """The shape and the strides as int64s, a colon, and the dtype's name."""
    cdef bytes name = dtype_names[dtype]
    cdef Py_ssize_t rank = tensor.ndim
    cdef bytes description = PyBytes_FromStringAndSize(NULL, 16 * rank + 1 + len(name))
    cdef char *start = PyBytes_AS_STRING(description)
    memcpy(start, tensor.shape, 8 * rank)
    memcpy(start + 8 * rank, tensor.strides, 8 * rank)
    tidy_strides(rank, <int64_t *>start, <int64_t *>start + rank)
    start[16 * rank] = b":"
    memcpy(start + 16 * rank + 1, PyBytes_AS_STRING(name), len(name))
    return description


@cython.final
cdef class DenseLayout:
    """A dtype, a shape and dense strides, from a description that may say anything."""

    cdef tuple arguments  # of `empty_on_cpu`
    cdef int64_t size  # in bytes, or -1 if the strides are not dense

    def __cinit__(self, bytes description):
        cdef bytes packed, name
        packed, _, name = description.rpartition(b":")
        if len(packed) % 16 or name not in dtypes or name.startswith((b"torch.qint", b"torch.quint")):
            raise ValueError(f"a tensor's dtype is unknown to torch {torch.__version__}: {name[:40]!r}")
        cdef Py_ssize_t rank = len(packed) // 16
        cdef const int64_t *shape = <int64_t *>PyBytes_AS_STRING(packed)
        numbers = struct.unpack(f"{2 * rank}q", packed)
        self.arguments = numbers[:rank], numbers[rank:], dtypes[name]
        cdef int64_t count = count_dense(rank, shape, shape + rank)
        if count < 0 or product_overflows(count, dtypes[name].itemsize, &self.size):
            self.size = -1

    cdef copy_of(self, const char *data):
        cdef DLTensor described
        tensor = empty_on_cpu(*self.arguments)
        if INLINE_BYTES < self.size < LARGE:
            use_spare_memory(tensor, self.size)
        if self.size:
            describe_tensor(tensor, &described)
            copy_bytes(described.data, data, self.size)
        return tensor

    cdef over(self, buffer):
        shape, strides, dtype = self.arguments
        tensor = empty_on_cpu((0,), (1,), dtype)
        wrapped = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
        if not knows_fields():
            return tensor.set_(wrapped, 0, shape, strides)
        swap_memory(tensor.untyped_storage(), wrapped)  # since that of `frombuffer` cannot be resized
        return tensor.as_strided_(shape, strides)


cdef DenseLayout layout_described(bytes description):
    layout = layouts.get(description)
    if layout is None:
        if len(layouts) >= REMEMBERED_LAYOUTS:
            layouts.clear()
        layouts[description] = layout = DenseLayout(description)
    return <DenseLayout>layout


cpdef over_bytes(flat, dtype, shape, strides):
    """A tensor on the storage of `flat`. It is not a view, so autograd treats it as any other leaf."""
    return torch.empty(0, dtype=dtype, device=flat.device).set_(flat.untyped_storage(), 0, shape, strides or ())
