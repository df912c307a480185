# The common path of a socket lane: sending an envelope, and reading, by whichever thread is at hand.

cdef enum:
    READS_PER_TURN = 64

cdef double REPLY_SECONDS = 0.002
cdef double SPIN_SECONDS = 0.0003  # waking a thread on an idle core costs more than a small call does


cdef class SocketLaneBase:
    """Frames over one socket, which the executor's threads read, and so may a thread that expects one."""

    cdef readonly SocketWriter _writer
    cdef public FrameReader _reader  # None until the lane has started, and after it has been released
    cdef readonly int _read_fd
    cdef ExecutorBase executor
    cdef TlsStream tls
    cdef object lock
    cdef bint is_being_read, ended, unwatched
    cdef Backoff reply_spins, request_spins, rest_spins

    def __init__(self, int fd, TlsStream tls, ExecutorBase executor not None, pool):
        self._read_fd, self.tls, self.executor = fd, tls, executor
        self.lock = tracked_lock()
        self.reply_spins, self.request_spins, self.rest_spins = Backoff(), Backoff(), Backoff()
        self._writer = SocketWriter(fd, tls, executor, pool, self.close)

    # Supplied by the subclass, in agent/_transport/socket_lane.py.

    def close(self, reason):
        """Stop sending and shut the socket down, so that a reader comes to the end of the stream."""
        raise NotImplementedError

    def _release(self):
        """Close the socket and drop `_reader`. The stream has ended, and no other thread is reading."""
        raise NotImplementedError

    def _report_closed(self):
        """Tell the worker that the lane has ended. No lock is held."""
        raise NotImplementedError

    # The common path.

    def send(self, envelope, parts=(), bint more=False):
        if parts:
            self._send_parts(envelope, lay_out(envelope, parts))
        else:
            self._writer.write_head(head_of(envelope), more)

    def _send_parts(self, envelope, list regions):
        cdef Py_ssize_t index
        for index, frame in enumerate(frames_of(envelope, regions)):
            if index:
                yield_cpu()
            if not self._writer.write(frame):
                self._writer.write_head(abandon(envelope), False)
                return

    def read_here(self, arrived, bint expecting, bint again=False):
        cdef Backoff spins = self.reply_spins if expecting else self.request_spins
        cdef bint spin = self.executor.spins and spins.worth_trying()
        if not (spin or expecting) or self._reader is None or self.is_being_read or not self._writer.open:
            return
        if not self.lock.acquire(False):
            return
        self.is_being_read = True
        try:
            if not self.unwatched:
                self.executor.arm(self._read_fd, 0)
            self.read_until(arrived, spins if spin else None, expecting)
        finally:
            self.is_being_read = False
            self.lock.release()
            self.unwatched = True
            if self.ended or not again:
                self.watch()  # with the GIL held all along, so it is still open

    cpdef watch(self):
        if self.unwatched and self._reader is not None and not self.is_being_read:
            self.unwatched = False
            self.executor.arm(self._read_fd, EPOLLIN)

    def _on_readable(self):
        # epoll reports a hang-up even on a descriptor that is not armed yet, so this may come twice.
        with self.lock:
            if self._reader is None:
                return
            self.is_being_read = True
            try:
                if not self.ended:
                    self.read()
                if not self.ended:
                    self.unwatched = False
                    self.executor.arm(self._read_fd, EPOLLIN)
                    return
                self._release()
            finally:
                self.is_being_read = False
        self._report_closed()

    cdef read_until(self, arrived, Backoff spins, bint expecting):
        cdef double moment = now()
        cdef double spin_until = moment + SPIN_SECONDS if spins is not None else 0
        cdef double until = moment + (REPLY_SECONDS if expecting else SPIN_SECONDS)
        cdef bint readable
        while moment < until and not self.ended and not arrived():
            if moment < spin_until:
                readable = self.spin(spin_until, not expecting)
            else:
                with nogil:
                    readable = is_ready(self._read_fd, POLLIN, 1)
            moment = now()
            if readable:
                self.read()
        if spins is not None:
            spins.record(moment < spin_until)

    cdef bint spin(self, double until, bint unless_jobs) noexcept:
        """Whether bytes come before `until`, and if `unless_jobs` before any job does."""
        cdef const uint64_t *jobs = &self.executor.queued
        with nogil:
            while not is_ready(self._read_fd, POLLIN, 0):
                if now() >= until or (unless_jobs and load_acquire(jobs)):
                    return False
                sched_yield()  # the peer may be waiting for this very core
        return True

    cdef read(self):
        """Deliver what has arrived. At the end of the stream, a pool thread is woken to release the lane."""
        try:
            self.read_into(self._reader)
        except (BlockingIOError, InterruptedError):
            pass
        except EOFError:
            self.end("its connection closed, so its process has probably ended")
        except OSError as error:
            self.end(f"its connection failed ({describe(error)})")
        except BaseException as error:
            self.end(f"what it sent could not be received ({describe(error)})")

    cdef read_into(self, FrameReader reader):
        cdef char *place
        cdef Py_ssize_t room, count
        cdef int turns = READS_PER_TURN
        while turns > 0 or (self.tls is not None and self.tls.holds_bytes):
            room = reader.find_space(&place)
            if room <= INBOX_BYTES:
                count = self.receive(place, room, turns > 0)
            else:
                with nogil:
                    count = self.receive(place, room, turns > 0)
            if count < 0 and errno == EAGAIN:
                # With TLS, the rest of a record may be on its way.
                if self.tls is not None and turns > 0 and reader.unfilled and self.more_comes():
                    continue
                return
            if count <= 0:
                raise os_error(errno) if count else EOFError
            reader.advance(count)
            turns -= 1
            # A job must not wait for the end of a stream of bytes. A socket that leaves room is empty.
            if self.executor.queued or (count < room and not (reader.unfilled and self.more_comes())):
                turns = 0

    cdef inline Py_ssize_t receive(self, char *place, Py_ssize_t room, bint from_socket) noexcept nogil:
        if self.tls is None:
            return recv(self._read_fd, place, room, 0)
        return self.tls.receive(place, room, from_socket)

    cdef bint more_comes(self) noexcept:
        """The rest of a frame is on its way, and may be here sooner than a thread could be woken for it."""
        if not (self.executor.spins and self.rest_spins.worth_trying()):
            return False
        cdef bint hit = self.spin(now() + SPIN_SECONDS, True)
        self.rest_spins.record(hit)
        return hit

    cdef end(self, str reason):
        self.ended = True
        self.close(reason)
