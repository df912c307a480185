# Standing in for a weak reference to an object that allows none.

cdef extern from "Python.h":
    Py_ssize_t reference_count "Py_REFCNT"(PyObject *value)


@cython.final
cdef class Held:
    """Keeps an object. Calling it tells whether anybody else still has that object."""

    cdef readonly object value

    def __init__(self, value):
        self.value = value

    def __call__(self):
        return reference_count(<PyObject *>self.value) > 1


def drop_unshared(dict records, holder_of, str phase, dict details):
    """For `gc.callbacks`: before a full collection, drop each record whose `Held` alone has its object.

    It runs no Python code, in which a Ctrl-C that came during the collection would be raised and ignored.
    """
    if phase == "start" and details["generation"] == 2:
        for key, record in records.copy().items():
            holder = holder_of(record)
            if type(holder) is Held and not holder() and records.get(key) is record:
                del records[key]
