# Writes frames to a non-blocking socket from any thread, without waiting for a slow peer.
#
# A sender writes straight from the tensors' memory for as long as the socket keeps taking bytes. What is left
# is copied into a backlog, which the executor writes when the socket has room.
#
# In a burst, small frames are left in the backlog on purpose, and share a write. The executor is woken for
# them at once, and gets the GIL as soon as the sender stops being busy.

cdef enum:
    BUFFERS_AT_ONCE = 128
    BATCH_FRAMES = 64
    WORTHWHILE_FRAMES = 4
    HELD_FRAME_BYTES = 4 << 10
    # How long a lane that takes nothing may stall a sender, before copying the rest is the better deal.
    STALL_MS = 25
    LONG_STALL_MS = 2000  # if there is no memory for that copy, before the message is abandoned

STALL_SECONDS, LONG_STALL_SECONDS = STALL_MS / 1000.0, LONG_STALL_MS / 1000.0


@cython.final
cdef class SocketWriter:
    """The writing half of a socket lane."""

    cdef TlsStream tls
    cdef object pool, failed, backlog, reserve, lock
    cdef ExecutorBase executor
    cdef Backoff holding
    cdef bint writing, awaiting_room, executor_due
    cdef bint stuck  # a long wait for room was in vain, and none has come since
    cdef Py_ssize_t held  # how many frames have been held back since the executor was woken for the first
    cdef public bint open
    cdef readonly int fd

    def __cinit__(self, int fd, TlsStream tls, ExecutorBase executor not None, pool, failed):
        """`tls` is None, or the stream through which the bytes must go."""
        self.tls, self.executor, self.pool, self.failed = tls, executor, pool, failed
        self.backlog = deque()
        self.reserve = mmap.mmap(-1, 2 * PIECE_BYTES + INBOX_BYTES, mmap.MAP_PRIVATE)  # untouched until needed
        self.lock = tracked_lock()
        self.holding = Backoff()
        self.open = True
        self.fd = os.dup(fd)  # so that epoll arms each direction on its own
        executor.watch(self.fd, self._on_room)

    def backlogged(self):
        return self.open and (self.writing or bool(self.backlog))

    cpdef write_head(self, bytes head, bint more):
        """A frame with no parts."""
        cdef Py_ssize_t sent, size = len(head)
        cdef iovec vector
        if not self.open:
            return
        if self.writing:  # another thread, or this one under a finalizer, which looks at the backlog next
            self.backlog.append(head)
        elif more and size < HELD_FRAME_BYTES and self.holding.worth_trying():
            self.backlog.append(head)
            self.held += 1
            if not self.executor_due:
                self.executor_due = True
                self.executor.arm(self.fd, EPOLLOUT)
            elif len(self.backlog) >= BATCH_FRAMES:
                self.flush()
        elif self.backlog or not self.is_quick(size):
            self.backlog.append(head)
            self.flush()
        else:
            if self.tls is None:
                sent = send(self.fd, PyBytes_AS_STRING(head), size, MSG_NOSIGNAL)
            else:
                vector = iovec(PyBytes_AS_STRING(head), size)
                sent = self.tls.transmit(&vector, 1)
            if sent < size:
                self.backlog.append(head[max(sent, 0) :])
                self.flush()

    cpdef bint write(self, list buffers) except -1:
        """Write one frame. False, with none of it written, if the peer takes nothing and no copy fits.

        A large frame waits its turn while the peer keeps up, to save a copy.
        """
        cdef int stall = STALL_MS if total_size(buffers) >= LARGE else 0
        if self.write_or_keep(buffers, stall):
            return True
        if not self.stuck and self.write_or_keep(buffers, LONG_STALL_MS):
            return True
        self.stuck = self.awaiting_room
        return False

    cdef bint write_or_keep(self, list buffers, int stall) except -1:
        cdef bint taken = True
        if (self.awaiting_room and stall != LONG_STALL_MS) or not self.begin(stall):
            taken = self.keep(buffers)
        else:
            try:
                unsent = deque(buffers)
                if not (self.open and self.drain(self.backlog, stall)):
                    taken = self.keep(buffers)
                elif not self.drain(unsent, stall):
                    self.keep_rest(list(unsent))
            except OSError as error:
                self.failed(f"its connection failed ({describe(error)})")
            except BaseException as error:
                self.failed(f"a message to it was cut short ({describe(error)})")
                raise
            finally:
                self.end()
        self.flush()
        return taken

    def release(self):
        """Once this returns, no thread is using the socket to write, or will."""
        self.open = False
        with self.lock:
            self.executor.unwatch(self.fd)
            os.close(self.fd)
            self.backlog.clear()

    def _on_room(self):
        if self.held:
            self.holding.record(self.held >= WORTHWHILE_FRAMES)
        self.held, self.awaiting_room, self.executor_due, self.stuck = 0, False, False, False
        self.flush()

    cdef bint begin(self, int milliseconds) except -1:
        """Become the one who writes, unless somebody else stays so for that long."""
        if self.writing and (not milliseconds or held_here(self.lock)):
            return False
        if not self.lock.acquire(True, milliseconds / 1000.0):
            return False
        self.writing = True
        return True

    cdef end(self):
        """The caller must then `flush`, so that nothing which was queued meanwhile is stranded."""
        self.writing = False
        self.lock.release()

    cdef inline bint is_quick(self, Py_ssize_t size) noexcept:
        """Whether to write with the GIL held.

        In a burst of calls, letting go of it for each small write hands it to the thread that reads the
        answers and back, which costs several times the write.
        """
        return size <= QUICK_BYTES and not self.executor.far_behind()

    cdef bint keep(self, list buffers) except -1:
        """Copy a frame to the end of the backlog. False if there is no memory to spare."""
        try:
            if self.open:
                self.backlog.append(self.pool.copy_of(buffers, True))
        except MemoryError:
            return False
        return True

    cdef keep_rest(self, list buffers):
        """Copy what is left of a frame that has been begun, and so must be ended."""
        try:
            rest = self.pool.copy_of(buffers, True)
        except MemoryError:  # the reserve is free, since the backlog was written before this frame began
            rest = memoryview(self.reserve)[: total_size(buffers)]
            copy_into(rest, buffers)
        self.backlog.appendleft(rest)

    cdef flush(self):
        while self.backlog and not self.awaiting_room and self.begin(0):
            try:
                if not self.open:
                    self.backlog.clear()
                elif not self.write_some(self.backlog):
                    self.awaiting_room = True
                    self.executor.arm(self.fd, EPOLLOUT)
            except OSError as error:
                self.failed(f"its connection failed ({describe(error)})")
            finally:
                self.end()

    cdef bint drain(self, queue, int milliseconds) except -1:
        """Write all of `queue`, unless the socket stays full for so long."""
        cdef bint has_room
        while queue:
            if not self.write_some(queue):
                with nogil:
                    has_room = milliseconds and is_ready(self.fd, POLLOUT, milliseconds)
                if not has_room:
                    return False
        return True

    cdef bint write_some(self, queue) except -1:
        """Write what the socket takes from the front of `queue`. False if the socket is full."""
        # Other threads append meanwhile, which an iterator would not survive.
        cdef Py_ssize_t index, sent
        cdef list buffers = [queue[index] for index in range(min(len(queue), <Py_ssize_t>BUFFERS_AT_ONCE))]
        try:
            sent = self.send_buffers(buffers)
        except BlockingIOError:
            return False
        for buffer in buffers:
            if sent < len(buffer):
                queue[0] = memoryview(buffer)[sent:]
                break
            sent -= len(buffer)
            queue.popleft()
        return True

    cdef Py_ssize_t send_buffers(self, list buffers) except -1:
        cdef Py_buffer[BUFFERS_AT_ONCE] views
        cdef iovec[BUFFERS_AT_ONCE] vectors
        cdef Py_ssize_t sent, count = 0, size = 0
        try:
            for buffer in buffers:
                PyObject_GetBuffer(buffer, &views[count], PyBUF_SIMPLE)
                vectors[count] = iovec(views[count].buf, views[count].len)
                size += views[count].len
                count += 1
            if self.is_quick(size):
                sent = self.send_vectors(vectors, count)
            else:
                with nogil:
                    sent = self.send_vectors(vectors, count)
            if sent < 0:
                raise os_error(errno)
            return sent
        finally:
            while count:
                count -= 1
                PyBuffer_Release(&views[count])

    cdef inline Py_ssize_t send_vectors(self, iovec *vectors, Py_ssize_t count) noexcept nogil:
        cdef msghdr message
        if self.tls is not None:
            return self.tls.transmit(vectors, count)
        memset(&message, 0, sizeof(message))
        message.msg_iov, message.msg_iovlen = vectors, count
        return sendmsg(self.fd, &message, MSG_NOSIGNAL)
