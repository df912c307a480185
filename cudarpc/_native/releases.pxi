# Tells when a tensor or an array lets go of its memory, unless it is a temporary of the code that is running.
#
# Torch's allocator has no hook that is cheap, or that comes before the memory is reusable. So the hooks are
# on the Python objects. They are in C, where `torch.compile` and the modes do not see them.

cdef extern from *:
    """
    static uint64_t release_clock;

    /* When the latest objects were made, and by which thread. One that is not here counts as old. */
    typedef struct { PyObject *object; PyThreadState *thread; uint64_t time; } Birth;
    #define BIRTH_BITS 15
    static Birth births[1 << BIRTH_BITS];
    /* Of four entries: its own, or else a free one, or else the oldest. */
    static Birth *birth_of(PyObject *object) {
        Birth *set = &births[((uintptr_t)object * 0x9E3779B97F4A7C15ULL) >> (64 - BIRTH_BITS) & ~3ULL], *spare = set;
        for (Birth *entry = set; entry < set + 4; entry++) {
            if (entry->object == object) return entry;
            if (spare->object && (!entry->object || entry->time < spare->time)) spare = entry;
        }
        return spare;
    }
    static void forget_birth(PyObject *object) {
        if (birth_of(object)->object == object) birth_of(object)->object = NULL;
    }
    static PyObject *allocate_and_note(PyTypeObject *type, Py_ssize_t items) {
        PyObject *object = PyType_GenericAlloc(type, items);
        if (object) *birth_of(object) = (Birth){object, PyThreadState_Get(), release_clock};
        return object;
    }
    static void note_births(PyObject *type) {
        if (((PyTypeObject *)type)->tp_alloc == PyType_GenericAlloc)
            ((PyTypeObject *)type)->tp_alloc = allocate_and_note;
    }

    /* The other ways in which a tensor loses its memory. */
    static void (*before_replacing)(PyObject *);
    static setter torchs_set_data;
    static int set_data(PyObject *self, PyObject *value, void *closure) {
        before_replacing(self);
        forget_birth(self);  /* `value` may be older */
        return torchs_set_data(self, value, closure);
    }
    static PyCFunctionWithKeywords torchs_methods[3];
    #define REPLACING(n) static PyObject *replacing_##n(PyObject *self, PyObject *args, PyObject *kwargs) { \\
        before_replacing(self); \\
        return torchs_methods[n](self, args, kwargs); \\
    }
    REPLACING(0) REPLACING(1) REPLACING(2)

    static PyCFunction torchs_resize_storage, torchs_swap;
    static PyObject *resize_storage(PyObject *self, PyObject *size) {
        before_replacing(self);
        return torchs_resize_storage(self, size);
    }
    static PyObject *swap_tensors(PyObject *module, PyObject *pair) {
        for (Py_ssize_t n = 0; n < PyTuple_GET_SIZE(pair); n++) forget_birth(PyTuple_GET_ITEM(pair, n));
        return torchs_swap(module, pair);
    }

    /* Autograd makes a gradient long before Python first asks for it. */
    static getter torchs_get_grad;
    static PyObject *get_grad(PyObject *self, void *closure) {
        PyObject *grad = torchs_get_grad(self, closure);
        if (grad) forget_birth(grad);
        return grad;
    }

    static int is_method(PyObject *method, int flags) {
        return Py_IS_TYPE(method, &PyMethodDescr_Type) && ((PyMethodDescrObject *)method)->d_method->ml_flags == flags;
    }
    static PyCFunction exchange_method(PyMethodDef *method, void *ours) {
        PyCFunction torchs = method->ml_meth;
        method->ml_meth = (PyCFunction)ours;
        return torchs;
    }
    static int hook_replacements(
        PyObject *data, PyObject *grad, PyObject *methods, PyObject *resize, PyObject *swap, void (*before)(PyObject *)
    ) {
        PyCFunctionWithKeywords ours[] = {replacing_0, replacing_1, replacing_2};
        int known = Py_IS_TYPE(data, &PyGetSetDescr_Type) && Py_IS_TYPE(grad, &PyGetSetDescr_Type);
        for (int n = 0; n < 3; n++)
            known = known && is_method(PyTuple_GET_ITEM(methods, n), METH_VARARGS | METH_KEYWORDS);
        known = known && is_method(resize, METH_O) && PyCFunction_Check(swap) && PyCFunction_GET_FLAGS(swap) == METH_VARARGS;
        if (!known || before_replacing) return known;
        before_replacing = before;
        torchs_set_data = ((PyGetSetDescrObject *)data)->d_getset->set;
        ((PyGetSetDescrObject *)data)->d_getset->set = set_data;
        torchs_get_grad = ((PyGetSetDescrObject *)grad)->d_getset->get;
        ((PyGetSetDescrObject *)grad)->d_getset->get = get_grad;
        for (int n = 0; n < 3; n++) {
            PyMethodDef *method = ((PyMethodDescrObject *)PyTuple_GET_ITEM(methods, n))->d_method;
            torchs_methods[n] = (PyCFunctionWithKeywords)(void *)exchange_method(method, ours[n]);
        }
        torchs_resize_storage = exchange_method(((PyMethodDescrObject *)resize)->d_method, resize_storage);
        torchs_swap = exchange_method(((PyCFunctionObject *)swap)->m_ml, swap_tensors);
        return 1;
    }
    """
    uint64_t release_clock
    ctypedef struct Birth:
        PyObject *made "object"
        void *thread
        uint64_t time
    Birth *birth_of(object)
    void forget_birth(object)
    void note_births(object)
    bint hook_replacements(data, grad, tuple methods, resize, swap, void (*before)(PyObject *) noexcept)
    void *this_thread_state "PyThreadState_Get"()
    int Py_AddPendingCall(int (*function)(void *) except -1, void *argument)

cdef set release_listeners = set()
cdef object on_release = None
cdef set watched_classes = set()


def advance_release_clock():
    """Returns a time that is later than the birth of every object so far."""
    global release_clock
    release_clock += 1
    return release_clock


def watch_tensors(set listeners not None, callback):
    """While there are `listeners`, call `callback(owner, birth, made_here)` before memory is let go of.

    It is left out for an object that this thread has made since the clock was last advanced.
    """
    global release_listeners, on_release
    release_listeners, on_release = listeners, callback
    members = vars(_torch.TensorBase)
    methods = members["set_"], members["resize_"], members["resize_as_"]
    resize, swap = torch.UntypedStorage.resize_, _torch.swap_tensor_contents
    if not hook_replacements(members["data"], members["grad"], methods, resize, swap, report_release):
        raise RuntimeError(f"Devices cannot be used with torch {torch.__version__}. Install a newer cudarpc")
    watch_instances(torch.Tensor)


def watch_instances(kind):
    """Do the same for the instances of another class, which must be written in Python."""
    if kind in watched_classes:
        return
    watched_classes.add(kind)
    earlier = getattr(kind, "__del__", None)

    @cython.binding(True)
    def __del__(self):
        note_births(type(self))  # a subclass does not inherit that hook
        report_release(<PyObject *>self)
        forget_birth(self)
        if earlier is not None:
            earlier(self)
        elif type(self) is not kind and (hidden := getattr(super(kind, self), "__del__", None)) is not None:
            hidden()  # a later base class's

    kind.__del__ = __del__
    note_births(kind)


cdef void report_release(PyObject *address) noexcept:
    if not release_listeners:
        return
    owner = <object>address
    cdef Birth *birth = birth_of(owner)
    cdef uint64_t time = birth.time if birth.made == address else 0
    cdef bint made_here = birth.made == address and birth.thread == this_thread_state()
    if made_here and time == release_clock:
        return
    with _torch.DisableTorchFunction():
        if not (isinstance(owner, torch.Tensor) and owner.is_cpu):
            finalize_uninterrupted(on_release, owner, time, made_here)


def finalize_uninterrupted(function, *args):
    """For a finalizer, which would swallow what a signal's handler raises. The handler runs after it.

    This is `interrupts.hold` without a line of Python, since a handler may run at any.
    """
    if interrupts._holding or PyThread_get_thread_ident() != interrupts._main_thread:
        return function(*args)
    interrupts._holding = True
    try:
        if not interrupts._installed:
            interrupts._install()
        return function(*args)
    finally:
        interrupts._holding = False
        if interrupts._pending:
            Py_AddPendingCall(run_signal_handlers, NULL)


cdef int run_signal_handlers(void *unused) except -1:
    if not interrupts._holding:  # or its holder will
        interrupts._run_pending()
    return 0
