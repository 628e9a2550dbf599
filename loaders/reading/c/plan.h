/* Running a CopyPlan, in plain C. loaders/reading/numpy_kernel.py is the specification. */

#ifndef WDS_PLAN_H
#define WDS_PLAN_H

#include <stdbool.h>
#include <stdint.h>

#include "vectors.h"

/* These numbers are those of loaders/planning/copy_plan.py and loaders/reading/outcome.py. */
enum { SHARD, OFFSET, SIZE, CHECKSUM, FIRST_COPY, COPY_COUNT, FIELD, SAMPLE, READ_COLUMNS };
enum { OUTPUT, TARGET, SOURCE, WIDTH, CONVERSION, FIRST_AXIS };
enum { EXTENT, SOURCE_STRIDE, TARGET_STRIDE, AXIS_COLUMNS };
enum { AS_STORED, FROM_FLOAT16, FROM_BFLOAT16 };
enum fault { NO_FAULT, BAD_READ, BAD_COPY, BAD_FILL, CUT_OFF, WRONG_CHECKSUM, IO_ERROR };
enum { MAX_AXES = 32 };

/* Rows of int64, which need not be aligned. */
struct table {
    const char *data;
    int64_t rows, columns;
};

struct memory {
    char *data;
    int64_t size;
};

/* An open file, or bytes that are in memory already. */
struct shard {
    bool is_file;
    int fd;
    struct memory memory;
};

struct plan {
    struct table reads, copies, fills;
    const struct shard *shards;
    int64_t shard_count;
    const struct memory *outputs;
    int64_t output_count;
    bool verify;
    bool timed; /* whether to add up the outcome's clocks */
    const struct vectors *vectors;
};

struct outcome {
    enum fault fault;
    int64_t row;
    int error_number;
    int64_t check_nanoseconds, copy_nanoseconds;
};

/* Trusts nothing in the tables, and stops at the first fault. Needs no GIL. */
struct outcome run_plan(const struct plan *plan);

#endif
