# The bytes of a TLS connection whose handshake is over. OpenSSL makes and opens the records, in memory, and this
# moves them to and from the socket. A record has at most 16 KiB, so the loops over them run without the GIL.

cdef enum:
    RECORD_BYTES = 16 << 10
    # Of plain text for each write to the socket. The peer decrypts one batch while we encrypt the next.
    BATCH_BYTES = 8 * RECORD_BYTES
    STAGING_BYTES = BATCH_BYTES + RECORD_BYTES

ctypedef int (*Transfer)(void *handle, void *data, int size) noexcept nogil
ctypedef void *(*NewBio)(const void *data, int size) noexcept nogil
ctypedef long (*SetEofReturn)(void *bio, int value) noexcept nogil
ctypedef void (*SetBio)(void *ssl, void *incoming, void *outgoing) noexcept nogil
ctypedef long (*Unread)(void *bio, char **start) noexcept nogil
ctypedef int (*WantsRead)(void *ssl) noexcept nogil
ctypedef void (*ClearErrors)() noexcept nogil


@cython.final
cdef class TlsStream:
    """Behaves as a non-blocking socket. One thread may send while another receives."""

    cdef object owner
    cdef int fd
    cdef void *ssl
    cdef void *outgoing  # the BIO to which `ssl` writes records
    cdef Transfer ssl_read, ssl_write, bio_read
    cdef NewBio new_bio
    cdef SetEofReturn set_eof_return
    cdef SetBio set_bio
    cdef Unread unread
    cdef WantsRead wants_read
    cdef ClearErrors clear_errors
    cdef pthread_mutex_t mutex  # of OpenSSL's objects. Its holder never waits for the GIL or the socket.
    cdef char *received
    cdef char *gathered
    cdef char *staged
    cdef Py_ssize_t start, end  # of what is staged and the socket has not taken
    cdef int flags  # to send that with. MSG_MORE keeps the end of a batch from taking a packet of its own.
    cdef Py_ssize_t encrypted  # how many of the next bytes to send are in those records already
    cdef bint holds_bytes  # whether there may be more to receive, of which epoll cannot know

    def __cinit__(self, int fd, owner, uintptr_t ssl, uintptr_t outgoing, address_of):
        """`owner` keeps OpenSSL's objects alive, and `address_of(name)` is that of one of its functions."""
        self.fd, self.owner, self.holds_bytes = fd, owner, True
        self.ssl, self.outgoing = <void *>ssl, <void *>outgoing
        self.ssl_read = <Transfer><uintptr_t>address_of("SSL_read")
        self.ssl_write = <Transfer><uintptr_t>address_of("SSL_write")
        self.bio_read = <Transfer><uintptr_t>address_of("BIO_read")
        self.new_bio = <NewBio><uintptr_t>address_of("BIO_new_mem_buf")
        self.set_eof_return = <SetEofReturn><uintptr_t>address_of("BIO_set_mem_eof_return")
        self.set_bio = <SetBio><uintptr_t>address_of("SSL_set_bio")
        self.unread = <Unread><uintptr_t>address_of("BIO_get_mem_data")
        self.wants_read = <WantsRead><uintptr_t>address_of("SSL_want_read")
        self.clear_errors = <ClearErrors><uintptr_t>address_of("ERR_clear_error")
        pthread_mutex_init(&self.mutex, NULL)
        self.received = <char *>malloc(2 * STAGING_BYTES + RECORD_BYTES)
        if self.received == NULL:
            raise MemoryError
        self.staged = self.received + STAGING_BYTES
        self.gathered = self.staged + STAGING_BYTES

    def __dealloc__(self):
        free(self.received)

    def send(self, bytes data):
        cdef iovec vector = iovec(PyBytes_AS_STRING(data), len(data))
        cdef Py_ssize_t count = self.transmit(&vector, 1)
        if count < 0:
            raise os_error(errno)
        return count

    def recv_into(self, space):
        cdef Py_buffer view
        PyObject_GetBuffer(space, &view, PyBUF_WRITABLE)
        cdef Py_ssize_t count = self.receive(<char *>view.buf, view.len, True)
        PyBuffer_Release(&view)
        if count < 0:
            raise os_error(errno)
        return count

    @cython.nonecheck(False)
    cdef Py_ssize_t transmit(self, iovec *vectors, Py_ssize_t count) noexcept nogil:
        """As `sendmsg`, and it uses up `vectors`. The next call must begin with the bytes that were not sent.

        Bytes count as sent only once the socket has all of their records, so none is ever stranded here.
        """
        cdef iovec *last = vectors + count
        cdef Py_ssize_t step, sent = 0
        while self.flush():
            while vectors < last and (self.encrypted or not vectors.iov_len):
                step = min(self.encrypted, <Py_ssize_t>vectors.iov_len)
                vectors[0] = iovec(<char *>vectors.iov_base + step, vectors.iov_len - step)
                self.encrypted -= step
                sent += step
                if not vectors.iov_len:
                    vectors += 1
            if vectors == last:
                return sent
            if not self.encrypt(vectors, last):
                return fail_with(EPROTO)
        return sent if sent else -1

    @cython.nonecheck(False)
    cdef bint encrypt(self, const iovec *vectors, const iovec *last) noexcept nogil:
        """Stage the records of the next batch. Short buffers share a record."""
        cdef char *source
        cdef Py_ssize_t step, size, offset = 0
        cdef bint done = True
        pthread_mutex_lock(&self.mutex)
        while done and vectors < last and self.encrypted <= BATCH_BYTES - RECORD_BYTES:
            source, size = self.gathered, 0
            while vectors < last and size < RECORD_BYTES:
                step = min(<Py_ssize_t>vectors.iov_len - offset, RECORD_BYTES - size)
                if step == RECORD_BYTES:
                    source = <char *>vectors.iov_base + offset
                else:
                    memcpy(source + size, <char *>vectors.iov_base + offset, step)
                size += step
                offset += step
                if offset == <Py_ssize_t>vectors.iov_len:
                    vectors += 1
                    offset = 0
            if size:
                done = self.ssl_write(self.ssl, source, size) == size
                self.end += max(0, self.bio_read(self.outgoing, self.staged + self.end, STAGING_BYTES - self.end))
                self.encrypted += size
        pthread_mutex_unlock(&self.mutex)
        self.flags = MSG_NOSIGNAL | (MSG_MORE if vectors < last else 0)
        if not done:
            self.clear_errors()
        return done and self.end < STAGING_BYTES

    @cython.nonecheck(False)
    cdef bint flush(self) noexcept nogil:
        """Whether the socket has taken all that is staged. If not, `errno` says why."""
        cdef Py_ssize_t count
        while self.start < self.end:
            count = send(self.fd, self.staged + self.start, self.end - self.start, self.flags)
            if count < 0:
                return False
            self.start += count
        self.start = self.end = 0
        return True

    cdef Py_ssize_t receive(self, char *place, Py_ssize_t room, bint from_socket) noexcept nogil:
        """As `recv`. Without `from_socket` it gives only what has been taken from the socket already."""
        cdef Py_ssize_t count, arrived = 0, filled = 0
        while True:
            if arrived or self.holds_bytes:
                count = self.decrypt(arrived, place + filled, room - filled)
                if count < 0:
                    return fail_with(EPROTO)
                filled += count
                self.holds_bytes = filled == room
            # A socket that left room was empty, so a small message costs one system call.
            if filled == room or not from_socket or (filled and 0 < arrived < STAGING_BYTES):
                return filled if filled else fail_with(EAGAIN)
            arrived = recv(self.fd, self.received, STAGING_BYTES, 0)
            if arrived <= 0:
                return filled if filled else arrived

    cdef Py_ssize_t decrypt(self, Py_ssize_t arrived, char *place, Py_ssize_t room) noexcept nogil:
        """Hand OpenSSL what has arrived, and take all that fits. -1 if a record is not the peer's."""
        cdef Py_ssize_t filled = 0
        cdef int count
        cdef void *incoming = NULL
        cdef char *start
        pthread_mutex_lock(&self.mutex)
        if arrived:  # so the last BIO is used up. A new one reads in place, which saves a copy.
            incoming = self.new_bio(self.received, arrived)
            if incoming == NULL:
                filled = -1
            else:
                self.set_eof_return(incoming, -1)  # at its end, more is to come
                self.set_bio(self.ssl, incoming, self.outgoing)
        while 0 <= filled < room:
            count = self.ssl_read(self.ssl, place + filled, min(room - filled, <Py_ssize_t>RECORD_BYTES))
            if count > 0:
                filled += count
                if incoming != NULL and filled < room and not self.unread(incoming, &start):
                    break  # asking OpenSSL would cost as much as a small record
            elif self.wants_read(self.ssl):
                break
            else:
                filled = -1
        pthread_mutex_unlock(&self.mutex)
        if filled < 0:
            self.clear_errors()
        return filled
