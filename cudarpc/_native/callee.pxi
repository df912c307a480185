# The common path of an incoming call: from its arrival, through a plain function, to its result.
#
# The callee runs every handler. Where a request comes from and where its reply goes is the business of the call:
# a `WorkerCall` is another worker's, and _serving/client_call.py has that of a gRPC client.

cdef enum:
    # With more requests than this in the queue, answers may wait for one another and share a write.
    ANSWER_BURST = 2

cdef object Coroutine = types.CoroutineType, Method = types.MethodType


cdef class IncomingCall:
    """A call that this worker serves, as a job. It is queued once nothing holds it back."""

    cdef readonly CalleeBase callee
    cdef readonly uint64_t depth
    cdef public bint cancelled
    cdef public object deadline, name, context, leaf_links, deferred, streams, bind, keep
    cdef public object on_cancel
    cdef public Affinity affinity
    cdef TurnsBase turns  # those of the value that it is aimed at, until its function's own code has ended
    cdef readonly object unopened  # the request, taken by whichever comes first, its start or its cancellation
    # For `stacks`: when its function began, and the thread or the coroutine that is running it.
    cdef public double started
    cdef public unsigned long thread
    cdef public object coroutine
    cdef bint queued, answered, has_turn
    cdef int holds

    metadata = types.MappingProxyType({})

    def __init__(self, CalleeBase callee not None, request, name):
        self.begin(callee, request, name)

    # Supplied by the subclass: `WorkerCall` below, or that in _serving/client_call.py.

    cpdef _count(self, bint queued):
        """Add the request's bytes to those that count against max_inflight_bytes, or take them off."""
        raise NotImplementedError

    cpdef _device_streams(self):
        """The context manager of the streams on which to run the call, on a worker that has devices."""
        raise NotImplementedError

    cpdef tuple _open(self, request):
        """Turn the request into (function, args, kwargs), or raise."""
        raise NotImplementedError

    cpdef _reply(self, result, error):
        """Send the outcome, with the streams current on which it is safe. It is called once, and never raises."""
        raise NotImplementedError

    cdef inline begin(self, CalleeBase callee, request, name):
        self.callee, self.unopened, self.name, self.holds, self.queued = callee, request, name, 1, True

    def __call__(self):
        self.callee.run(self)

    cpdef set_queued(self, bint queued):
        """Say whether the call is waiting in a queue, and so takes credit. It may wait again after its start."""
        if queued != self.queued:
            self.queued = queued
            self._count(queued)

    cpdef take_request(self):
        """The request, unless it has been taken already."""
        request, self.unopened = self.unopened, None
        if request is not None:
            self.set_queued(False)
        return request


@cython.final
cdef class CallSource:
    """What the callee keeps about one peer."""

    cdef readonly ReceiveWindow window
    cdef readonly object counters
    cdef readonly dict unanswered
    cdef public uint64_t code_version  # of our loaded modules, when they were last found to agree with its

    def __cinit__(self, int64_t senders_limit, counters):
        self.window, self.counters, self.unanswered = ReceiveWindow(senders_limit), counters, {}


@cython.final
cdef class WorkerCall(IncomingCall):
    """The call of a worker, whose request and reply are messages on that worker's lane."""

    cdef readonly object peer, id
    cdef readonly bint no_grad
    cdef CallSource source
    cdef Py_ssize_t size
    cdef int channel

    def __call__(self):
        self.callee.run(self)
        self.callee.executor.linger(self.peer.lane.read_here)

    cpdef _count(self, bint queued):
        if queued:
            self.source.window.requeued(self.channel, self.size)
            return
        credit = self.source.window.dequeued(self.channel, self.size)
        if credit:
            self.peer.lane.send(Envelope(credit=Credit(channel=self.channel, bytes=credit)))

    cpdef _device_streams(self):
        return self.callee.devices.handler_streams(self.peer, self.id, self.streams)

    cpdef tuple _open(self, request):
        cdef CalleeBase callee = self.callee
        if callee.probe is not None:
            callee.probe(callee.events.REQUEST_DEQUEUED, self.peer, self.id, None)
        if callee.executor.overloaded():
            raise callee._overloaded()
        check = None
        if self.source.code_version != <uint64_t>callee.loaded.version:
            check = callee._compare_code(self, request)
        try:
            function, args, kwargs = (<IncomingMessageBase?>request).open_request()
        except BaseException as error:
            raise callee._unopenable(error) from error
        if self.bind is not None:
            function = self.bind(function)
        if check is not None:
            check((function, args, kwargs))
        name = getattr(function, "__name__", None)
        if type(name) is str:
            self.name = name
        if callee.probe is not None:
            callee.probe(callee.events.HANDLER_STARTED, self.peer, self.id, self.name)
        return function, args, kwargs

    cpdef _reply(self, result, error):
        try:
            del self.source.unanswered[self.id]
            self.send_outcome(result, error)
        except BaseException as cause:
            self.callee._reply_plainly(self, cause)

    cdef send_outcome(self, result, error):
        cdef CalleeBase callee = self.callee
        if callee.probe is not None:
            callee.probe(callee.events.HANDLER_ENDED, self.peer, self.id, error)
        if self.cancelled:
            self.peer.lane.send(Envelope(kind=ERROR, call_id=self.id, error_text="cancelled"))
            return
        if self.leaf_links is not None:
            self.leaf_links.settle(result)
        if self.keep is not None:
            self.keep(callee.codec.gradients.detached(result) if self.no_grad else result, error)
            result = error = self.keep = None
        if error is not None:
            self.send_error(error)
            return
        try:
            envelope = new_envelope()
            envelope.kind, envelope.call_id = RESULT, self.id
            if self.no_grad:
                envelope.no_grad = True
            if self.context is not None:
                envelope.autograd_context = self.context.id
            self.send(callee.codec.pack_value(self.peer, envelope, result))
        except BaseException as cause:
            self.send_error(callee._unpackable(self, result, cause))

    cdef send_error(self, error):
        self.send(self.callee.codec.pack_error(self.peer, Envelope(kind=ERROR, call_id=self.id), error))

    cdef send(self, OutgoingMessage message):
        cdef CalleeBase callee = self.callee
        probe = callee.probe
        if probe is not None:
            probe(callee.events.ANSWER_PACKED, self.peer, self.id, message.size - OVERHEAD)
        cdef Py_ssize_t backlog = callee.executor.handlers.length
        if self.turns is not None:
            backlog += len(self.turns._waiting)
        callee.codec.ship(self.peer, message, backlog > ANSWER_BURST)
        if probe is not None:
            probe(callee.events.ANSWER_SENT, self.peer, self.id, None)


cdef class CalleeBase:
    """The side of a worker that serves calls."""

    cdef readonly object sources
    cdef CodecBase codec
    cdef ExecutorBase executor
    cdef readonly Py_ssize_t _answering  # on any thread: shutdown would not wait for one of the user's
    cdef Py_ssize_t skipped  # calls that have been cancelled before their start, since the last sweep
    cdef public object probe
    cdef object devices, running_call, events, release_streams, future_types, loaded
    cdef dict owned

    def __init__(
        self, core, CodecBase codec not None, sources, dict owned not None, running_call, events, release_streams,
        future_types, loaded
    ):
        self.executor, self.devices, self.codec, self.sources = core.executor, core.devices, codec, sources
        self.running_call, self.events, self.loaded = running_call, events, loaded
        self.release_streams, self.future_types, self.owned = release_streams, future_types, owned

    # Supplied by the subclass, in agent/_calls/callee.py.

    def _hold_back(self, call, message):
        """Have the call wait for its device tensors, and for the reference that it concerns."""
        raise NotImplementedError

    def _compare_code(self, call, message):
        """Get the code that the caller has shipped. If any module still differs, return a check of the request."""
        raise NotImplementedError

    def _follow(self, call, result):
        """The function has returned a coroutine or a future: answer the call when that has a result."""
        raise NotImplementedError

    def _reply_plainly(self, call, cause):
        """Sending a reply has failed with `cause`: end the call in a way that runs none of the user's code."""
        raise NotImplementedError

    def _overloaded(self):
        """The error for a call that the executor has no thread for."""
        raise NotImplementedError

    def _unopenable(self, cause):
        """The error for a request that could not be unpickled."""
        raise NotImplementedError

    def _unpackable(self, call, result, cause):
        """The error for a result that could not be sent."""
        raise NotImplementedError

    def _on_request(self, peer, envelope, parts):
        if self.probe is not None:
            self.probe(self.events.REQUEST_ARRIVED, peer, envelope.call_id, None)
        cdef IncomingMessageBase message = self.codec.accept(peer, envelope, parts)
        cdef WorkerCall call = WorkerCall.__new__(WorkerCall)
        target = envelope.target
        call.begin(self, message, "a function")
        call.peer, call.source, call.size = peer, state_of(peer, self.sources), message.size
        call.id, call.depth, call.no_grad = envelope.call_id, envelope.depth, envelope.no_grad
        timeout = envelope.timeout
        call.deadline = now() + timeout if timeout else None
        call.channel = channel_of(bool(target), call.depth)
        context_id = envelope.autograd_context
        if context_id:
            call.context = self.codec.gradients.join(peer, context_id)
        call.source.counters.calls_received += 1
        call.source.unanswered[call.id] = call
        entry = self.owned.get(target) if target else None
        if (target and entry is None) or message.device_bytes is not None or envelope.creates:
            self._hold_back(call, message)
        elif target:
            entry.admit(call)
        self.release(call)

    def hold(self, IncomingCall call not None):
        call.holds += 1

    cpdef release(self, IncomingCall call):
        """Take back a `hold`, or the one with which every call is made."""
        call.holds -= 1
        if not call.holds and call.unopened is not None:
            affinity, call.affinity = call.affinity, None  # a call may outlive its actor
            self.executor.submit(self.executor.handlers, call, affinity)

    cdef run(self, IncomingCall call):
        if call.unopened is None:
            return
        self.running_call.set(call)  # in the job's own context
        cdef unsigned long thread = PyThread_get_thread_ident()
        call.started, call.thread = now(), thread
        try:
            if self.devices.bounds:
                with call._device_streams():
                    self.run_function(call)
            else:
                self.run_function(call)
        except BaseException as error:  # a device has failed, perhaps before the call could start
            call.take_request()
            self._finish(call, None, error)
        if call.thread == thread:  # a stream's first turn may have begun on another
            call.thread = 0
        self.running_call.set(None)

    cdef run_function(self, IncomingCall call):
        try:
            request = call.take_request()
            if request is None:
                return
            function, args, kwargs = call._open(request)
            request = None
            marked = function.__func__ if type(function) is Method else function  # a method's misses are slow
            call.deferred = deferred = getattr(marked, "_wrapped_async_rpc_function", None)
            if self.devices.bounds:
                self.devices.share_state_with(function, (*args, *kwargs.values()) if kwargs else args)
            result = function(*args, **kwargs) if kwargs else function(*args)
            if self.devices.bounds:
                self.release_streams()
            # An exposed function may return a future without being marked.
            if (
                type(result) is Coroutine
                or deferred is not None
                or (type(call) is not WorkerCall and isinstance(result, self.future_types))
            ):
                self._follow(call, result)
            else:
                self._finish(call, result, None)
        except BaseException as error:
            self._finish(call, None, error)

    cpdef _finish(self, IncomingCall call, result, error):
        try:
            self._answer(call, result, error)  # first, so that an actor's next call cannot change the result
        finally:
            self._end_body(call)

    cpdef _end_body(self, IncomingCall call):
        cdef TurnsBase turns = call.turns
        cdef bint had_turn = call.has_turn
        call.turns, call.has_turn, call.bind = None, False, None
        if had_turn:
            turns.end()

    def _skip(self, IncomingCall call not None):
        """End a call that has been cancelled before its start."""
        cdef TurnsBase turns = call.turns
        call.turns = call.bind = None
        if turns is not None:
            turns.skip(call)
        self._answer(call, None, None)
        # Once such calls may be half of the queue, drop them all.
        self.skipped += 1
        if 2 * self.skipped > self.executor.handlers.length:
            self.skipped = 0
            self.executor.drop_jobs(self.executor.handlers, is_skipped)

    cpdef _answer(self, IncomingCall call, result, error):
        """Answer, unless the call has been answered."""
        held = running_slot == NULL and hold()
        self._answering += 1
        try:
            if not call.answered:
                call.answered, call.on_cancel = True, None
                if type(call.coroutine) is Coroutine:  # a stream's generator goes on after its call's answer
                    call.coroutine = None
                call._reply(result, error)
        finally:
            self._answering -= 1
            if held:
                release(held)


cdef bint is_skipped(job) noexcept:
    return isinstance(job, IncomingCall) and (<IncomingCall>job).unopened is None
