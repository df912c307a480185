# A barrier between processes: one word of shared memory, which counts arrivals in twos. Its lowest bit breaks it.

cdef extern from * nogil:
    """
    #define wake_sleepers(word) syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0)
    """
    void wake_sleepers(uint32_t *word)
    bint swap_word_if "__sync_bool_compare_and_swap"(uint32_t *word, uint32_t expected, uint32_t value)
    void set_bits "__sync_fetch_and_or"(uint32_t *word, uint32_t bits)

cdef enum:
    BARRIER_BROKEN = 1


def pass_barrier(uintptr_t address, uint64_t arrivals):
    """Arrive, and block until there have been so many `arrivals` in all. False if the barrier broke before that."""
    cdef uint32_t *word = <uint32_t *>address
    cdef uint32_t full = <uint32_t>(2 * arrivals), seen = load_count(word)
    while not seen & BARRIER_BROKEN and not swap_word_if(word, seen, seen + 2):
        seen = load_count(word)
    if seen & BARRIER_BROKEN:
        return False
    seen += 2
    if seen == full:
        wake_sleepers(word)
        return True
    with nogil:
        while <int>(seen - full) < 0 and not seen & BARRIER_BROKEN:  # the count wraps around
            sleep_while(word, seen, NULL)
            seen = load_count(word)
    return <int>(seen - full) >= 0


def break_barrier(uintptr_t address):
    set_bits(<uint32_t *>address, BARRIER_BROKEN)
    wake_sleepers(<uint32_t *>address)
