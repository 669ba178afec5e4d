/* Renders chat templates for the reference tests.
 *
 * Reads a JSON array of {"template": source, "variables": object} on stdin, and prints an array that holds
 * {"output": text} or {"error": message} for each. */
#include "common/file.h"
#include "common/json.h"
#include "runtime/template/template.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void append_result(buffer *results, const cJSON *job) {
    qerror err;
    buffer text = {0};
    const char *source;
    chat_template *parsed = NULL;
    if (json_need_text(job, "template", &source, &err)) parsed = template_parse(source, strlen(source), &err);
    bool rendered = parsed && template_render(parsed, json_member(job, "variables"), &text, &err);
    if (!rendered) buffer_append_text(&text, err.message);
    buffer_printf(results, "{\"%s\":", rendered ? "output" : "error");
    json_append_string(results, text.data, text.size);
    buffer_append_text(results, job->next ? "},\n" : "}");
    template_free(parsed);
    buffer_free(&text);
}

int main(void) {
    qerror err;
    buffer input = {0}, results = {0};
    bool was_read = stream_read_all(STDIN_FILENO, "stdin", JSON_MAX_FILE_BYTES, &input, &err);
    cJSON *jobs = was_read ? json_parse(input.data, input.size, &err) : NULL;
    buffer_free(&input);
    if (!jobs) {
        error_print(stderr, "render_template", &err);
        return EXIT_FAILURE;
    }
    buffer_append_text(&results, "[");
    for (const cJSON *job = jobs->child; job; job = job->next)
        append_result(&results, job);
    printf("%s]\n", results.data);
    buffer_free(&results);
    cJSON_Delete(jobs);
    return EXIT_SUCCESS;
}
