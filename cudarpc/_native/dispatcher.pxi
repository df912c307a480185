# The dispatcher, which hands each message that arrives to the part of the worker that deals with it.


@cython.final
cdef class Dispatcher:
    """A table of receivers, by an envelope's kind or, for a control message, by the name of its field."""

    cdef readonly dict receivers

    def __cinit__(self):
        self.receivers = {}

    def register(self, receivers):
        """Before the worker joins."""
        self.receivers.update(receivers)

    def dispatch(self, peer, envelope, parts):
        piggybacked = envelope.piggybacked
        if piggybacked:
            for control in piggybacked:
                self.receivers[control.WhichOneof("control")](peer, control, ())
        self.receivers[envelope.kind or envelope.WhichOneof("control")](peer, envelope, parts)


cdef inline state_of(peer, per_peer):
    """`per_peer[peer]` of a `PerPeer`, with no Python but for the first use."""
    state = (<dict?>per_peer.states).get(<uintptr_t><PyObject *>peer)
    return per_peer[peer] if state is None else state
