# Dense CPU tensors as bytes. _wire/tensors.py peels every other kind of tensor down to these.

cdef enum:
    INLINE = 2 << 10  # up to this size, bytes cost less inside the pickle than as a part
    # A message that has no parts at all takes a shorter way, which is worth a few copies of this much.
    INLINE_PER_MESSAGE = 16 << 10
    REMEMBERED_LAYOUTS = 4096

# Stands in the pickle for a tensor's bytes. A PickleBuffer of the memoryview itself would crash CPython if the
# two were ever collected as part of a cycle.
cdef object NEXT_VIEW = pickle.PickleBuffer(bytearray(1))

cdef object Tensor = torch.Tensor
cdef object dispatch_keys = _torch.dispatch_keys
cdef object empty_on_cpu = _torch.empty_strided_cpu
cdef dict dtypes = {name.encode(): dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}
cdef dict descriptions = {}, layouts = {}
cdef set ordinary_keys = set()


cdef bint is_ordinary(tensor) except -1:
    """Whether this is a contiguous CPU tensor that is nothing but its bytes, dtype and shape."""
    if not ordinary_keys:
        for inference in (False, True):
            with torch.inference_mode(inference):
                ordinary_keys.add(dispatch_keys(empty_on_cpu((0,), (1,), torch.uint8)).raw_repr())
    # The keys tell of device, layout and lazy negation at once. `is_neg()` would let go of the GIL.
    return (
        dispatch_keys(tensor).raw_repr() in ordinary_keys
        and not (tensor.requires_grad or tensor.__dict__)
        and tensor.is_contiguous()
    )


@cython.final
cdef class DenseFormat:
    """A dtype, a shape and dense strides, and the bytes in which they travel."""

    cdef tuple shape, strides
    cdef object dtype
    cdef Py_ssize_t size
    cdef bytes description

    def __cinit__(self, dtype, tuple shape, tuple strides):
        count, contiguous = 1, []
        for extent in reversed(shape):
            contiguous.append(count)
            count *= max(1, extent)
        self.dtype, self.shape = dtype, shape
        self.strides = tuple(reversed(contiguous)) if strides is None else strides
        self.size = 0 if 0 in shape else count * dtype.itemsize
        numbers = struct.pack(f"<{2 * len(shape)}q", *shape, *self.strides)
        self.description = numbers + b":" + str(dtype).removeprefix("torch.").encode()


cdef DenseFormat remember(dict cache, key, DenseFormat layout):
    if len(cache) >= REMEMBERED_LAYOUTS:
        cache.clear()
    cache[key] = layout
    return layout


cdef DenseFormat layout_of(tensor, strides):
    key = tensor.dtype, tensor.shape, strides
    found = descriptions.get(key)
    return remember(descriptions, key, DenseFormat(key[0], tuple(key[1]), strides)) if found is None else found


cdef DenseFormat layout_described(bytes description):
    found = layouts.get(description)
    if found is not None:
        return found
    packed, _, dtype_name = description.rpartition(b":")
    numbers = struct.unpack(f"<{len(packed) // 8}q", packed)
    rank = len(numbers) // 2
    return remember(layouts, description, DenseFormat(dtypes[dtype_name], numbers[:rank], numbers[rank:]))


cpdef tuple reduce_host_tensor(tensor, uintptr_t address, strides, Encoded encoded):
    """Pickle a CPU tensor whose bytes are one run at `address`. `strides` is None if it is contiguous."""
    cdef DenseFormat layout = layout_of(tensor, strides)
    storage = tensor.untyped_storage()
    cdef bint has_room = not encoded.buffers and encoded.inlined + layout.size <= INLINE_PER_MESSAGE
    if has_room:
        encoded.inlined += layout.size
    if has_room or layout.size <= INLINE:
        return rebuild, (layout.description, copy_from(storage, address, layout.size))
    encoded.buffers.append(borrow(storage, address, layout.size))
    return rebuild, (layout.description, NEXT_VIEW)


def rebuild_host_tensor(bytes description, data):
    cdef DenseFormat layout = layout_described(description)
    cdef Py_buffer source
    if len(data) != layout.size:
        raise ValueError(f"a tensor of {layout.size} bytes came with {len(data)}")
    if layout.size >= LARGE:
        return empty_on_cpu((0,), (1,), layout.dtype).set_(storage_over(data), 0, layout.shape, layout.strides)
    tensor = empty_on_cpu(layout.shape, layout.strides, layout.dtype)
    cdef uintptr_t address = tensor.data_ptr()
    PyObject_GetBuffer(data, &source, PyBUF_SIMPLE)
    copy_bytes(<void *>address, source.buf, layout.size)
    PyBuffer_Release(&source)
    return tensor


cpdef over_bytes(flat, dtype, shape, strides):
    """A tensor on the storage of `flat`. It is not a view, so autograd treats it as any other leaf."""
    return torch.empty(0, dtype=dtype, device=flat.device).set_(flat.untyped_storage(), 0, shape, strides or ())


cdef object rebuild = rebuild_host_tensor
