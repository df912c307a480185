# The executor's queues, and what each of its threads does. agent/_runtime/executor.py explains the design.

cdef extern from *:
    "static __thread PyObject *running_slot;"
    PyObject *running_slot  # on a thread of a pool, its `Slot`

cdef enum:
    SPARE_THREADS = 2
    # Waking a thread for each queued job makes them all fight for the GIL. So one thread monitors the
    # backlog, and joins in only if fewer than BRISK jobs were started in its interval.
    MONITOR_INTERVAL_NS = 300_000
    BRISK = 3
    FAR_BEHIND = 1024

# OpenMP and MKL keep their counts of threads by thread, so `torch.set_num_threads` does not reach ours unasked.
cdef object init_num_threads = torch.init_num_threads


@cython.final
cdef class JobQueue:
    """Jobs that wait for a thread, and how many more of them may run at once."""

    cdef object jobs
    cdef readonly Py_ssize_t length, free_slots

    def __cinit__(self, Py_ssize_t slots):
        self.jobs = deque()
        self.free_slots = slots

    cdef inline take(self):
        """The first job, which holds a slot from now on."""
        self.length -= 1
        self.free_slots -= 1
        return self.jobs.popleft()


@cython.final
cdef class Slot:
    """A pool thread's hold on a slot of the queue whose job it is running."""

    cdef ExecutorBase executor
    cdef JobQueue queue
    cdef Home home  # if this thread is one
    cdef readonly bint held
    cdef readonly set calls  # the unanswered calls that the job has made
    cdef uint64_t ticket  # how many jobs had been started when this thread started its own
    cdef bint reading
    cdef bint last_resort  # its job must not wait, since the system refuses threads and this one is needed
    cdef object read_here  # that of the lane on which to look for the next request

    def __cinit__(self, ExecutorBase executor not None):
        self.executor = executor
        self.calls = set()

    def before_wait(self):
        if self.last_resort:
            raise self.executor._refusal_to_wait()
        if self.home is not None:
            self.home.blocked = True
            self.executor.take_back(self.home)
        self.give_back()

    def give_back(self):
        if self.held:
            self.held = False
            self.queue.free_slots += 1
        if self.executor.runnable() is not None:
            self.executor.wake(True)

    def take_again(self):
        if self.home is not None:
            self.home.blocked = False
        if not self.held and self.queue is not None:
            self.held = True
            self.queue.free_slots -= 1
            if self.queue.length:
                self.executor.note_starvation()


cdef class ExecutorBase:
    """Leader/followers. Idle threads wait in one epoll, and the one that is woken runs the job that it reads."""

    cdef readonly JobQueue replies, callbacks, handlers
    cdef readonly uint64_t started
    cdef readonly uint64_t _progress  # how many callbacks and handlers the pool's own threads have started
    cdef readonly Py_ssize_t running
    cdef public Py_ssize_t most_running
    cdef readonly bint spins
    cdef public bint _starving
    cdef public int _epoll_fd, _wakeup_fd
    cdef readonly dict _watchers
    cdef uint64_t queued
    cdef Py_ssize_t idle
    cdef bint monitored, wakeup_pending, urgent, stopped
    cdef object run
    cdef list homes

    def __init__(self, Py_ssize_t reply_slots, Py_ssize_t callback_slots, bint spins, run):
        self.replies, self.callbacks, self.handlers = JobQueue(reply_slots), JobQueue(callback_slots), JobQueue(0)
        self.spins = spins
        self.run = run
        self._watchers, self.homes = {}, []
        self.idle = 1  # the thread that the subclass starts

    # Supplied by the subclass, in agent/_runtime/executor.py.

    def _spawn(self):
        """Start a thread that calls `_work`, and say whether the system allowed it."""
        raise NotImplementedError

    def _retire_after_ms(self):
        """How long a spare thread waits for work before it ends."""
        raise NotImplementedError

    def _may_retire(self):
        """Whether this thread may end, now that it has been idle for that long."""
        raise NotImplementedError

    def _on_starving(self):
        """Jobs wait for a slot: look a little later for jobs that hold one while they only wait."""
        raise NotImplementedError

    def _on_shortage(self):
        """Jobs wait for a thread that the system refuses: call `_rescue` if none of them starts."""
        raise NotImplementedError

    def _refusal_to_wait(self):
        """The error for a job that wants to wait on a thread that cannot be spared."""
        raise NotImplementedError

    # The common path.

    cpdef submit(self, JobQueue queue, job, Affinity affinity=None):
        cdef PinnedJob pinned
        if affinity is not None:
            pinned = PinnedJob.__new__(PinnedJob)
            pinned.job, pinned.queue, pinned.affinity = job, queue, affinity
            job = pinned
        queue.jobs.append(job)
        queue.length += 1
        self.queued += 1
        if affinity is not None and queue.length == 1 and queue.free_slots > 0 and self.hand_over(queue):
            return
        if queue.free_slots <= 0:
            self.note_starvation()
        elif not (self.monitored or self.is_reading_here()):  # such a thread looks at the queues next
            self.wake(True)

    cdef drop_jobs(self, JobQueue queue, bint (*unwanted)(object) noexcept):
        """Take jobs out of a queue. `unwanted` must not call into Python."""
        cdef list dropped = []  # their finalizers run when the queue is whole again
        for _ in range(queue.length):
            job = queue.jobs.popleft()
            (dropped if unwanted((<PinnedJob>job).job if type(job) is PinnedJob else job) else queue.jobs).append(job)
        queue.length -= len(dropped)
        self.queued -= len(dropped)

    cpdef arm(self, int fd, uint32_t events):
        """Have the callback that watches `fd` called once, when one of `events` comes."""
        cdef epoll_event event
        event.events, event.data.fd = events | EPOLLONESHOT, fd
        if epoll_ctl(self._epoll_fd, EPOLL_CTL_MOD, fd, &event):
            raise os_error(errno)

    def busy(self):
        return self.running > 0 or self.queued > 0

    def has_jobs(self):
        return self.queued > 0

    cpdef bint overloaded(self) except -1:
        """Whether a handler must be refused, since it could keep this thread and there are no more."""
        return self.running > self.most_running or self.out_of_threads()

    cpdef bint out_of_threads(self) except -1:
        """Whether the job on this thread runs as a last resort, because the system refuses threads."""
        return running_slot != NULL and (<Slot>running_slot).last_resort

    cdef inline bint far_behind(self) noexcept:
        """Whether answers pile up, so that a thread which keeps making calls should let others run."""
        return self.replies.length + self.callbacks.length > FAR_BEHIND

    cpdef linger(self, read_here):
        """After this job, look for the next request where this one came from."""
        if running_slot != NULL:
            (<Slot>running_slot).read_here = read_here

    cdef inline bint is_reading_here(self) noexcept:
        return running_slot != NULL and (<Slot>running_slot).reading and (<Slot>running_slot).executor is self

    def _add_handler_slots(self, Py_ssize_t count):
        self.handlers.free_slots += count
        self.wake(True)

    def _begin_stopping(self):
        """Returns the handlers that will never run."""
        dropped = deque()
        self.stopped = True
        for home in self.homes:
            (<Home>home).close()
        dropped, self.handlers.jobs = self.handlers.jobs, dropped
        self.queued -= self.handlers.length
        self.handlers.length = 0
        return dropped

    cpdef note_starvation(self):
        if not self._starving:
            self._starving = True
            self._on_starving()

    cdef JobQueue runnable(self):
        if self.replies.length and self.replies.free_slots > 0:
            return self.replies
        if self.callbacks.length and self.callbacks.free_slots > 0:
            return self.callbacks
        if self.handlers.length and self.handlers.free_slots > 0:
            return self.handlers
        return None

    cdef JobQueue next_for_pool(self):
        """As `runnable`, once the jobs that come first and have a home have been handed over."""
        cdef JobQueue queue = self.runnable()
        while queue is not None and self.hand_over(queue):
            queue = self.runnable()
        return queue

    cdef bint hand_over(self, JobQueue queue) except -1:
        """Give the first job to its home, with a slot, if it has a home that can take it."""
        job = queue.jobs[0]
        if type(job) is not PinnedJob:
            return False
        cdef Affinity affinity = (<PinnedJob>job).affinity
        cdef Home home = affinity.find_home(self.homes)
        if home is None:
            return False
        home.handed.append(queue.take())
        home.serving = <void *>affinity
        home.wake()
        if queue.length and queue.free_slots <= 0:
            self.note_starvation()
        return True

    cdef take_back(self, Home home):
        cdef PinnedJob pinned
        while home.handed:
            pinned = home.handed.pop()
            pinned.queue.jobs.appendleft(pinned)
            pinned.queue.length += 1
            pinned.queue.free_slots += 1

    cdef void wake(self, bint urgent) noexcept:
        """Wake one idle thread, to take a job (`urgent`) or else to be the monitor."""
        self.urgent |= urgent
        if not self.wakeup_pending and not self.stopped:
            self.wakeup_pending = True
            eventfd_write(self._wakeup_fd, 1)

    def _work(self, Slot slot not None):
        """All that a thread of the pool does. It has been counted as idle."""
        global running_slot
        running_slot = <PyObject *>slot
        service.serving = True
        try:
            while self.wait_for_work(slot):
                while self.run_next_job(slot):
                    if slot.read_here is not None:
                        self.read_on(slot)
        finally:
            running_slot = NULL

    def _rescue(self, Slot slot not None):
        """On a thread outside the pool: add a thread, or else run jobs here until the pool starts one."""
        global running_slot
        cdef uint64_t progress = self._progress
        cdef JobQueue queue
        if self.runnable() is not None and self.idle <= 1 and not (self.stopped or self.grow()):
            running_slot, slot.last_resort = <PyObject *>slot, True
            try:
                while self._progress == progress and (queue := self.runnable()) is not None:
                    self.run_job(slot, queue, None)
                    self.end_job(slot)
            finally:
                running_slot = NULL
        self.wake(True)

    cdef bint grow(self) except -1:
        if self.stopped:
            return False
        self.idle += 1
        if self._spawn():
            return True
        self.idle -= 1
        cdef Home home = longest_idle(self.homes)  # its actors can do without, and other calls cannot
        if home is not None:
            home.close()
        return home is not None

    cdef bint wait_for_work(self, Slot slot) except -1:
        """Serve sockets until this thread should take a job (True) or end (False)."""
        cdef epoll_event event
        cdef int count, timeout
        while True:
            timeout = self._retire_after_ms() if self.idle > SPARE_THREADS else -1
            with nogil:
                count = epoll_wait(self._epoll_fd, &event, 1, timeout)
            if count < 0 and errno == EINTR:
                continue
            if count == 0 and not (self._may_retire() and self.idle > SPARE_THREADS) and not self.stopped:
                continue
            self.idle -= 1
            if count <= 0 or (self.stopped and self.runnable() is None):
                return False
            if not self.idle:
                self.grow()
            if self.on_wakeup() if event.data.fd == self._wakeup_fd else self.serve(slot, event.data.fd):
                return True
            self.idle += 1

    cdef bint serve(self, Slot slot, int fd) except -1:
        slot.reading = True
        try:
            watcher = self._watchers.get(fd)
            if watcher is not None:
                watcher()
        except BaseException:
            log_exception("Serving a socket failed")
        slot.reading = False
        return not self.monitored or self.stopped

    cdef read_on(self, Slot slot):
        read_here, slot.read_here = slot.read_here, None
        if not self.queued:
            slot.reading = True
            try:
                read_here(self.has_jobs, False)
            except BaseException:
                log_exception("Serving a socket failed")
            slot.reading = False

    cdef bint on_wakeup(self) noexcept:
        cdef timespec interval = timespec(0, MONITOR_INTERVAL_NS)
        cdef uint64_t before
        self.wakeup_pending = False
        if self.urgent or self.stopped:
            self.urgent = False
            return True
        if self.monitored:
            return False
        self.monitored = True
        with nogil:  # which it would take from the thread that it monitors
            while True:
                before = load_acquire(&self.started)
                nanosleep(&interval, NULL)
                if load_acquire(&self.started) - before < BRISK or not load_acquire(&self.queued):
                    break
        self.monitored = False
        return True

    cdef bint run_next_job(self, Slot slot) except -1:
        """End this thread's last job and run its next. With none to run, the thread is idle again."""
        cdef JobQueue last = self.end_job(slot), queue = None
        if slot.home is not None and self.run_handed_job(slot):
            return True
        # Two threads that open answers in turn pass the GIL at each one. The monitor covers for us.
        if not (last is self.replies and slot.ticket != self.started and self.running and self.monitored):
            queue = self.next_for_pool()
        slot.last_resort = not (self.idle or self.stopped)  # nobody else is left to read
        if queue is None or (slot.last_resort and queue is not self.replies):
            slot.last_resort = False
            self.idle += 1
            if queue is not None:
                self._on_shortage()
            return False
        self._progress += queue is not self.replies
        self.run_job(slot, queue, None)
        return True

    cdef bint run_handed_job(self, Slot slot) except -1:
        """On a home: wait for a job and run it. False once the thread is back in the pool."""
        cdef Home home = slot.home
        if self.next_for_pool() is not None:
            self.wake(True)
        while not home.handed:
            if home.closed:
                self.homes.remove(home)
                slot.home = None
                return False
            home.sleep()
        self.run_job(slot, (<PinnedJob>home.handed[0]).queue, home)
        return True

    cdef become_home(self, Slot slot, Affinity affinity):
        if affinity.home is None and len(self.homes) < MOST_HOMES and not (slot.last_resort or self.stopped):
            slot.home = Home.__new__(Home)
            slot.home.serving = <void *>affinity
            affinity.move_to(slot.home)
            self.homes.append(slot.home)
            if self.stopped:  # making it may have run finalizers, and so other threads
                slot.home.close()

    cdef inline JobQueue end_job(self, Slot slot):
        """Returns the queue of the job that this thread ran last, if it has not been idle since."""
        cdef JobQueue last = slot.queue
        if slot.calls:
            slot.calls = set()
        if last is not None:
            self.running -= 1
            last.free_slots += slot.held
        slot.queue, slot.held = None, False
        return last

    cdef inline run_job(self, Slot slot, JobQueue queue, Home home):
        """Run the first job of `queue`, or the first that `home` has been handed from it."""
        slot.queue, slot.held = queue, True
        job = queue.take() if home is None else home.handed.popleft()
        self.queued -= 1
        self.running += 1
        self.started += 1
        slot.ticket = self.started
        if not self.monitored and self.runnable() is not None:
            self.wake(False)
        if queue.length and queue.free_slots <= 0:
            self.note_starvation()
        service.serving = False
        try:
            collect_early()
            init_num_threads()
            if home is None and type(job) is PinnedJob:
                self.become_home(slot, (<PinnedJob>job).affinity)
            self.run((<PinnedJob>job).job if type(job) is PinnedJob else job)
        except BaseException:
            log_exception("A callback raised")
        job = None  # now, while the finalizers of its arguments are free to wait
        service.serving = True
        if slot.home is not None and not slot.home.handed:
            slot.home.serving, slot.home.last_used = NULL, slot.ticket
