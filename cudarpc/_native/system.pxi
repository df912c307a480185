# The calls into Linux that Cython has no declarations for, and the clock.

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t *mutex, const void *attributes)
    int pthread_mutex_lock(pthread_mutex_t *mutex)
    int pthread_mutex_unlock(pthread_mutex_t *mutex)

cdef extern from "<poll.h>" nogil:
    enum: POLLIN, POLLOUT
    struct pollfd:
        int fd
        short events
    int poll(pollfd *descriptors, unsigned long count, int milliseconds)

cdef extern from "<sys/epoll.h>" nogil:
    enum: EPOLLIN, EPOLLOUT, EPOLLONESHOT, EPOLL_CTL_MOD
    ctypedef union epoll_data_t:
        int fd
    struct epoll_event:
        uint32_t events
        epoll_data_t data
    int epoll_ctl(int epoll, int operation, int fd, epoll_event *event)
    int epoll_wait(int epoll, epoll_event *events, int count, int milliseconds)

cdef extern from "<sys/eventfd.h>" nogil:
    int eventfd_write(int fd, uint64_t value)

cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_MORE, MSG_NOSIGNAL
    struct msghdr:
        iovec *msg_iov
        size_t msg_iovlen
    ssize_t recv(int fd, void *data, size_t size, int flags)
    ssize_t send(int fd, const void *data, size_t size, int flags)
    ssize_t sendmsg(int fd, const msghdr *message, int flags)

cdef extern from * nogil:
    """
    #define load_acquire(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define store_release(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #define swap_if(place, expected, value) __sync_bool_compare_and_swap(place, expected, value)
    #define rewrite_byte(place) __atomic_fetch_or((volatile char *)(place), 0, __ATOMIC_RELAXED)
    #define fail_with(number) (errno = (number), -1)
    #define product_overflows(a, b, product) __builtin_mul_overflow(a, b, product)
    #define add_atomically(place, value) __atomic_add_fetch(place, value, __ATOMIC_RELAXED)
    """
    int64_t add_atomically(int64_t *place, int64_t value)
    bint product_overflows(int64_t a, int64_t b, int64_t *product)
    int fail_with(int number)
    uint64_t load_acquire(const uint64_t *place)
    void store_release(uint64_t *place, uint64_t value)
    bint swap_if(void **place, void *expected, void *value)
    void rewrite_byte(char *place)


cdef inline double now() noexcept nogil:
    """The seconds on the clock of `time.monotonic`."""
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cdef inline bint is_ready(int fd, short events, int milliseconds) noexcept nogil:
    """Whether `fd` becomes ready, or fails, within so long."""
    cdef pollfd watched = pollfd(fd, events)
    return poll(&watched, 1, milliseconds) > 0


cdef object os_error(int number):
    return OSError(number, os.strerror(number))
