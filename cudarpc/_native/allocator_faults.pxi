# Keeps torch's CUDA allocator from seeing a fatal error in its own calls on events, which it does not survive.
#
# `process_events` takes an event out of its queue before it polls it. An error leaves the entry empty, and the
# next allocation reads through it. `insert_events` raises inside a destructor. Another thread can get there
# before any Python code has heard of the error, so the calls are redirected in the library's own table.
# The allocator's are told from the library's others by where they return to, which a trial run shows.
#
# The allocator of pinned memory records its events in a destructor too, through code that all of libtorch_cuda
# shares. So no caller there hears of the error until it polls or waits for the event.

cdef extern from *:
    """
    #include <link.h>
    #include <sys/mman.h>

    static int (*cuda_query)(void *), (*cuda_record)(void *, void *), (*cuda_create)(void **, unsigned);
    static int (*cuda_record_with_flags)(void *, void *, unsigned), (*cuda_is_capturing)(void *, int *);
    static void *query_site, *record_site, *create_site;
    static __thread int is_trial;
    static char is_fatal_code[1024];
    static int device_has_failed;

    static int has_failed(int code) {
        if (code > 0 && code < 1024 && is_fatal_code[code]) device_has_failed = 1;
        return code && device_has_failed;
    }
    static int shielded_query(void *event) {
        int code = cuda_query(event);
        if (is_trial) query_site = __builtin_return_address(0);
        return has_failed(code) && query_site == __builtin_return_address(0) ? 600 /* not ready */ : code;
    }
    static int shielded_record(void *event, void *stream) {
        int code = cuda_record(event, stream);
        if (is_trial) record_site = __builtin_return_address(0);
        return has_failed(code) && record_site == __builtin_return_address(0) ? 0 : code;
    }
    static int shielded_create(void **event, unsigned flags) {
        int code = cuda_create(event, flags);
        if (is_trial) create_site = __builtin_return_address(0);
        if (!has_failed(code) || create_site != __builtin_return_address(0)) return code;
        *event = NULL;
        return 0;
    }
    static int quiet_record(void *event, void *stream, unsigned flags) {
        int code = cuda_record_with_flags(event, stream, flags);
        return has_failed(code) ? 0 : code;
    }
    static int quiet_plain_record(void *event, void *stream) {
        int code = cuda_record(event, stream);
        return has_failed(code) ? 0 : code;
    }
    static int quiet_is_capturing(void *stream, int *status) {
        int code = cuda_is_capturing(stream, status);
        return has_failed(code) ? *status = 0 : code;
    }
    static int quiet_create(void **event, unsigned flags) {
        int code = cuda_create(event, flags);
        if (!has_failed(code)) return code;
        *event = NULL;
        return 0;
    }

    typedef struct { const char *file; void *ours[5]; } Redirection;

    static int redirect_in_library(struct dl_phdr_info *library, size_t size, void *redirection) {
        static const char *names[] = {
            "cudaEventQuery", "cudaEventRecord", "cudaEventCreateWithFlags", "cudaEventRecordWithFlags",
            "cudaStreamIsCapturing",
        };
        void **ours = ((Redirection *)redirection)->ours;
        const char *file = strrchr(library->dlpi_name, '/');
        if (!file || strcmp(file + 1, ((Redirection *)redirection)->file)) return 0;
        uintptr_t tags[DT_NUM] = {0}, locked = 0, locked_end = 0, page = sysconf(_SC_PAGESIZE);
        for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++) {
            uintptr_t start = library->dlpi_addr + part->p_vaddr;
            if (part->p_type == PT_GNU_RELRO) locked = start & -page, locked_end = (start + part->p_memsz) & -page;
            if (part->p_type == PT_DYNAMIC)
                for (const ElfW(Dyn) *entry = (const ElfW(Dyn) *)start; entry->d_tag != DT_NULL; entry++)
                    if (entry->d_tag > 0 && entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_ptr;
        }
        if (tags[DT_PLTREL] != DT_RELA || tags[DT_JMPREL] < library->dlpi_addr) return 1;
        const ElfW(Rela) *calls = (const ElfW(Rela) *)tags[DT_JMPREL];
        for (size_t index = 0; index < tags[DT_PLTRELSZ] / sizeof *calls; index++) {
            const ElfW(Sym) *symbol = (const ElfW(Sym) *)tags[DT_SYMTAB] + ELF64_R_SYM(calls[index].r_info);
            uintptr_t slot = library->dlpi_addr + calls[index].r_offset;
            int is_locked = locked <= slot && slot < locked_end;
            for (int n = 0; n < 5; n++) {
                if (!ours[n] || strcmp((const char *)tags[DT_STRTAB] + symbol->st_name, names[n])) continue;
                if (is_locked && mprotect((void *)(slot & -page), page, PROT_READ | PROT_WRITE)) continue;
                *(void **)slot = ours[n];
                if (is_locked) mprotect((void *)(slot & -page), page, PROT_READ);
            }
        }
        return 1;
    }
    static void redirect_event_calls(uintptr_t *calls) {
        Redirection device = {"libc10_cuda.so", {shielded_query, shielded_record, shielded_create}};
        Redirection pinned = {
            "libtorch_cuda.so", {NULL, quiet_plain_record, quiet_create, quiet_record, quiet_is_capturing}
        };
        cuda_query = (void *)calls[0], cuda_record = (void *)calls[1], cuda_create = (void *)calls[2];
        cuda_record_with_flags = (void *)calls[3], cuda_is_capturing = (void *)calls[4];
        dl_iterate_phdr(redirect_in_library, &device);
        dl_iterate_phdr(redirect_in_library, &pinned);
    }
    """
    void *query_site
    void *record_site
    void *create_site
    bint is_trial
    char is_fatal_code[1024]
    void redirect_event_calls(uintptr_t *calls)


def shield_allocator(calls, fatal_codes, trial):
    """Returns whether it is shielded. `trial()` must use events only by making it create, record and poll some.

    `calls` are the addresses of the functions that `redirect_in_library` names, in that order.
    """
    global is_trial
    cdef uintptr_t[5] addresses = calls
    if not (query_site and record_site and create_site):
        for code in fatal_codes:
            is_fatal_code[code] = 1
        redirect_event_calls(addresses)
        collecting = gc.isenabled()
        gc.disable()  # a finalizer might use other events
        is_trial = True
        try:
            trial()
        finally:
            is_trial = False
            if collecting:
                gc.enable()
    return query_site != NULL and record_site != NULL and create_site != NULL
