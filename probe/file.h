/* The probe's file, version 1. fabricwatch/parsing/job/probe_file.py reads it, and must change with it.
 *
 * It is all little-endian words of 64 bits, but for the magic and the host's name. Times are Unix nanoseconds.
 * A reader copies the file while it changes. So whatever spans several words has a check word, and counters,
 * which are one word each, are compared with each other only once they have stopped.
 */
#ifndef FABRICWATCH_FILE_H
#define FABRICWATCH_FILE_H

#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

typedef _Atomic uint64_t word;

_Static_assert(sizeof(void *) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "needs 64 bits, little-endian");
_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "needs atomics that take no lock");

#define MAGIC "\211FWPROBE"
enum { VERSION = 1, COMMUNICATORS = 256, LINES = 4096, LINKS = 4096, CALLS = 8192, RECORDS = 8192 };

struct header {
    char magic[8];
    uint64_t version, pid;
    uint64_t inode; /* It tells the original from a copy. */
    word exited_at;
    uint64_t spare0[3];
    /* Each group of eight words is a cache line, and has its own writer. */
    word queued, active_at, spare1[6];
    word finished, spare2[7];
    word skipped_communicators, skipped_calls, skipped_work, untimed_calls, foreign_work, spare3[3];
    char host[256];
};

struct communicator {
    word context; /* A mark of this process, then the communicator's id in the low 32 bits. 0 if never used. */
    word hash, rank, ranks, nodes, check;
    word closed_at;
    word lacks_work; /* Some of its network work was skipped, so the counts of its chunks are too low. */
};

/* Calls that are numbered together: a communicator's collectives, or its Sends to or Recvs from one peer.
 * Its key is the communicator's id << 32 | the kind << 30 | the peer. */
enum line_kind { COLLECTIVES, SENDS, RECEIVES };
struct line {
    word queued;
    word started, finished; /* The highest numbers, since NCCL reports no kernel for some calls. */
    word running;           /* Kernel channels that have started and not ended. */
};

/* One direction of one network connection.
 * Its key is the communicator's id << 32 | is for Send and Recv << 31 | sends << 30 | channel << 22 | peer. */
enum wait { ON_GPU, ON_CREDIT, ON_WIRE };
struct link {
    /* Chunks that have a buffer; that the GPU has filled (senders only); that have left or arrived; that are over. */
    word posted, ready, passed, done;
    word bytes, passed_at, changed_at;
    word waited[3];
};

/* A call that was queued. What it is, is the operation's number << 32 | the root or peer. */
struct call {
    word state; /* Its ticket << 16 | kernel channels that have started << 8 | those that have ended. */
    word what, bytes, check;
    word channels, sequence, gpu_start, gpu_end;
};

/* A call that has finished. */
struct record {
    word serial; /* From 1. */
    word line_key, sequence, what, bytes, gpu_duration, time, check;
};

struct file {
    struct header header;
    struct communicator communicators[COMMUNICATORS];
    word line_keys[LINES], link_keys[LINKS];
    struct line lines[LINES];
    struct link links[LINKS];
    struct call calls[CALLS];
    struct record records[RECORDS];
};

/* The coarse clock is read from memory. The fine one is a system call on some virtual machines. */
static inline uint64_t now(void) {
    struct timespec time = {0};
    clock_gettime(CLOCK_REALTIME_COARSE, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* Creates and maps this process's file. Returns NULL if it cannot, and says why. */
struct file *create_file(const char *folder, const char **why);

#endif
