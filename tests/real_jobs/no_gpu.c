/* A stand-in for CUDA and NVML, with which PyPI's NCCL sets up communicators and queues calls without a GPU.
 *
 * Device memory is host memory, and every stream is always idle. A launch only notes which communicator it is for.
 * nccl_rank.py then plays the GPU, by writing the stamps that a kernel would write. No data moves.
 *
 * It is preloaded under the name of NVML's library. It also gives the process a host name of its own, keeps its
 * sockets on loopback and on the test's ports, and makes NCCL's busy loops nap.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, CUDA_VERSION = 12090, COMPUTE_CAPABILITY = 8 };

static int setting(const char *name) { return atoi(getenv(name)); }
static int succeed(void) { return OK; }

static void *stand_in(const char *name) {
    void *own = dlsym(RTLD_DEFAULT, name);
    return own ? own : (void *)succeed;
}

/* CUDA's runtime is linked into NCCL statically. This overwrites the start of one of its functions, in this
 * process's memory, with an x86-64 jump to the function of that name below, or to one that only succeeds. */
int redirect(unsigned char *function, const char *name) {
    unsigned char jump[14] = {0xff, 0x25};
    void *target = stand_in(name);
    memcpy(jump + 6, &target, sizeof target);
    uintptr_t page = (uintptr_t)function & ~(uintptr_t)4095;
    if (mprotect((void *)page, 2 * 4096, PROT_READ | PROT_WRITE | PROT_EXEC))
        return errno;
    memcpy(function, jump, sizeof jump);
    return OK;
}

/* ---- The device */

#define GIVES(name, type, value) \
    int name(type *out) { return *out = (type)(value), OK; }

GIVES(cudaGetDevice, int, 0)
GIVES(cudaGetDeviceCount, int, 1)
GIVES(cudaDriverGetVersion, int, CUDA_VERSION)
GIVES(cudaRuntimeGetVersion, int, CUDA_VERSION)
GIVES(cuDeviceGet, int, 0)
GIVES(cuCtxGetCurrent, uintptr_t, 1)
GIVES(cudaStreamCreateWithFlags, uintptr_t, 1)
GIVES(cudaStreamCreateWithPriority, uintptr_t, 1)
GIVES(cudaEventCreate, uintptr_t, 1)
GIVES(cudaEventCreateWithFlags, uintptr_t, 1)
GIVES(cudaMemPoolCreate, uintptr_t, 1)
GIVES(cudaGetFuncBySymbol, uintptr_t, 1)

const char *cudaGetErrorString(void) { return "an error of the stand-in"; }

int cudaDeviceGetAttribute(int *value, int attribute) {
    enum { MULTIPROCESSORS = 16, MAJOR_VERSION = 75, SHARED_MEMORY = 97 };
    *value = attribute == MAJOR_VERSION ? COMPUTE_CAPABILITY
           : attribute == MULTIPROCESSORS ? 108
           : attribute == SHARED_MEMORY ? 163 << 10 : 0;
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }

int cudaGetDeviceProperties_v2(char *properties) {
    memset(properties, 0, 1000);
    strcpy(properties, "No GPU");
    return OK;
}

int cudaDeviceGetPCIBusId(char *address, int size) {
    snprintf(address, (size_t)size, "0000:%02x:00.0", 0xe0 + setting("RANK"));
    return OK;
}

int cuDeviceGetUuid(char *uuid) {
    memset(uuid, 1 + setting("RANK"), 16);
    return OK;
}

int cudaFuncGetAttributes(void *attributes) {
    memset(attributes, 0, 56);
    return OK;
}

/* No stream is ever being captured into a graph. */
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return *status = 0, OK; }
int cudaStreamGetCaptureInfo_v3(void *stream, int *status) { return *status = 0, OK; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, OK; }

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *status) {
    *function = stand_in(name);
    if (status)
        *status = OK;
    return OK;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, uint64_t flags, int *status) {
    return cudaGetDriverEntryPoint(name, function, flags, status);
}

GIVES(nvmlDeviceGetCount_v2, int, 1)
int nvmlInit_v2(void) { return OK; }
const char *nvmlErrorString(void) { return "not supported by the stand-in"; }
int nvmlDeviceGetHandleByIndex(int index, uintptr_t *device) { return *device = 1, OK; }
int nvmlDeviceGetHandleByPciBusId(const char *address, uintptr_t *device) { return *device = 1, OK; }
int nvmlDeviceGetIndex(void *device, int *index) { return *index = 0, OK; }
int nvmlDeviceGetP2PStatus(void *one, void *other, int kind, int *status) { return *status = OK, OK; }
int nvmlDeviceGetCurrPcieLinkGeneration(void *device, int *generation) { return *generation = 4, OK; }
int nvmlDeviceGetCurrPcieLinkWidth(void *device, int *lanes) { return *lanes = 16, OK; }
int nvmlDeviceGetNvLinkCapability(void) { return NOT_SUPPORTED; }

int nvmlDeviceGetPciInfo_v3(void *device, char *facts) {
    enum { ADDRESS_AT = 36, ADDRESS_BYTES = 32 };
    memset(facts, 0, ADDRESS_AT);
    return cudaDeviceGetPCIBusId(facts + ADDRESS_AT, ADDRESS_BYTES);
}

int nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) {
    return *major = COMPUTE_CAPABILITY, *minor = 0, OK;
}

/* ---- Memory, which is never freed */

int cudaMalloc(void **memory, size_t size) {
    *memory = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return OK;
}

/* For each of 64 channels, a kernel notes the number and the time of its latest 64 starts, and likewise its ends. */
enum { CHANNELS = 64, KEPT_STAMPS = 64, MOST_TABLES = 64 };
struct stamp {
    _Atomic uint64_t number, ns;
};
static void *stamp_tables[MOST_TABLES];
static atomic_int stamp_table_count;

int cudaHostAlloc(void **memory, size_t size) {
    cudaMalloc(memory, size);
    if (size == CHANNELS * KEPT_STAMPS * sizeof(struct stamp))
        stamp_tables[stamp_table_count++ % MOST_TABLES] = *memory;
    return OK;
}

int cudaMallocAsync(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaMallocFromPoolAsync(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaHostGetDevicePointer(void **device, void *host) { return *device = host, OK; }
int cudaMemcpy(void *to, const void *from, size_t size) { return memcpy(to, from, size), OK; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemset(void *memory, int byte, size_t size) { return memset(memory, byte, size), OK; }
int cudaMemsetAsync(void *memory, int byte, size_t size) { return cudaMemset(memory, byte, size); }

/* ---- Kernels */

/* The communicator of the latest launch, as the device sees it. It is the kernel's first argument. */
void **launched;

int cuLaunchKernelEx(void *configuration, void *kernel, void **arguments, void **packed) {
    if (packed)
        launched = *(void ***)packed[1];
    return OK;
}

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) { return function(argument), OK; }

/* Stamps the start or the end of a kernel on channel 0. A communicator points first to its starts, then its ends. */
int stamp_kernel(void **communicator, uint64_t number, int has_ended) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    for (int field = 0, found = 0; field < 64; field++)
        for (int table = 0; table < stamp_table_count && table < MOST_TABLES; table++)
            if (communicator[field] == stamp_tables[table] && found++ == has_ended) {
                struct stamp *stamp = (struct stamp *)stamp_tables[table] + number % KEPT_STAMPS;
                stamp->ns = (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
                stamp->number = number;
                return OK;
            }
    return NOT_SUPPORTED;
}

/* ---- The host */

int gethostname(char *name, size_t size) {
    snprintf(name, size, "%s", getenv("NCCL_HOSTID"));
    return OK;
}

/* NCCL lets the kernel choose most of its ports. Here each is the next free one from FIRST_PORT on. */
int bind(int descriptor, __CONST_SOCKADDR_ARG any, socklen_t size) {
    static atomic_int taken;
    if (any.__sockaddr__->sa_family == AF_UNIX)
        return (int)syscall(SYS_bind, descriptor, any.__sockaddr__, size);
    struct sockaddr_in address = *any.__sockaddr_in__;
    if (address.sin_family != AF_INET || address.sin_addr.s_addr != htonl(INADDR_LOOPBACK))
        return errno = EACCES, -1;
    if (address.sin_port)
        return (int)syscall(SYS_bind, descriptor, &address, size);
    for (int offset; (offset = taken++) < setting("PORTS");) {
        address.sin_port = htons((uint16_t)(setting("FIRST_PORT") + offset));
        if (!syscall(SYS_bind, descriptor, &address, size))
            return OK;
    }
    return -1;
}

static long nap_if(int is_idle, long result) {
    int error = errno;
    if (is_idle)
        usleep(3000);
    errno = error;
    return result;
}

int sched_yield(void) { return (int)nap_if(1, OK); }

ssize_t recv(int descriptor, void *buffer, size_t size, int flags) {
    long result = syscall(SYS_recvfrom, descriptor, buffer, size, flags, NULL, NULL);
    return nap_if(result < 0, result);
}

int accept(int descriptor, __SOCKADDR_ARG address, socklen_t *size) {
    long result = syscall(SYS_accept, descriptor, address.__sockaddr__, size);
    return (int)nap_if(result < 0, result);
}

int poll(struct pollfd *descriptors, nfds_t count, int milliseconds) {
    return (int)syscall(SYS_poll, descriptors, count, milliseconds ? milliseconds : 1);
}
