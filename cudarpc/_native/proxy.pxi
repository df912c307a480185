# Turns `proxy.method(x)` into a request.


@cython.final
cdef class Proxy:
    """What `RRef.rpc_sync()` and its kin return. A call of any method is `send((name, args, kwargs), *options)`."""

    cdef object send
    cdef tuple options

    def __cinit__(self, send, *options):
        self.send, self.options = send, options

    def __getattribute__(self, name):
        # Asking `object` for every name would cost an AttributeError, which takes longer than all the rest.
        if name in OWN_ATTRIBUTES:
            return PyObject_GenericGetAttr(self, name)
        cdef ProxyMethod method = ProxyMethod.__new__(ProxyMethod)
        method.proxy, method.name = self, name
        return method

    def __call__(self, /, *args, **kwargs):
        return self.send(("__call__", args, kwargs), *self.options)


cdef frozenset OWN_ATTRIBUTES = frozenset([*dir(object), "__call__"])


@cython.final
cdef class ProxyMethod:
    cdef Proxy proxy
    cdef object name

    @property
    def __name__(self):
        return self.name

    def __call__(self, /, *args, **kwargs):
        return self.proxy.send((self.name, args, kwargs), *self.proxy.options)
