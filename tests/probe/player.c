/* Plays callbacks into a built probe, as one rank's NCCL would: player LIBRARY HOST
 *
 * Each line of standard input is "THREAD NANOSECONDS VERB HANDLE CONTEXT PARENT A B C D OPERATION DATATYPE".
 * An empty line plays those read so far, and is answered with their number. Threads wait for nothing but the
 * handles that they need. The probe sees each line's time as the clock's, or the real clock if that is 0.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../../probe/profiler.h"

enum { THREADS = 8, HANDLES = 1 << 20, LINES = 1 << 17 };
enum verb { INIT = 100, INIT_V5, FINALIZE, STOP, RECORD, INVENT, FORBID_SYSTEM_CALLS }; /* Others start that type. */

static struct line {
    unsigned long thread, ns, verb, handle, context, parent, a, b, c, d;
    char operation[16], datatype[16];
} lines[LINES];
static size_t line_count;
static atomic_size_t played;

static struct {
    void *value;
    atomic_bool is_set;
} handles[HANDLES] = {{NULL, 1}};

static struct profiler_v4 *v4;
static struct profiler_v5 *v5;
static const char *host;
static int pid, mask;
static _Thread_local unsigned long clock_ns;
static int (*real_clock)(clockid_t, struct timespec *);

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (clock != CLOCK_REALTIME_COARSE || !clock_ns)
        return real_clock ? real_clock(clock, time) : (int)syscall(SYS_clock_gettime, clock, time);
    *time = (struct timespec){clock_ns / 1000000000, clock_ns % 1000000000};
    return 0;
}

int gethostname(char *name, size_t size) { return snprintf(name, size, "%s", host) < 0; }

static void write_log(int level, unsigned long subsystem, const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

static void *handle_of(unsigned long number) {
    while (!atomic_load(&handles[number].is_set))
        usleep(200);
    return handles[number].value;
}

static int start(struct line *line, void **made) {
    struct event event = {.type = line->verb, .parent = handle_of(line->parent)};
    const char *operation = strcmp(line->operation, "null") ? line->operation : NULL;
    const char *datatype = strcmp(line->datatype, "null") ? line->datatype : NULL;
    if (event.type == COLLECTIVE)
        event.collective = (typeof(event.collective)){line->d, operation, 0, 0, line->a, line->b, datatype, line->c};
    else if (event.type == TRANSFER)
        event.transfer = (typeof(event.transfer)){operation, 0, datatype, line->a, line->b, line->c};
    else if (event.type == NETWORK_WORK)
        event.work = (typeof(event.work)){pid + line->d, line->a, line->b, 1, 1, line->c};
    else if (event.type == KERNEL)
        event.kernel = (typeof(event.kernel)){line->a, line->b};
    return v4->on.start(handle_of(line->context), made, &event);
}

static int play(struct line *line) {
    void **made = &handles[line->handle].value;
    int result = 0;
    switch (line->verb) {
    case FINALIZE:
        return v4->on.finalize(handle_of(line->context));
    case STOP:
        return v4->on.stop(handle_of(line->handle));
    case RECORD:
        return v4->on.record(handle_of(line->handle), line->a, &line->b);
    case FORBID_SYSTEM_CALLS:
        return prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT);
    case INVENT:
        *made = (void *)line->a;
        break;
    case INIT:
        result = v4->init(made, &mask, NULL, line->a, line->b, line->c, line->d, write_log);
        break;
    case INIT_V5:
        result = v5->init(made, line->a, &mask, NULL, line->b, line->c, line->d, write_log);
        break;
    default:
        result = start(line, made);
    }
    atomic_store(&handles[line->handle].is_set, 1);
    return result;
}

static void *play_thread(void *thread) {
    for (struct line *line = lines; line < lines + line_count; line++)
        if (line->thread == (size_t)thread) {
            clock_ns = line->ns;
            atomic_fetch_add_explicit(&played, play(line) == 0, memory_order_relaxed);
        }
    return NULL;
}

static void play_all(void) {
    pthread_t threads[THREADS];
    for (size_t thread = 0; thread < THREADS; thread++)
        pthread_create(&threads[thread], NULL, play_thread, (void *)thread);
    for (size_t thread = 0; thread < THREADS; thread++)
        pthread_join(threads[thread], NULL);
    printf("%zu %d\n", atomic_exchange(&played, 0), mask);
    fflush(stdout);
    clock_ns = line_count ? lines[line_count - 1].ns : clock_ns;
    line_count = 0;
}

int main(int count, char **arguments) {
    char text[512];
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library)
        return fprintf(stderr, "%s\n", dlerror()), 1;
    v4 = dlsym(library, "ncclProfiler_v4");
    v5 = dlsym(library, "ncclProfiler_v5");
    real_clock = dlsym(RTLD_NEXT, "clock_gettime");
    host = arguments[2];
    pid = getpid();
    while (fgets(text, sizeof text, stdin)) {
        struct line *l = &lines[line_count];
        if (text[0] == '\n')
            play_all();
        else if (sscanf(text, "%lu %lu %lu %lu %lu %lu %lu %lu %lu %lu %15s %15s", &l->thread, &l->ns, &l->verb,
                        &l->handle, &l->context, &l->parent, &l->a, &l->b, &l->c, &l->d, l->operation,
                        l->datatype) != 12 || l->handle >= HANDLES || ++line_count == LINES)
            return fprintf(stderr, "cannot play %s", text), 1;
    }
    return 0;
}
