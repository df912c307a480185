# Keeps an actor's jobs on one thread, its home, since cuDNN's plans and Inductor's graphs belong to a thread.
#
# The thread of the pool that runs an actor's first job becomes its home. It then runs no other kind of job, so
# the actor never waits for it, and it returns to the pool when its last actor is freed. Past MOST_HOMES, a new
# actor shares the home that has been idle for longest. An actor that finds another at work in its home moves.

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t *semaphore, int between_processes, unsigned int value)
    int sem_post(sem_t *semaphore)
    int sem_wait(sem_t *semaphore)

cdef enum:
    MOST_HOMES = 64


@cython.final
@cython.no_gc
cdef class Home:
    """A thread that runs only the jobs that are handed to it."""

    cdef object handed  # those that have not started, each with a slot of its queue
    cdef void *serving  # the affinity of the job that it is running or has been handed
    cdef Py_ssize_t residents
    cdef uint64_t last_used
    cdef bint blocked  # its job is waiting for a future
    cdef bint asleep, closed
    cdef sem_t alarm

    def __cinit__(self):
        self.handed = deque()
        sem_init(&self.alarm, 0, 0)

    cdef void sleep(self) noexcept:
        """Until `wake`, or perhaps less long."""
        self.asleep = True
        with nogil:
            sem_wait(&self.alarm)
        self.asleep = False

    cdef void wake(self) noexcept:
        if self.asleep:
            self.asleep = False
            sem_post(&self.alarm)

    cdef void close(self) noexcept:
        """Send the thread back to the pool, once it has run what it has been handed."""
        self.closed = True
        self.wake()


@cython.final
@cython.no_gc
cdef class Affinity:
    """Jobs that are submitted with the same affinity run on one thread. They must come one at a time."""

    cdef Home home

    def __dealloc__(self):
        self.move_to(None)

    cdef void move_to(self, Home home) noexcept:
        if self.home is not None:
            self.home.residents -= 1
            if not self.home.residents:
                self.home.close()
        if home is not None:
            home.residents += 1
        self.home = home

    cdef Home find_home(self, list homes):
        """The home that can take the next job now. None leaves that job to the pool."""
        cdef Home home = self.home
        if home is not None and (home.closed or (home.serving != NULL and home.serving != <void *>self)):
            self.move_to(None)
        if self.home is None and len(homes) >= MOST_HOMES:
            self.move_to(longest_idle(homes))
        # What blocks it is a finalizer that came after the last turn, and that may be waiting for this very job.
        return None if self.home is None or self.home.blocked else self.home


cdef Home longest_idle(list homes):
    cdef Home home, found = None
    for home in homes:
        if home.serving == NULL and not home.closed and (found is None or home.last_used < found.last_used):
            found = home
    return found


@cython.final
cdef class PinnedJob:
    """A job with an affinity."""

    cdef object job
    cdef JobQueue queue
    cdef Affinity affinity
