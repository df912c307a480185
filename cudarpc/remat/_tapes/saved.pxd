cimport cython

cdef object _version_of


@cython.final
cdef class Saved:
    cdef public object tensor, counter, anchor, slot, layout, source
    cdef readonly object version
    cdef readonly Py_ssize_t number
    cdef object __weakref__
