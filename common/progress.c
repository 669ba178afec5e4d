#include "common/progress.h"

#include "common/clock.h"
#include "common/text.h"

#include <unistd.h>

enum { BAR_CELLS = 24 };

#define TERMINAL_INTERVAL 0.1
#define FIRST_LOG_INTERVAL 10.0

progress progress_start(const char *label, uint64_t total_bytes) {
    double now = clock_seconds();
    return (progress){label, total_bytes, .started = now, .shown = now, .on_terminal = isatty(STDERR_FILENO)};
}

progress progress_start_tokens(const char *label, uint64_t tokens, uint32_t passes) {
    progress bar = progress_start(label, tokens * passes);
    bar.passes = passes;
    return bar;
}

static void show(const progress *bar, double elapsed) {
    double share = (double)bar->done / (double)bar->total;
    int filled = (int)(share * BAR_CELLS), seconds_left = (int)(elapsed * (1 - share) / share + 0.5);
    if (bar->on_terminal)
        fprintf(stderr, "\r\033[K%s [%-*.*s]", bar->label, BAR_CELLS, filled, "########################");
    else
        fprintf(stderr, "%s:", bar->label);
    double rate = (double)bar->done / elapsed;
    if (bar->passes)
        fprintf(stderr, " %3.0f%%  %.0f tok/s", 100 * share, rate / bar->passes);
    else
        fprintf(stderr, " %3.0f%%  %s/s", 100 * share, text_of_bytes((uint64_t)rate).text);
    fprintf(stderr, "  %d:%02d left%s", seconds_left / 60, seconds_left % 60, bar->on_terminal ? "" : "\n");
}

void progress_advance(progress *bar, uint64_t amount) {
    if (!bar || !amount) return;
#pragma omp critical(progress)
    {
        bar->done += amount;
        double now = clock_seconds();
        /* In a log the lines come further and further apart, so that a long job prints few. */
        double interval = bar->on_terminal ? TERMINAL_INTERVAL : FIRST_LOG_INTERVAL + (bar->shown - bar->started) / 2;
        if (now - bar->shown >= interval) {
            bar->shown = now;
            show(bar, now - bar->started);
        }
    }
}

void progress_end(progress *bar) {
    if (bar->on_terminal && bar->shown > bar->started) fputs("\r\033[K", stderr);
}
