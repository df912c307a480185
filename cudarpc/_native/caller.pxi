# The common path of an outgoing call: sending it, and completing its future with the answer.

cdef enum:
    # With more calls than this unanswered, requests may wait for one another and share a write.
    REQUEST_BURST = 8

cdef object grad_enabled = torch.is_grad_enabled, in_inference_mode = torch.is_inference_mode_enabled
cdef object dispatch_modes = _torch.dispatch_mode_count, function_modes = _torch.function_mode_count


@cython.final
cdef class Destination:
    """What the caller keeps about one peer."""

    cdef readonly object credit, counters
    cdef readonly dict unanswered  # our calls that it has not answered, those that we gave up on included
    cdef public uint64_t code_version  # of our loaded modules, when it was last told of them
    cdef SendWindow window
    cdef dict waiting

    def __cinit__(self, credit, counters):
        self.credit, self.window, self.waiting = credit, credit.window, credit.waiting
        self.counters, self.unanswered = counters, {}


@cython.final
cdef class PendingCall:
    """A call that has not ended. The timers call it when its time is up. Its text opens error messages."""

    cdef readonly object peer, id, name
    cdef readonly Destination to
    cdef readonly double timeout
    cdef readonly int channel
    cdef readonly bint quiet, on_reference
    cdef public bint awaits_transfer  # its answer is here, and the transfer of the device tensors decides how it ends
    cdef public PromiseBase promise
    cdef public object on_late_answer
    cdef CallerBase caller
    cdef object streams  # those that were current when it was made
    cdef dict bucket
    cdef set siblings
    cdef unsigned long collector  # the thread that is reading the lane for this call's answer
    cdef bint collected  # whether that thread has read it, so that the pool will not hear of it
    cdef bint looked_for  # whether a thread has tried to
    cdef IncomingMessageBase answer

    def __str__(self):
        what = "The fetch of an RRef from" if self.name is None else f"The call of {self.name}() on"
        return f"{what} worker {self.peer.name!r}"

    def __call__(self):
        self.caller._time_out(self)

    def cancel(self, bint timed_out=False):
        self.take_promise()
        if self.id in self.to.unanswered:
            self.caller.notify(self.peer, Envelope(cancel=Cancel(call_id=self.id, timed_out=timed_out)))

    cpdef collect(self):
        """Read the answer on this thread, if it is about to arrive."""
        self.caller.require_enabled()
        # In a burst, or with torch in a mode that would shape the result, leave it to the pool.
        if len(self.to.unanswered) > REQUEST_BURST:
            return
        if in_inference_mode() or dispatch_modes() or function_modes() or reentered():
            return
        if self.looked_for or self.answer is not None:
            return
        self.looked_for = True
        held = running_slot == NULL and hold()
        try:
            self.read_answer()
        finally:
            if held:
                release(held)

    cdef read_answer(self):
        self.collector = PyThread_get_thread_ident()
        try:
            try:
                self.peer.lane.read_here(self._is_over, True)
            finally:
                self.collector = 0
            if self.collected and grad_enabled():
                self.caller.complete(self)
            elif self.collected:
                with torch.enable_grad():  # as in the pool
                    self.caller.complete(self)
        except BaseException:
            if self.collected and self.answer is not None:  # Ctrl-C ends the wait, not the call
                self.caller._executor.submit(self.caller._executor.replies, self._complete)
            raise
        finally:
            self.collected = False

    def _is_over(self):
        return self.id not in self.to.unanswered

    def _complete(self):
        self.caller.complete(self)

    cpdef PromiseBase take_promise(self):
        promise, self.promise = self.promise, None
        if self.bucket is not None:
            self.bucket.pop(self, None)
        if self.siblings is not None:
            self.siblings.discard(self)
        return promise


cdef class CallerBase:
    """The side of a worker that makes calls."""

    cdef readonly object destinations
    cdef readonly uint64_t started  # changes whenever a call is made
    cdef readonly ExecutorBase _executor
    cdef public str _disabled
    cdef public object probe
    cdef CodecBase codec
    cdef object devices, timers, promise_type, running_call, opened_context, nesting_depth, events, loaded

    def __init__(
        self, core, CodecBase codec not None, destinations, promise_type, running_call, opened_context, nesting_depth,
        events, loaded
    ):
        self._executor, self.devices, self.timers = core.executor, core.devices, core.timers
        self.codec, self.destinations, self.promise_type = codec, destinations, promise_type
        self.running_call, self.opened_context, self.events = running_call, opened_context, events
        self.nesting_depth, self.loaded = nesting_depth, loaded

    # Supplied by the subclass, in agent/_calls/caller.py.

    def notify(self, peer, envelope):
        """Send a control message from any code, a finalizer's included."""
        raise NotImplementedError

    def _describe_code(self, call):
        """Tell the callee which code this worker has loaded, since that may have changed."""
        raise NotImplementedError

    def _await_credit(self, call, size):
        """Block until the call has its credit, or raise."""
        raise NotImplementedError

    def _send_later(self, call, promise, message, deadline, context):
        """Have another thread `_send` a call that a finalizer has made, in the middle of work that sending needs."""
        raise NotImplementedError

    def _await_transfer(self, call, message):
        """The answer is here: `_queue_answer` it when its device tensors have come too."""
        raise NotImplementedError

    def _time_out(self, call):
        """End a call whose time is up. It runs on the timers' thread."""
        raise NotImplementedError

    def _on_loss(self, peer):
        """Fail the calls that a lost peer has not answered."""
        raise NotImplementedError

    def _fail_to_complete(self, call, promise, cause):
        """End a call whose answer could not be handed over."""
        raise NotImplementedError

    def _unpackable(self, call, cause):
        """The error for a request that could not be pickled."""
        raise NotImplementedError

    def _unopenable(self, call, cause):
        """The error for a result that could not be unpickled."""
        raise NotImplementedError

    def call(self, peer, tuple request, double timeout, envelope=None, Encoded encoded=None, bint private=False):
        """Send (function, args, kwargs). Raises if it cannot be sent, unless the peer is gone.

        If the request has been `encoded` already, `request` only gives the call its name. `private` is as for
        a promise.
        """
        return self.call_held(peer, request, timeout, envelope, encoded, private)

    def call_sync(self, peer, tuple request, double timeout, envelope=None):
        """As `result_or_cancel` of a `call`."""
        future = self.call_held(peer, request, timeout, envelope, None, True)
        try:
            if not future._done:
                (<PendingCall>future._call).collect()
            if not future._done or future._failure is not None or future._fence is not None:
                future.wait()
        except BaseException as error:
            if not is_refusal_to_wait(error):
                future.cancel()
            raise
        return future._value

    cdef call_held(self, peer, tuple request, double timeout, envelope, Encoded encoded, bint private):
        collect_early()
        held = running_slot == NULL and hold()
        future = None
        try:
            future = self.start(peer, request, timeout, envelope, encoded, private)
        finally:
            if held:
                try:
                    release(held)
                except BaseException:
                    if future is not None:  # nobody will get it, so nobody else could cancel it
                        future.cancel()
                    raise
        return future  # from inside the `try`, Cython would leak it whenever a signal's handler raises

    cpdef require_enabled(self):
        if self._disabled:
            raise RpcError(self._disabled)

    cdef start(self, peer, tuple request, double timeout, envelope, Encoded encoded, bint private):
        """Signals are held, but for the pickling and the wait for credit, at which nothing has been taken."""
        self.require_enabled()
        cdef PendingCall call = PendingCall.__new__(PendingCall)
        cdef double deadline = now() + timeout
        self.started += 1
        call.id, call.caller, call.peer, call.timeout = self.started, self, peer, timeout
        call.to, call.name = state_of(peer, self.destinations), name_of(request[0])
        probe = self.probe
        if probe is not None:
            probe(self.events.CALLED, peer, call.id, call.name)
        if envelope is None:
            envelope = new_envelope()
        else:
            call.on_reference = bool(envelope.target)
            call.quiet = bool(envelope.creates)  # nobody holds this future; `to_here` tells
        context = self.address(call, envelope)
        bounds = self.devices.bounds
        call.streams = self.devices.current_streams() if bounds else ()
        cdef OutgoingMessage message
        try:
            if encoded is None:
                message = self.codec.pack_request(peer, envelope, request)
            else:
                message = self.codec.pack_encoded(peer, envelope, encoded, True)
        except Exception as error:
            if raised_by_handler(error):
                raise
            raise self._unpackable(call, error) from error
        if probe is not None:
            probe(self.events.REQUEST_PACKED, peer, call.id, message.size - OVERHEAD)
        cdef PromiseBase promise = self.promise_type(bounds, call, private)
        if reentered():
            self._send_later(call, promise, message, deadline, context)
            return promise.future
        if call.to.code_version != <uint64_t>self.loaded.version:
            self._describe_code(call)
        if call.to.waiting or not call.to.window.try_take(call.channel, message.size):
            self._await_credit(call, message.size)
        call.promise = promise
        self._send(call, message, deadline, context)
        return promise.future

    cdef address(self, PendingCall call, envelope):
        """Say in `envelope` what the call is, and where it is made. Returns its autograd context."""
        cdef uint64_t depth
        envelope.kind, envelope.call_id, envelope.timeout = REQUEST, call.id, call.timeout
        context = self.opened_context.get()
        cdef IncomingCall outer = self.running_call.get()
        if outer is None:
            depth = self.nesting_depth.get()
        else:
            depth = outer.depth + 1
            if context is None:
                context = outer.context
        if depth:
            envelope.depth = depth
        if context is not None:
            envelope.autograd_context = context.id
        if not grad_enabled():
            envelope.no_grad = True
        call.channel = channel_of(call.on_reference, depth)
        return context

    cpdef _send(self, PendingCall call, OutgoingMessage message, double deadline, context):
        """The call has its credit, which goes back if this raises."""
        cdef dict unanswered = call.to.unanswered
        peer, probe = call.peer, self.probe
        if probe is not None:
            probe(self.events.REQUEST_ADMITTED, peer, call.id, None)
        call.to.counters.calls_made += 1
        unanswered[call.id] = call
        try:
            if call.timeout:
                call.bucket = self.timers.at(deadline, call)
            if running_slot != NULL:
                call.siblings = (<Slot>running_slot).calls
                call.siblings.add(call)
            if peer.departure is None:
                self.codec.ship(peer, message, len(unanswered) > REQUEST_BURST)
        except BaseException:
            unanswered.pop(call.id, None)
            call.to.credit.give_back(call.channel, message.size)
            call.take_promise()
            raise
        if peer.departure is not None:
            self._on_loss(peer)
        elif call.promise is None:  # it timed out while it was being sent, and that news went first
            call.cancel(True)
        if probe is not None:
            probe(self.events.REQUEST_SENT, peer, call.id, None)
        if context is not None:
            context.reached(peer)

    def _on_answer(self, peer, envelope, parts):
        call_id = envelope.call_id
        if self.probe is not None:
            self.probe(self.events.ANSWER_ARRIVED, peer, call_id, None)
        cdef IncomingMessageBase message = self.codec.accept(peer, envelope, parts)
        cdef PendingCall call = (<Destination?>state_of(peer, self.destinations)).unanswered.get(call_id)
        if call is None:
            return
        if message.device_bytes is None:
            self._queue_answer(call, message)
        else:
            self._await_transfer(call, message)

    cpdef _queue_answer(self, PendingCall call, IncomingMessageBase message):
        if call.promise is not None:
            call.answer, call.collected = message, call.collector == PyThread_get_thread_ident()
            if call.collected:
                pass
            elif self.can_complete_here(call, message):
                self.complete(call)
            else:
                self._executor.submit(self._executor.replies, call._complete)
        if call.on_late_answer is not None:
            call.on_late_answer()
        call.to.unanswered.pop(call.id, None)  # last, so that this worker never looks idle in between

    cdef bint can_complete_here(self, PendingCall call, IncomingMessageBase message) except -1:
        """Whether the thread that has read an answer may open it too, which costs less than a job.

        That must be quick, and run none of the user's code. Torch is in no mode on a pool's thread as it reads.
        """
        if self.devices.bounds or call.promise.future._watchers or message.envelope.kind != RESULT:
            return False
        if message.size == OVERHEAD:
            return True
        is_plain = message.pickle and message.pickle[0] == PLAIN_FORM
        return is_plain and not message.parts and message.ticket is None and self._executor.is_reading_here()

    cdef complete(self, PendingCall call):
        """The call keeps its answer only if a signal's handler cuts this short."""
        cdef IncomingMessageBase message = call.answer
        cdef PromiseBase promise = call.promise
        call.answer = None
        if self.probe is not None:
            self.probe(self.events.ANSWER_DEQUEUED, call.peer, call.id, None)
        try:
            if self.devices.bounds:
                with self.devices.answer_streams(message.envelope, call.streams):
                    self.settle(call, message)
            else:
                self.settle(call, message)
        except BaseException as error:
            if raised_by_handler(error):
                call.answer = message
                raise
            self._fail_to_complete(call, promise, error)

    cdef settle(self, PendingCall call, IncomingMessageBase message):
        """Unpickle the answer, while the timeout still runs, and end the call with it."""
        value = error = None
        if message.envelope.kind != RESULT:
            error = interruptible(message.open_exception, call, call.peer.name)
        elif message.size > OVERHEAD:
            try:
                value = interruptible(message.open)
            except BaseException as cause:
                if raised_by_handler(cause):
                    raise
                error = self._unopenable(call, cause)
        cdef PromiseBase promise = call.take_promise()
        if promise is None:
            return
        if error is not None:
            call.to.counters.calls_failed += 1
        if self.probe is not None:
            self.probe(self.events.COMPLETED, call.peer, call.id, error)
        if promise.settle_result(value) if error is None else promise.settle_exception(error, seen=call.quiet):
            self._run_callbacks(promise)

    cpdef _run_callbacks(self, PromiseBase promise):
        if promise.has_callbacks():
            self._executor.submit(self._executor.callbacks, promise.run_callbacks)
        else:
            promise.run_callbacks()


cdef name_of(function):
    """What has no `__name__` is a method's name, None for a fetch, or a callable object."""
    name = getattr(function, "__name__", None)
    if name:
        return name
    return function if function is None or type(function) is str else type(function).__name__
