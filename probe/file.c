/* Makes the probe's file in such a way that no later write to it can fail. It runs once, in the first init. */
#define _GNU_SOURCE
#include "file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#define KEPT_NS (3600 * 1000000000ull)
enum { MOST_LISTED = 10000 };

/* A write to a mapping that finds no room kills the process. Space can be reserved against that only where a
 * file is rewritten in place, which rules out btrfs, ZFS and every network file system. */
static int keeps_its_promises(int folder) {
    enum { TMPFS = 0x01021994, EXT4 = 0xef53, XFS = 0x58465342, OVERLAY = 0x794c7630 };
    struct statfs system;
    if (fstatfs(folder, &system))
        return 0;
    return system.f_type == TMPFS || system.f_type == EXT4 || system.f_type == XFS || system.f_type == OVERLAY;
}

/* fstat is a symbol only from glibc 2.33 on, and a job's container may be older than the one that built this. */
static int status_of(int descriptor, struct stat *status) { return (int)syscall(SYS_fstat, descriptor, status); }

/* Says whether a file is an original of this user's, whose process is gone and made its last call long ago. */
static int is_abandoned(int descriptor) {
    struct header header;
    struct stat status;
    struct flock lock = {.l_type = F_RDLCK};
    return !status_of(descriptor, &status) && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
           pread(descriptor, &header, sizeof header, 0) == sizeof header &&
           !memcmp(header.magic, MAGIC, sizeof header.magic) && header.version == VERSION &&
           header.inode == status.st_ino && header.active_at + KEPT_NS < now() &&
           !fcntl(descriptor, F_GETLK, &lock) && lock.l_type == F_UNLCK;
}

/* Removes the files of earlier jobs, which would fill the memory of a node that has no sidecar. */
static void sweep(DIR *folder) {
    struct dirent *entry;
    for (int listed = 0; listed < MOST_LISTED && (entry = readdir(folder)); listed++) {
        if (fnmatch("fabricwatch-*.probe", entry->d_name, 0))
            continue;
        int descriptor = openat(dirfd(folder), entry->d_name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (descriptor < 0)
            continue;
        if (is_abandoned(descriptor))
            unlinkat(dirfd(folder), entry->d_name, 0);
        close(descriptor);
    }
}

/* Reserves the file's space and maps it. The lock tells readers that this process lives, in any container. */
static struct file *map(int descriptor) {
    struct flock lock = {.l_type = F_WRLCK};
    struct stat status;
    int error = posix_fallocate(descriptor, 0, sizeof(struct file));
    if (error) {
        errno = error;
        return NULL;
    }
    /* Everyone may read it, whatever the umask. Nobody may write, since cutting it short would kill the job. */
    if (fcntl(descriptor, F_SETLK, &lock) || fchmod(descriptor, 0444) || status_of(descriptor, &status))
        return NULL;
    struct file *file = mmap(NULL, sizeof *file, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (file == MAP_FAILED)
        return NULL;
    /* This takes every page's first fault now, and not in a callback. */
    memset(file, 0, sizeof *file);
    file->header.version = VERSION;
    file->header.pid = (uint64_t)getpid();
    file->header.inode = status.st_ino;
    file->header.active_at = now();
    gethostname(file->header.host, sizeof file->header.host - 1);
    memcpy(file->header.magic, MAGIC, sizeof file->header.magic);
    return file;
}

/* The file gets its name once it is whole. Its descriptor stays open, since closing it would drop the lock. */
static struct file *create_in(int folder, const char **why) {
    char host[65] = "", hidden[160];
    struct timespec time = {0};
    gethostname(host, sizeof host - 1);
    clock_gettime(CLOCK_REALTIME, &time);
    snprintf(hidden, sizeof hidden, ".fabricwatch-%s.%d.t%lx%08lx.probe", host, getpid(), time.tv_sec, time.tv_nsec);
    int descriptor = openat(folder, hidden, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0444);
    struct file *file = descriptor < 0 ? NULL : map(descriptor);
    if (file && !renameat(folder, hidden, folder, hidden + 1))
        return file;
    *why = strerror(errno);
    if (file)
        munmap(file, sizeof *file);
    if (descriptor >= 0) {
        unlinkat(folder, hidden, 0);
        close(descriptor);
    }
    return NULL;
}

struct file *create_file(const char *path, const char **why) {
    struct file *file = NULL;
    struct rlimit limit;
    DIR *folder = opendir(path);
    if (!folder) {
        *why = strerror(errno);
        return NULL;
    }
    if (!keeps_its_promises(dirfd(folder))) {
        *why = "it is not on tmpfs, ext4, XFS or overlayfs";
    } else if (getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur < sizeof *file) {
        *why = "ulimit -f is too low"; /* Passing that limit raises a fatal signal. */
    } else {
        sweep(folder);
        file = create_in(dirfd(folder), why);
    }
    closedir(folder);
    return file;
}
