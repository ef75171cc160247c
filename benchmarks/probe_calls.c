/* Calls a profiler plugin as NCCL would, for probe_cost.py.
 *
 *     probe_calls LIBRARY               prints the nanoseconds that each kind of callback takes
 *     probe_calls LIBRARY RANK RATE     is one of 64 ranks, and makes that many calls a second until it is killed
 *
 * Built with -DEMPTY, it is a plugin that does nothing.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "../probe/profiler.h"

#ifdef EMPTY
static int init(void **context, int *mask, const char *name, uint64_t hash, int nodes, int ranks, int rank, logger log) {
    return 0;
}
static int start(void *context, void **handle, struct event *event) { return *handle = event, 0; }
static int stop(void *handle) { return 0; }
static int record(void *handle, int state, uint64_t *value) { return 0; }
struct profiler_v4 ncclProfiler_v4 = {"empty", init, {start, stop, record, stop}};
#else

enum { BATCH = 2048, REPEATS = 200, CHANNELS = 8, RANKS = 64 };
static struct profiler_v4 *plugin;
static int pid;

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void *communicator(uint64_t hash, int nodes, int ranks, int rank) {
    void *context = NULL;
    int mask;
    plugin->init(&context, &mask, NULL, hash, nodes, ranks, rank, NULL);
    return context;
}

/* One event serves for all, so that little but the callback itself is timed. */
static struct event event;

static void *start(void *context, enum event_type type, void *parent) {
    void *handle;
    event.type = type, event.parent = parent;
    plugin->on.start(context, &handle, &event);
    return handle;
}

static void *queue(void *context, const char *operation, uint64_t sequence, int channels) {
    event.collective = (typeof(event.collective)){sequence, operation, 0, 0, 1 << 24, 0, "ncclBfloat16", channels};
    return start(context, COLLECTIVE, NULL);
}

static void *work(void *context, void *call, int channel, int sends) {
    event.work = (typeof(event.work)){pid, channel, 8 + sends, .is_send = sends};
    return start(context, NETWORK_WORK, call);
}

static void *kernel(void *context, void *call) {
    event.kernel.gpu_ns = 1;
    return start(context, KERNEL, call);
}

static void record(void *handle, int state, uint64_t value) { plugin->on.record(handle, state, &value); }

/* Times a batch of one kind of callback, and keeps the best of the repeats. */
#define MEASURE(name, callback) do { \
    static double best = 1; \
    double began = seconds(CLOCK_THREAD_CPUTIME_ID); \
    for (int i = 0; i < BATCH; i++) \
        callback; \
    double took = (seconds(CLOCK_THREAD_CPUTIME_ID) - began) / BATCH; \
    best = took < best ? took : best; \
    if (repeat == REPEATS) \
        printf("%.1f %s\n", best * 1e9, name); \
} while (0)

static void measure(void) {
    static void *calls[BATCH], *kernels[BATCH], *works[BATCH], *chunks[BATCH];
    void *context = communicator(1, 8, RANKS, 0);
    for (int repeat = 1; repeat <= REPEATS; repeat++) {
        MEASURE("A call is queued", calls[i] = queue(context, "ReduceScatter", i, 1));
        MEASURE("Network work begins", works[i] = work(context, calls[i], i % CHANNELS, 1));
        MEASURE("A kernel starts", kernels[i] = kernel(context, calls[i]));
        MEASURE("A chunk begins", chunks[i] = start(context, CHUNK, works[i]));
        MEASURE("A chunk changes state", record(chunks[i], SEND_ON_THE_WIRE, 1 << 19));
        MEASURE("A chunk ends", plugin->on.stop(chunks[i]));
        MEASURE("A call's last kernel ends", record(kernels[i], KERNEL_ENDED, 2));
    }
}

static void make_call(void *context, const char *operation, uint64_t sequence) {
    void *call = queue(context, operation, sequence, CHANNELS);
    for (int channel = 0; channel < CHANNELS; channel++) {
        record(kernel(context, call), KERNEL_ENDED, 100000 + rand() % 5000);
        for (int sends = 0; sends < 2; sends++) {
            void *chunk = start(context, CHUNK, work(context, call, channel, sends));
            record(chunk, sends ? SEND_WAITS_FOR_GPU : RECEIVE_POSTED, 0);
            record(chunk, sends ? SEND_ON_THE_WIRE : RECEIVE_ARRIVED, 1 << 19);
            plugin->on.stop(chunk);
        }
    }
}

/* A step has the eight calls of speed.py's. All ranks count their steps from one whole second of the clock. */
static void be_a_rank(int rank, int rate) {
    void *world = communicator(1, 8, RANKS, rank);
    void *node = communicator(2, 1, 8, rank), *rail = communicator(10 + rank, 8, 8, 0);
    make_call(world, "AllReduce", 0);
    double began = (long)seconds(CLOCK_REALTIME) + 1;
    for (uint64_t step = 0;; step++) {
        double wait = began + step * 8.0 / rate - seconds(CLOCK_REALTIME);
        usleep(wait > 0 ? wait * 1e6 : 0);
        for (int layer = 0; layer < 6; layer++)
            make_call(node, "AllReduce", 6 * step + layer);
        make_call(rail, "ReduceScatter", step);
        make_call(rail, "AllGather", step);
    }
}

int main(int count, char **arguments) {
    pid = getpid();
    plugin = dlsym(dlopen(arguments[1], RTLD_NOW), "ncclProfiler_v4");
    if (count > 2)
        be_a_rank(atoi(arguments[2]), atoi(arguments[3]));
    measure();
}
#endif
