/* Progress on stderr: a bar with rate and time left on a terminal, a few plain lines otherwise. */
#pragma once

#include <stdint.h>

typedef struct {
    const char *label;
    uint64_t total, done;
    uint32_t passes; /* 0 if it counts bytes */
    double started, shown;
    bool on_terminal;
} progress;

progress progress_start(const char *label, uint64_t total_bytes);

/* Counts tokens, each of them `passes` times. */
progress progress_start_tokens(const char *label, uint64_t tokens, uint32_t passes);

/* From any thread. With a NULL bar it does nothing. */
void progress_advance(progress *bar, uint64_t amount);

/* Clears the bar, so that a result or an error starts on a clean line. */
void progress_end(progress *bar);
