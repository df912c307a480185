cimport cython

cdef object _default_dtype, _is_grad_enabled


@cython.final
cdef class Kernel:
    cdef readonly object operator, template, names, layouts, draw, settings, default_dtype, grad_enabled, thread_state
    cdef public object results
