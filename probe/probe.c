/* fabricwatch's profiler plugin for NCCL 2.27 and later. It counts calls and network chunks in a mapped file.
 *
 * It runs inside a training job, so above all it must be harmless. Every callback returns success. Only init locks
 * or calls the system, nothing is allocated or freed after the first init, and every loop is bounded.
 *
 * Contexts and handles are numbers, never pointers. NCCL hands back the handle of a call long after it has stopped
 * it, and with PXN it hands us those of other processes. A number can only select an entry of a fixed table, so
 * the worst that a stale or foreign one can do is to miscount.
 */
#define _GNU_SOURCE
#include "file.h"
#include "profiler.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define GET(place) atomic_load_explicit(&(place), memory_order_acquire)
#define SET(place, value) atomic_store_explicit(&(place), (value), memory_order_release)
#define ADD(place, amount) atomic_fetch_add_explicit(&(place), (amount), memory_order_relaxed)
/* This is for a counter with one writer, and costs less. */
#define BUMP(place, amount) SET(place, GET(place) + (amount))

enum { SUCCESS = 0, NOWHERE = -1, MOST_TRIES = 32, PEERS = 1 << 22, BEING_CLEARED = 1 };
enum { LOG_WARNING = 2 };

/* A handle has its event's type in its top byte. Below that, a call and its kernels have the call's line, slot
 * and number in 12, 13 and 31 bits. Network work and its chunks have their link. */
enum { TYPE_SHIFT = 56, LINE_SHIFT = 44, SLOT_SHIFT = 31 };
#define NUMBER_MASK ((1ull << SLOT_SHIFT) - 1)

static _Atomic(struct file *) mapped;
static pthread_mutex_t setting_up = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int owner; /* The process that has tried to make the file. */
static uint64_t process_mark, communicators_opened;

/* ---- Tables */

static uint64_t check_of(const uint64_t *words, size_t count) {
    uint64_t check = 1;
    for (size_t at = 0; at < count; at++)
        check = (check ^ words[at]) * 0x9e3779b97f4a7c15ull;
    return check;
}

/* Writes some words and, after them, their check word. */
static void publish(word *to, const uint64_t *words, size_t count) {
    for (size_t at = 0; at < count; at++)
        SET(to[at], words[at]);
    SET(to[count], check_of(words, count));
}

static struct communicator *communicator_of(struct file *file, void *context) {
    struct communicator *found = &file->communicators[(uintptr_t)context % COMMUNICATORS];
    return context && GET(found->context) == (uintptr_t)context ? found : NULL;
}

static int is_unused(struct file *file, uint64_t key) {
    struct communicator *holder = &file->communicators[(key >> 32) % COMMUNICATORS];
    return key != BEING_CLEARED && (!key || (uint32_t)GET(holder->context) != key >> 32 || GET(holder->closed_at));
}

/* Finds a key's entry in a table. Failing that, it takes one that is free or is a closed communicator's. */
static int entry_for(struct file *file, word *keys, size_t size, word *entries, size_t width, uint64_t key) {
    size_t home = check_of(&key, 1) >> 48;
    for (size_t try = 0; try < MOST_TRIES; try++) {
        uint64_t there = GET(keys[(home + try) % size]);
        if (there == key)
            return (int)((home + try) % size);
        if (!there)
            break;
    }
    for (size_t try = 0; try < MOST_TRIES; try++) {
        size_t at = (home + try) % size;
        uint64_t there = GET(keys[at]);
        if (is_unused(file, there) && atomic_compare_exchange_strong(&keys[at], &there, BEING_CLEARED)) {
            for (size_t field = 0; field < width; field++)
                SET(entries[at * width + field], 0);
            SET(keys[at], key);
            return (int)at;
        }
    }
    return NOWHERE;
}

#define ENTRY_FOR(file, keys, table, key) \
    entry_for(file, file->keys, LENGTH(file->keys), (word *)file->table, sizeof *file->table / sizeof(word), key)

static void raise_to(word *place, uint64_t value) {
    if (GET(*place) < value)
        SET(*place, value);
}

/* ---- Calls */

/* The file has an operation's place in this list, from 1. Any other operation is 0. */
static const char *const OPERATIONS[] = {
    "AllReduce", "AllGather", "ReduceScatter", "Send", "Recv", "Broadcast", "Reduce", "AlltoAll", "Gather", "Scatter",
};
enum { SEND = 4 };

static uint64_t operation_number(const char *name) {
    for (size_t at = 0; name && at < LENGTH(OPERATIONS); at++)
        if (name[0] == OPERATIONS[at][0] && !strcmp(name, OPERATIONS[at]))
            return at + 1;
    return 0;
}

/* Reads the size from a name such as ncclBfloat16 or ncclFloat8e4m3. NCCL's name for uint8 is "Unknown". */
static uint64_t element_bytes(const char *name) {
    while (name && *name && (*name < '0' || *name > '9'))
        name++;
    return !name ? 1 : *name == '1' ? 2 : *name == '3' ? 4 : *name == '6' ? 8 : 1;
}

/* A ticket tells a call from the others that have its slot before and after it. */
static uint64_t ticket_of(uint64_t handle) {
    return (handle >> LINE_SHIFT) % LINES << 32 | (handle & NUMBER_MASK);
}

static uint64_t queue_call(struct file *file, void *context, const struct event *event) {
    int is_collective = event->type == COLLECTIVE;
    uint64_t operation = operation_number(is_collective ? event->collective.operation : event->transfer.operation);
    uint32_t other = (uint32_t)(is_collective ? event->collective.root : event->transfer.peer);
    uint64_t key = (uintptr_t)context << 32;
    if (!is_collective)
        key |= (uint64_t)(operation == SEND ? SENDS : RECEIVES) << 30 | other;
    int is_known = communicator_of(file, context) && (is_collective || other < PEERS);
    int line = is_known ? ENTRY_FOR(file, line_keys, lines, key) : NOWHERE;
    if (line == NOWHERE) {
        ADD(file->header.skipped_calls, 1);
        return 0;
    }
    uint64_t number = ADD(file->lines[line].queued, 1) + 1, slot = ADD(file->header.queued, 1) % CALLS;
    uint64_t handle = (uint64_t)line << LINE_SHIFT | slot << SLOT_SHIFT | (number & NUMBER_MASK);
    uint64_t bytes = is_collective ? event->collective.count * element_bytes(event->collective.datatype)
                                   : event->transfer.count * element_bytes(event->transfer.datatype);
    struct call *call = &file->calls[slot];
    SET(call->state, ticket_of(handle) << 16);
    SET(call->channels, is_collective ? event->collective.channels : event->transfer.channels);
    SET(call->sequence, is_collective ? event->collective.sequence : number - 1);
    SET(call->what, operation << 32 | other);
    SET(call->bytes, bytes);
    SET(call->check, check_of((uint64_t[]){ticket_of(handle), operation << 32 | other, bytes}, 3));
    SET(file->header.active_at, now());
    return (uint64_t)event->type << TYPE_SHIFT | handle;
}

/* A handle has only the low bits of its call's number. The line's count gives the rest. */
static uint64_t number_of(struct line *line, uint64_t handle) {
    uint64_t queued = GET(line->queued), ago = (queued - handle) & NUMBER_MASK;
    return ago < queued ? queued - ago : 0;
}

/* Adds to a call's state, and returns the new one. Returns 0 if the call has lost its slot to a later one. */
static uint64_t advance(struct call *call, uint64_t handle, uint64_t amount) {
    uint64_t state = GET(call->state);
    for (int try = 0; try < MOST_TRIES && state >> 16 == ticket_of(handle); try++)
        if (atomic_compare_exchange_strong(&call->state, &state, state + amount))
            return state + amount;
    return 0;
}

static uint64_t start_kernel(struct file *file, uint64_t parent, uint64_t gpu_ns) {
    if (parent >> TYPE_SHIFT != COLLECTIVE && parent >> TYPE_SHIFT != TRANSFER)
        return 0;
    struct line *line = &file->lines[(parent >> LINE_SHIFT) % LINES];
    struct call *call = &file->calls[(parent >> SLOT_SHIFT) % CALLS];
    uint64_t number = number_of(line, parent), state = advance(call, parent, 1 << 8);
    if (!state && number > GET(line->started))
        ADD(file->header.untimed_calls, 1);
    ADD(line->running, 1);
    raise_to(&line->started, number);
    if (state && ((uint8_t)(state >> 8) == 1 || gpu_ns < GET(call->gpu_start)))
        SET(call->gpu_start, gpu_ns);
    return (uint64_t)KERNEL << TYPE_SHIFT | (parent & ((1ull << TYPE_SHIFT) - 1));
}

static void end_kernel(struct file *file, uint64_t handle, uint64_t gpu_ns) {
    size_t at = (handle >> LINE_SHIFT) % LINES;
    struct line *line = &file->lines[at];
    struct call *call = &file->calls[(handle >> SLOT_SHIFT) % CALLS];
    uint64_t state = advance(call, handle, 1);
    ADD(line->running, -1ull);
    if (state && ((uint8_t)state == 1 || gpu_ns > GET(call->gpu_end)))
        SET(call->gpu_end, gpu_ns);
    if (state && (uint8_t)state != GET(call->channels))
        return;
    raise_to(&line->finished, number_of(line, handle));
    if (!state)
        return;
    uint64_t start = GET(call->gpu_start), end = GET(call->gpu_end);
    uint64_t record[] = {
        0, GET(file->line_keys[at]), GET(call->sequence), GET(call->what), GET(call->bytes), end - start, now(),
    };
    /* The GPU keeps the stamps of few calls. If NCCL reads them late, it can give an end before the start. */
    if (end < start || GET(call->state) != state) {
        ADD(file->header.untimed_calls, 1);
        return;
    }
    record[0] = ADD(file->header.finished, 1) + 1;
    publish((word *)&file->records[(record[0] - 1) % RECORDS], record, LENGTH(record));
}

/* ---- The network */

static uint64_t start_work(struct file *file, void *context, const struct event *event) {
    /* With PXN this process sends for another, whose context and call these are. */
    if (event->work.pid != GET(owner)) {
        ADD(file->header.foreign_work, 1);
        return 0;
    }
    struct communicator *communicator = communicator_of(file, context);
    uint64_t call_type = (uintptr_t)event->parent >> TYPE_SHIFT, peer = (uint32_t)event->work.peer;
    uint64_t key = (uintptr_t)context << 32 | (uint64_t)(call_type == TRANSFER) << 31 |
                   (uint64_t)!!event->work.is_send << 30 | (uint64_t)event->work.channel << 22 | peer;
    int is_known = communicator && peer < PEERS && (call_type == COLLECTIVE || call_type == TRANSFER);
    int link = is_known ? ENTRY_FOR(file, link_keys, links, key) : NOWHERE;
    if (link != NOWHERE)
        return (uint64_t)NETWORK_WORK << TYPE_SHIFT | (uint64_t)link;
    ADD(file->header.skipped_work, 1);
    if (communicator)
        SET(communicator->lacks_work, 1);
    return 0;
}

/* Gives the time since a link's last change to whatever it was waiting for. The clock ticks every few
 * milliseconds, so this samples the waits, and only their sum over many chunks means anything. */
static struct link *settled_link(struct file *file, uint64_t handle) {
    struct link *link = &file->links[handle % LINKS];
    uint64_t time = now(), since = GET(link->changed_at);
    if (time == since)
        return link;
    SET(link->changed_at, time);
    uint64_t posted = GET(link->posted), passed = GET(link->passed), done = GET(link->done);
    int sends = GET(file->link_keys[handle % LINKS]) >> 30 & 1;
    int on_wire = sends ? passed > done : posted > passed;
    if (posted > done && time > since)
        BUMP(link->waited[on_wire ? ON_WIRE : GET(link->ready) > passed ? ON_CREDIT : ON_GPU], time - since);
    return link;
}

/* A link's chunks go in order, so counts say where each one is. They are counted by their states, since NCCL can
 * start the event of one chunk many times. It also repeats the wait for credit, on every turn of its loop. */
static void move_chunk(struct file *file, uint64_t handle, int state, uint64_t bytes) {
    struct link *link = settled_link(file, handle);
    if (state == SEND_WAITS_FOR_GPU || state == RECEIVE_POSTED) {
        BUMP(link->posted, 1);
    } else if (state == SEND_WAITS_FOR_CREDIT) {
        SET(link->ready, GET(link->passed) + 1);
    } else if (state == SEND_ON_THE_WIRE || state == RECEIVE_ARRIVED) {
        BUMP(link->passed, 1);
        BUMP(link->bytes, bytes);
        SET(link->passed_at, GET(link->changed_at));
    }
}

/* ---- What NCCL calls */

static int start_event(void *context, void **handle, struct event *event) {
    struct file *file = GET(mapped);
    uint64_t parent = (uintptr_t)event->parent, made = 0;
    switch (file ? event->type : 0) {
    case GROUP:
        /* NCCL numbers the replays of a CUDA graph only if their group has a handle. */
        made = (uint64_t)GROUP << TYPE_SHIFT;
        break;
    case COLLECTIVE:
    case TRANSFER:
        made = queue_call(file, context, event);
        break;
    case KERNEL:
        made = communicator_of(file, context) ? start_kernel(file, parent, event->kernel.gpu_ns) : 0;
        break;
    case NETWORK_WORK:
        made = start_work(file, context, event);
        break;
    case CHUNK:
        made = parent >> TYPE_SHIFT == NETWORK_WORK ? (uint64_t)CHUNK << TYPE_SHIFT | parent % LINKS : 0;
        break;
    }
    *handle = (void *)made;
    return SUCCESS;
}

static int stop_event(void *handle) {
    struct file *file = GET(mapped);
    if (file && (uintptr_t)handle >> TYPE_SHIFT == CHUNK) {
        struct link *link = settled_link(file, (uintptr_t)handle);
        BUMP(link->done, 1);
    }
    return SUCCESS;
}

static int record_state(void *handle, int state, uint64_t *value) {
    struct file *file = GET(mapped);
    uint64_t type = file ? (uintptr_t)handle >> TYPE_SHIFT : 0;
    if (type == CHUNK)
        move_chunk(file, (uintptr_t)handle, state, value ? *value : 0);
    else if (type == KERNEL && state == KERNEL_ENDED)
        end_kernel(file, (uintptr_t)handle, value ? *value : 0);
    return SUCCESS;
}

static void turn_on(logger log) {
    const char *folder = getenv("FABRICWATCH_PROBE_DIR"), *why = "it is not set";
    SET(owner, getpid());
    SET(mapped, folder && *folder ? create_file(folder, &why) : NULL);
    process_mark = check_of((uint64_t[]){(uint64_t)getpid(), now()}, 2) >> 32 << 32;
    if (GET(mapped))
        return;
    char line[512];
    snprintf(line, sizeof line, "fabricwatch probe is off: FABRICWATCH_PROBE_DIR=%.300s: %s", folder ? folder : "", why);
    if (log)
        log(LOG_WARNING, ~0ul, "fabricwatch", 0, "%s", line);
    else
        fprintf(stderr, "%s\n", line);
}

/* Takes the slots in turn, so that a closed communicator stays readable for as long as possible. */
static uint64_t open_communicator(struct file *file, uint64_t hash, int nodes, int ranks, int rank) {
    for (int try = 0; try < COMMUNICATORS; try++) {
        uint32_t id = (uint32_t)++communicators_opened;
        struct communicator *slot = &file->communicators[id % COMMUNICATORS];
        if (id && (!GET(slot->context) || GET(slot->closed_at))) {
            uint64_t identity[] = {process_mark | id, hash, (uint32_t)rank, (uint32_t)ranks, (uint32_t)nodes};
            publish((word *)slot, identity, LENGTH(identity));
            SET(slot->lacks_work, 0);
            SET(slot->closed_at, 0);
            return identity[0];
        }
    }
    ADD(file->header.skipped_communicators, 1);
    return 0;
}

static int init_v4(void **context, int *mask, const char *name, uint64_t hash, int nodes, int ranks, int rank,
                   logger log) {
    (void)name;
    int error = errno;
    pthread_mutex_lock(&setting_up);
    /* A forked child must not write to its parent's file. */
    if (GET(owner) != getpid())
        turn_on(log);
    struct file *file = GET(mapped);
    *context = file ? (void *)open_communicator(file, hash, nodes, ranks, rank) : NULL;
    /* NCCL has one mask for all communicators, so one that was skipped must not clear it. */
    *mask = file ? GROUP | COLLECTIVE | TRANSFER | NETWORK_WORK | CHUNK | KERNEL : 0;
    pthread_mutex_unlock(&setting_up);
    errno = error;
    return SUCCESS;
}

static int init_v5(void **context, uint64_t hash, int *mask, const char *name, int nodes, int ranks, int rank,
                   logger log) {
    return init_v4(context, mask, name, hash, nodes, ranks, rank, log);
}

static int finalize(void *context) {
    struct file *file = GET(mapped);
    struct communicator *communicator = file ? communicator_of(file, context) : NULL;
    if (communicator)
        SET(communicator->closed_at, now());
    return SUCCESS;
}

/* The time of the exit shows for how long a saved file's calls had been waiting. */
__attribute__((destructor)) static void note_exit(void) {
    struct file *file = GET(mapped);
    if (file && GET(owner) == getpid())
        SET(file->header.exited_at, now());
}

/* NCCL 2.27 takes version 4. Later ones would too, but they leave out the channels of a Send or Recv for it. */
EXPORTED struct profiler_v4 ncclProfiler_v4 = {"fabricwatch", init_v4, {start_event, stop_event, record_state, finalize}};
EXPORTED struct profiler_v5 ncclProfiler_v5 = {"fabricwatch", init_v5, {start_event, stop_event, record_state, finalize}};
