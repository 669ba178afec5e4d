/* A model's folder comes from a stranger, and some of its files are copied into the .qm file. These checks keep it from
 * reaching for the user's own files. */
#pragma once

#include "common/error.h"

/* Each small file that the folder has must be a regular file, and no link to a private one. */
bool model_folder_check_small_files(const char *folder, qerror *err);

/* Whether a relative name, as an index gives it, stays inside the folder. */
bool model_folder_holds_name(const char *name);
