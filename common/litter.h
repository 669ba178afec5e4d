/* Unfinished files and folders, which are removed if the program ends early: by exit(), or by a signal such as Ctrl-C.
 */
#pragma once

void litter_add(const char *path);

/* The path is finished, or gone. It need not have been added. */
void litter_forget(const char *path);

/* Safe in a signal handler. */
void litter_remove_all(void);
