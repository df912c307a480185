# The common path of the codec, which puts a value into a message and takes it out again.

cdef enum:
    INLINE_PICKLE = 32 << 10
    FEW_PARTS = 1024

cdef object REQUEST = Envelope.KIND_REQUEST, RESULT = Envelope.KIND_RESULT, ERROR = Envelope.KIND_ERROR
cdef object new_envelope = Envelope
cdef Encoded NOTHING = Encoded()

# The edges of tensors that require grad and do not stay attached. A higher one has a slot in the message's ticket.
DETACHED, OWN_LEAF = 0, 1
cdef object opening_ticket = ContextVar("ticket")


cpdef arrive(tensor, edge):
    """Give a tensor of the message that is being opened the place in autograd that `Gradients.attach` chose."""
    if edge > OWN_LEAF:
        return opening_ticket.get()(tensor, edge)
    tensor.requires_grad = edge == OWN_LEAF  # a lazy parameter refuses the method
    return tensor


@cython.final
cdef class OutgoingMessage:
    """A message that is ready to go. Its parts are still the sender's own memory."""

    cdef readonly object envelope
    cdef readonly Encoded encoded
    cdef readonly Py_ssize_t size
    cdef public object parts, transfer


cdef OutgoingMessage outgoing(envelope, Encoded encoded, parts, Py_ssize_t payload):
    cdef OutgoingMessage message = OutgoingMessage.__new__(OutgoingMessage)
    message.envelope, message.encoded, message.parts, message.size = envelope, encoded, parts, payload + OVERHEAD
    return message


cdef class IncomingMessageBase:
    """A message that has arrived. It can be opened once `device_bytes`, if any, is complete."""

    cdef readonly object envelope, parts, references, device_bytes
    cdef readonly Py_ssize_t size  # equal to the `size` of the `OutgoingMessage` that it was
    cdef bytes pickle
    cdef object ticket

    # Supplied by the subclass, in agent/_calls/codec.py.

    def _decode(self, pieces, buffers, references, device_bytes):
        """The value of the pickle in `pieces`, given all that travelled outside it."""
        raise NotImplementedError

    def _function_named(self, name):
        """The function that a request names. Finding it may import a module."""
        raise NotImplementedError

    def open_exception(self, subject, sender):
        """What `pack_error` packed, or a stand-in. `subject` is the call, as error messages name it."""
        raise NotImplementedError

    cpdef open(self):
        """Unpickle, which runs user code. Device tensors become safe on the current streams."""
        if self.ticket is None:
            return self.open_value()
        outer = opening_ticket.set(self.ticket)
        try:
            return self.open_value()
        finally:
            opening_ticket.reset(outer)

    cdef open_value(self):
        if self.size == OVERHEAD:
            return None
        if type(self.parts) is LostParts:
            raise self.parts.error()
        if self.pickle and self.pickle[0] == PLAIN_FORM and self.device_bytes is None:
            return decode_plain(self.pickle, self.parts)
        device_bytes = () if self.device_bytes is None else self.device_bytes.wait().unpack()
        if self.pickle:
            return self._decode((self.pickle,), self.parts, self.references, device_bytes)
        count = self.envelope.pickle_parts
        return self._decode(self.parts[:count], self.parts[count:], self.references, device_bytes)

    cdef open_request(self):
        function = self.envelope.function
        if not function:
            return self.open() or (None, (), None)
        if not self.envelope.target:
            function = self._function_named(function)
        arguments = self.open()
        return (function, (), None) if arguments is None else (function, arguments[1:], arguments[0])


cdef class CodecBase:
    """The encoder and decoder of one worker's messages."""

    cdef readonly object devices, gradients, _references
    cdef object counters, releases, attach, message_type
    cdef Encoder encoder

    def __init__(self, core, references, gradients, Encoder encoder not None, type message_type):
        self.devices, self.counters, self.releases = core.devices, core.counters, core.releases
        self.gradients, self._references = gradients, references
        self.encoder, self.attach, self.message_type = encoder, gradients.attach, message_type

    # Supplied by the subclass, in agent/_calls/codec.py.

    def _check(self, peer, size, parts, encoded):
        """Raise if a message that is large, or has many parts or any attachments, cannot be sent."""
        raise NotImplementedError

    def pack_error(self, peer, envelope, error):
        """The message of an exception with its text, or of only the text if the exception cannot travel."""
        raise NotImplementedError

    def pack(self, peer, envelope, value):
        """Everything that can fail. Pass what it raises through `explain`."""
        return self.pack_value(peer, envelope, value)

    cdef OutgoingMessage pack_request(self, peer, envelope, tuple request):
        """Signals are held, but for the pickling."""
        function, args, kwargs = request
        if function is None:  # a fetch
            return outgoing(envelope, NOTHING, (), 0)
        name = function if type(function) is str else peer.function_names.of(function)
        if not name:
            return interruptible(self.pack, peer, envelope, request)
        envelope.function = name
        if args or kwargs:
            return interruptible(self.pack, peer, envelope, (kwargs or None, *args))
        return outgoing(envelope, NOTHING, (), 0)

    cdef OutgoingMessage pack_value(self, peer, envelope, value):
        if value is None and not self.devices.bounds:
            return outgoing(envelope, NOTHING, (), 0)
        cdef bint is_request = envelope.kind == REQUEST
        recipient = peer.request_recipient if is_request else peer.reply_recipient
        cdef Encoded encoded = self.encoder.encode(value, recipient, 0, self.attach, (peer, envelope))
        return self.pack_encoded(peer, envelope, encoded, is_request)

    cdef OutgoingMessage pack_encoded(self, peer, envelope, Encoded encoded, bint is_request):
        cdef list parts = encoded.buffers
        cdef Py_ssize_t size = len(encoded.pieces[0])
        if len(encoded.pieces) == 1 and size <= INLINE_PICKLE:
            envelope.pickle = encoded.pieces[0]
        else:
            envelope.pickle_parts = len(encoded.pieces)
            parts, size = encoded.pieces + parts, 0
        size += total_size(parts)
        for tensor in encoded.device_tensors:
            size += tensor.nbytes
        if size > peer.max_message_bytes or len(parts) > FEW_PARTS or encoded.device_tensors or encoded.references:
            self._check(peer, size, parts, encoded)
        cdef OutgoingMessage message = outgoing(envelope, encoded, parts, size)
        if encoded.device_tensors or (not is_request and self.devices.bounds):
            message.transfer = self.devices.capture(peer, envelope, encoded.device_tensors)
        return message

    cpdef ship(self, peer, OutgoingMessage message, bint more=False):
        """`more` is as for `Lane.send`."""
        if message.encoded.references:
            message.envelope.forks.extend(self._references.export(message.encoded.references, peer))
        if message.encoded.export is not None:
            self.gradients.issue_ticket(peer, message.envelope, message.encoded.export)
        if message.size > OVERHEAD:
            self.counters[peer.name].bytes_sent += message.size - OVERHEAD
        if self.releases.flush_scheduled:
            self.releases.send_piggybacked(peer, message.envelope, message.parts, more)
        else:
            peer.lane.send(message.envelope, message.parts, more)
        if message.transfer is not None:
            self.devices.send(message.transfer)

    cpdef IncomingMessageBase accept(self, peer, envelope, parts):
        cdef IncomingMessageBase message = self.message_type()
        message.envelope, message.parts, message.pickle, message.references = envelope, parts, envelope.pickle, ()
        message.size = OVERHEAD + len(message.pickle) + total_size(parts)
        if type(parts) is LostParts:
            message.size += parts.size
        if message.size == OVERHEAD:
            return message
        forks = envelope.forks
        if forks:
            message.references = self._references.adopt(forks)
        if envelope.ticket:
            message.ticket = self.gradients.accept_ticket(peer, envelope)
        if envelope.transfer_id:
            message.device_bytes = self.devices.expect(peer, envelope)
            for tensor in envelope.device_tensors:
                message.size += tensor.size
        self.counters[peer.name].bytes_received += message.size - OVERHEAD
        return message
