cimport cython


@cython.final
cdef class Operand:
    cdef readonly Py_ssize_t index, inner
    cdef readonly object role, layout, requires_grad
    cdef public Py_ssize_t version, number, slot
    cdef public bint is_whole
    cdef object _dtype, _shape, _strides, _offset, _conjugate, _negative

    cpdef among(self, list arguments)
    cpdef bint has_layout_of(self, tensor)


@cython.final
cdef class Instruction:
    cdef readonly object operator, names, default_dtype, grad_enabled, cost, expensive
    cdef readonly list operands, sizes, stand_ins
    cdef readonly dict results
    cdef readonly bint has_out, reads_shape, draws, returns_one
    cdef public list slots, outputs
    cdef public Py_ssize_t target
    cdef Py_ssize_t _count
    cdef list _lists, _kinds, _options

    @cython.locals(index=Py_ssize_t)
    cpdef bint takes(self, list arguments)
