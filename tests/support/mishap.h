/* A test program that includes this has its pwrite() replaced, so that something can go wrong at any one write. */
#pragma once

#include "tests/support/check.h"

#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NEVER = -1 };

typedef struct {
    long writes; /* so far */
    long at;     /* the write at which one of these befalls */
    int signal_number;
    bool fills_disk;
    void (*happen)(void);
} write_mishap;

static write_mishap mishap = {.at = NEVER};

/* A signal comes when its write is half done. */
// NOLINTNEXTLINE(misc-definitions-in-headers): in an archive, it would reach every test program
ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset) {
    write_mishap now = mishap.writes++ == mishap.at ? mishap : (write_mishap){0};
    if (now.happen) now.happen();
    if (now.fills_disk) {
        errno = ENOSPC;
        return -1;
    }
    ssize_t written = syscall(SYS_pwrite64, fd, buf, now.signal_number ? n / 2 : n, offset);
    if (now.signal_number) raise(now.signal_number);
    return written;
}

/* Runs `job` in a child process, which the signal must end. */
static inline void stop_at_write(long at, int signal_number, bool (*job)(void)) {
    pid_t child = fork();
    if (!child) {
        mishap = (write_mishap){.at = at, .signal_number = signal_number};
        job();
        _exit(EXIT_SUCCESS);
    }
    int status;
    waitpid(child, &status, 0);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == signal_number);
}
