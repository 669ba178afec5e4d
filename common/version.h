/* The release that the three programs report and that qpack records in each file. */
#pragma once

#define QPACK_VERSION "0.1.0"
