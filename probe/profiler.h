/* The part of NCCL's profiler interface that the probe uses, declared here so that it builds without NCCL.
 *
 * Versions 4 and 5 agree on all of it but the order of init's arguments. Version 5 widens an event's type to 64
 * bits, and its new types leave the low byte 0, so on a little-endian machine one declaration reads both.
 */
#ifndef FABRICWATCH_PROFILER_H
#define FABRICWATCH_PROFILER_H

#include <stddef.h>
#include <stdint.h>

enum event_type { GROUP = 1, COLLECTIVE = 2, TRANSFER = 4, NETWORK_WORK = 8, CHUNK = 16, KERNEL = 64 };

enum event_state {
    SEND_WAITS_FOR_GPU = 8,
    SEND_WAITS_FOR_CREDIT = 20,
    SEND_ON_THE_WIRE = 9,
    RECEIVE_POSTED = 10,
    RECEIVE_ARRIVED = 11,
    KERNEL_ENDED = 22,
};

struct event {
    uint8_t type;
    void *parent;
    int rank;
    union {
        struct {
            uint64_t sequence;
            const char *operation;
            const void *input, *output;
            size_t count;
            int root;
            const char *datatype;
            uint8_t channels;
        } collective;
        struct {
            const char *operation;
            const void *buffer;
            const char *datatype;
            size_t count;
            int peer;
            uint8_t channels;
        } transfer;
        struct {
            int pid;
            uint8_t channel;
            int peer, chunks, chunk_bytes, is_send;
        } work;
        struct {
            uint8_t channel;
            uint64_t gpu_ns;
        } kernel;
    };
};

typedef void (*logger)(int level, unsigned long subsystem, const char *file, int line, const char *format, ...);

struct callbacks {
    int (*start)(void *context, void **handle, struct event *event);
    int (*stop)(void *handle);
    /* The value is a chunk's bytes, or the GPU's time at a kernel's end. */
    int (*record)(void *handle, int state, uint64_t *value);
    int (*finalize)(void *context);
};

struct profiler_v4 {
    const char *name;
    int (*init)(void **context, int *mask, const char *name, uint64_t hash, int nodes, int ranks, int rank, logger);
    struct callbacks on;
};

struct profiler_v5 {
    const char *name;
    int (*init)(void **context, uint64_t hash, int *mask, const char *name, int nodes, int ranks, int rank, logger);
    struct callbacks on;
};

#endif
