// Preloaded, it fails every lock call, as Lustre does when it is mounted with `noflock`.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/fcntl.h>
#include <sys/syscall.h>

long syscall(long number, ...);

int flock(int file, int operation) {
    errno = LOCK_ERROR;
    return -1;
}

int fcntl(int file, int command, long argument) {
    if (command == F_GETLK || command == F_SETLK || command == F_SETLKW) return flock(file, 0);
    return syscall(SYS_fcntl, file, command, argument);
}

int fcntl64(int file, int command, long argument) { return fcntl(file, command, argument); }
