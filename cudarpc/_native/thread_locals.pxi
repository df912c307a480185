# The values of every `threading.local` on a thread, which a stream's generator takes with it.

cdef extern from *:
    """
    /* The fields of a thread's state through which every `threading.local` finds that thread's values. */
    #if PY_VERSION_HEX < 0x030D0000
    #define LOCALS_FIELDS 1
    #define locals_field(index) (&PyThreadState_Get()->dict)
    #else
    #define LOCALS_FIELDS 2
    #define locals_field(index) \\
        ((index) ? &PyThreadState_Get()->threading_local_key : &PyThreadState_Get()->threading_local_sentinel)
    #endif
    """
    int LOCALS_FIELDS
    PyObject **locals_field(int index)
    void Py_XDECREF(PyObject *)


@cython.final
cdef class ThreadLocalValues:
    """What all `threading.local` objects hold for one thread. At first that is nothing, as on a new one."""

    cdef PyObject *fields[2]

    def swap(self):
        """Exchange them with the current thread's."""
        cdef int index
        for index in range(LOCALS_FIELDS):
            self.fields[index], locals_field(index)[0] = locals_field(index)[0], self.fields[index]

    def __dealloc__(self):
        Py_XDECREF(self.fields[0])
        Py_XDECREF(self.fields[1])
