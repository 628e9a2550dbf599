/* One row of a plan's copies or fills: checking its bounds, and carrying it out. */

#ifndef WDS_STRIDED_H
#define WDS_STRIDED_H

#include "plan.h"

struct axis {
    int64_t extent, source_stride, target_stride;
    int64_t source_reach; /* bytes from the first to the last that one step of this axis reads */
};

/* A row whose bounds hold. Its innermost axes, which are contiguous on both sides, are merged into one run. */
struct strided {
    char *target;
    int64_t source; /* an offset in the stored tensor; for a fill, the value's bits */
    int64_t width, conversion;
    int64_t run_bytes; /* as stored; 0 if there is nothing to do */
    int axis_count;
    struct axis axes[MAX_AXES]; /* innermost first */
};

/* Bytes `begin` to `end` of a stored tensor. */
struct piece {
    const char *data;
    int64_t begin, end;
};

/* These two return false if the row is out of bounds. */
bool load_copy(const struct plan *plan, int64_t row, int64_t stored_size, struct strided *copy);
bool load_fill(const struct plan *plan, int64_t row, struct strided *fill);

/* Do as much of a copy as comes from `piece`. */
void copy_piece(const struct strided *copy, const struct piece *piece, const struct vectors *vectors);
void fill_all(const struct strided *fill);

#endif
