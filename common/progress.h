/* Progress on stderr: a bar with rate and time left on a terminal, a few plain lines otherwise. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *label;
    uint64_t total, done; /* bytes */
    double started, shown;
    bool on_terminal;
} progress;

progress progress_start(const char *label, uint64_t total_bytes);

/* From any thread. With a NULL bar it does nothing. */
void progress_advance(progress *bar, uint64_t bytes);

/* Clears the bar, so that a result or an error starts on a clean line. */
void progress_end(progress *bar);
