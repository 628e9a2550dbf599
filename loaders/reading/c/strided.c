#include "strided.h"

#include <string.h>

#include "stores.h"

enum { STAGING_BYTES = 4096 }; /* values are widened, and patterns laid out, this much at a time */

static size_t at_most(size_t size, size_t most)
{
    return size < most ? size : most;
}

/* *total += count * step, unless that overflows. */
static bool add_steps(int64_t *total, int64_t count, int64_t step)
{
    int64_t product;
    return !__builtin_mul_overflow(count, step, &product) && !__builtin_add_overflow(*total, product, total);
}

static bool has_valid_numbers(const struct plan *plan, const int64_t *row, int64_t columns)
{
    int64_t width = row[WIDTH], conversion = row[CONVERSION];
    if (width != 1 && width != 2 && width != 4 && width != 8)
        return false;
    bool widens = conversion == FROM_FLOAT16 || conversion == FROM_BFLOAT16;
    if (conversion != AS_STORED && !(widens && width == 2))
        return false;
    for (int64_t column = FIRST_AXIS; column < columns; column++)
        if (row[column] < 0)
            return false;
    return row[OUTPUT] >= 0 && row[OUTPUT] < plan->output_count && row[TARGET] >= 0;
}

static bool is_empty(const int64_t *row, int64_t columns)
{
    for (int64_t column = FIRST_AXIS; column < columns; column += AXIS_COLUMNS)
        if (row[column + EXTENT] == 0)
            return true;
    return false;
}

/* A `stored_size` below 0 marks a fill, which has no source. */
static bool load(const struct plan *plan, const struct table *table, int64_t number, int64_t stored_size,
                 struct strided *out)
{
    /* A private copy of the row, so that no other thread can change it after it is checked. */
    int64_t row[FIRST_AXIS + AXIS_COLUMNS * MAX_AXES];
    size_t row_bytes = (size_t)table->columns * sizeof *row;
    memcpy(row, table->data + (size_t)number * row_bytes, row_bytes);

    bool is_fill = stored_size < 0;
    if (!has_valid_numbers(plan, row, table->columns) || (is_fill && row[CONVERSION] != AS_STORED))
        return false;
    out->source = row[SOURCE];
    out->width = row[WIDTH];
    out->conversion = row[CONVERSION];
    out->axis_count = 0;
    out->run_bytes = 0;
    if (is_empty(row, table->columns))
        return true;

    int64_t growth = out->conversion == AS_STORED ? 1 : 2;
    int64_t source_reach = out->width, target_reach = out->width * growth, written = target_reach;
    out->run_bytes = out->width;
    for (int64_t column = table->columns - AXIS_COLUMNS; column >= FIRST_AXIS; column -= AXIS_COLUMNS) {
        struct axis axis = {
            .extent = row[column + EXTENT],
            .source_stride = is_fill ? 0 : row[column + SOURCE_STRIDE],
            .target_stride = row[column + TARGET_STRIDE],
            .source_reach = source_reach,
        };
        if (axis.extent == 1)
            continue;
        if (axis.source_stride % out->width || __builtin_mul_overflow(written, axis.extent, &written) ||
            !add_steps(&source_reach, axis.extent - 1, axis.source_stride) ||
            !add_steps(&target_reach, axis.extent - 1, axis.target_stride))
            return false;
        bool source_follows = is_fill || axis.source_stride == out->run_bytes;
        if (out->axis_count == 0 && source_follows && axis.target_stride == out->run_bytes * growth)
            out->run_bytes *= axis.extent;
        else
            out->axes[out->axis_count++] = axis;
    }

    const struct memory *output = &plan->outputs[row[OUTPUT]];
    if (written > output->size || target_reach > output->size - row[TARGET])
        return false;
    out->target = output->data + row[TARGET];
    return is_fill || (out->source >= 0 && out->source % out->width == 0 && source_reach <= stored_size - out->source);
}

bool load_copy(const struct plan *plan, int64_t row, int64_t stored_size, struct strided *copy)
{
    return load(plan, &plan->copies, row, stored_size, copy);
}

bool load_fill(const struct plan *plan, int64_t row, struct strided *fill)
{
    return load(plan, &plan->fills, row, -1, fill);
}

static void store_widened(char *target, const char *source, size_t count, void (*widen)(char *, const char *, size_t))
{
    _Alignas(64) char staging[STAGING_BYTES];
    for (size_t done = 0; done < count; done += STAGING_BYTES / 4) {
        size_t some = at_most(count - done, STAGING_BYTES / 4);
        widen(staging, source + 2 * done, some);
        store_bytes(target + 4 * done, staging, 4 * some);
    }
}

static void copy_run(const struct strided *copy, int64_t source, char *target, const struct piece *piece,
                     const struct vectors *vectors)
{
    int64_t begin = source > piece->begin ? source : piece->begin;
    int64_t end = source + copy->run_bytes < piece->end ? source + copy->run_bytes : piece->end;
    if (begin >= end)
        return;
    const char *from = piece->data + (begin - piece->begin);
    size_t size = (size_t)(end - begin);
    if (copy->conversion == AS_STORED)
        store_bytes(target + (begin - source), from, size);
    else if (copy->conversion == FROM_FLOAT16)
        store_widened(target + 2 * (begin - source), from, size / 2, vectors->widen_float16);
    else
        store_widened(target + 2 * (begin - source), from, size / 2, vectors->widen_bfloat16);
}

static void copy_axes(const struct strided *copy, int axis_count, int64_t source, char *target,
                      const struct piece *piece, const struct vectors *vectors)
{
    if (axis_count == 0) {
        copy_run(copy, source, target, piece, vectors);
        return;
    }
    const struct axis *axis = &copy->axes[axis_count - 1];
    /* Steps that end before the piece begins were done with an earlier piece. */
    int64_t behind = piece->begin - source - axis->source_reach;
    int64_t step = behind > 0 && axis->source_stride ? behind / axis->source_stride : 0;
    for (; step < axis->extent; step++) {
        int64_t step_source = source + step * axis->source_stride;
        if (step_source >= piece->end)
            return;
        copy_axes(copy, axis_count - 1, step_source, target + step * axis->target_stride, piece, vectors);
    }
}

void copy_piece(const struct strided *copy, const struct piece *piece, const struct vectors *vectors)
{
    if (copy->run_bytes)
        copy_axes(copy, copy->axis_count, copy->source, copy->target, piece, vectors);
}

static void fill_axes(const struct strided *fill, int axis_count, char *target, const char *pattern)
{
    if (axis_count == 0) {
        size_t size = (size_t)fill->run_bytes;
        for (size_t done = 0; done < size; done += STAGING_BYTES)
            store_bytes(target + done, pattern, at_most(size - done, STAGING_BYTES));
        return;
    }
    const struct axis *axis = &fill->axes[axis_count - 1];
    for (int64_t step = 0; step < axis->extent; step++)
        fill_axes(fill, axis_count - 1, target + step * axis->target_stride, pattern);
}

void fill_all(const struct strided *fill)
{
    if (!fill->run_bytes)
        return;
    _Alignas(64) char pattern[STAGING_BYTES];
    memcpy(pattern, &fill->source, (size_t)fill->width); /* its low bytes, as the format is little-endian */
    for (size_t size = (size_t)fill->width; size < at_most((size_t)fill->run_bytes, STAGING_BYTES); size *= 2)
        memcpy(pattern + size, pattern, size);
    fill_axes(fill, fill->axis_count, fill->target, pattern);
}
