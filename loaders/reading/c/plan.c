/* Fills first. Then each stored tensor is read, hashed and copied a piece at a time, while it is in the cache. */

#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "plan.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "stores.h"
#include "strided.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

enum {
    PIECE_BYTES = 128 << 10,      /* fits a core's own cache, and splits no value */
    MOST_ASKED_AHEAD = 256 << 20, /* of the disk, in one call */
};

/* What one call of run_plan works with. */
struct work {
    XXH3_state_t hash;
    const struct plan *plan;
    struct outcome outcome;
    char *scratch;
    int64_t read[READ_COLUMNS]; /* a private copy of the row in hand */
    const struct shard *shard;
    bool has_asked_ahead;
};

static int64_t smaller(int64_t one, int64_t other)
{
    return one < other ? one : other;
}

static int64_t clock_of(const struct work *work)
{
    struct timespec now = {0, 0};
    if (work->plan->timed)
        clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* False if the row is out of bounds. */
static bool load_read(const struct plan *plan, int64_t row, int64_t *read)
{
    size_t row_bytes = READ_COLUMNS * sizeof *read;
    memcpy(read, plan->reads.data + (size_t)row * row_bytes, row_bytes);
    return read[SHARD] >= 0 && read[SHARD] < plan->shard_count && read[OFFSET] >= 0 && read[SIZE] >= 0 &&
           read[SIZE] <= INT64_MAX - read[OFFSET] && read[FIRST_COPY] >= 0 && read[COPY_COUNT] >= 0 &&
           read[COPY_COUNT] <= plan->copies.rows - read[FIRST_COPY];
}

#ifdef RWF_NOWAIT
/* Has the disk start on all the reads that are left, so that they overlap each other and our work. */
static void ask_ahead(struct work *work)
{
    const struct plan *plan = work->plan;
    int64_t read[READ_COLUMNS], asked = 0;
    for (int64_t row = work->outcome.row; row < plan->reads.rows && load_read(plan, row, read); row++) {
        const struct shard *shard = &plan->shards[read[SHARD]];
        /* A piece at a time, as Linux ignores whatever is past the disk's read-ahead size. */
        for (int64_t done = 0; shard->is_file && done < read[SIZE] && asked < MOST_ASKED_AHEAD; done += PIECE_BYTES) {
            int64_t size = smaller(read[SIZE] - done, PIECE_BYTES);
            posix_fadvise(shard->fd, read[OFFSET] + done, size, POSIX_FADV_WILLNEED);
            asked += size;
        }
    }
    work->has_asked_ahead = true;
}
#endif

/* Reads as much as the page cache has. The first time that is not everything, the disk is asked ahead. */
static int64_t read_cached(struct work *work, char *into, int64_t begin, int64_t size)
{
    ssize_t count = 0;
#ifdef RWF_NOWAIT
    if (!work->has_asked_ahead) {
        struct iovec buffer = {into, (size_t)size};
        count = preadv2(work->shard->fd, &buffer, 1, work->read[OFFSET] + begin, RWF_NOWAIT);
        if (count < size)
            ask_ahead(work);
    }
#else
    (void)work, (void)into, (void)begin, (void)size;
#endif
    return count > 0 ? count : 0;
}

static enum fault read_exactly(struct work *work, char *into, int64_t begin, int64_t size)
{
    int64_t done = read_cached(work, into, begin, size);
    while (done < size) {
        ssize_t count = pread(work->shard->fd, into + done, (size_t)(size - done), work->read[OFFSET] + begin + done);
        if (count == 0)
            return CUT_OFF;
        if (count > 0) {
            done += count;
        } else if (errno != EINTR) {
            work->outcome.error_number = errno;
            return IO_ERROR;
        }
    }
    return NO_FAULT;
}

static void hash_bytes(struct work *work, const char *data, int64_t size)
{
    if (!work->plan->verify)
        return;
    int64_t started = clock_of(work);
    work->plan->vectors->hash(&work->hash, data, (size_t)size);
    work->outcome.check_nanoseconds += clock_of(work) - started;
}

static enum fault copy_from(struct work *work, const struct piece *piece)
{
    int64_t started = clock_of(work);
    for (int64_t number = 0; number < work->read[COPY_COUNT]; number++) {
        struct strided copy;
        if (!load_copy(work->plan, work->read[FIRST_COPY] + number, work->read[SIZE], &copy))
            return BAD_COPY;
        copy_piece(&copy, piece, work->plan->vectors);
    }
    work->outcome.copy_nanoseconds += clock_of(work) - started;
    return NO_FAULT;
}

static enum fault read_and_copy(struct work *work)
{
    struct piece piece = {NULL, 0, 0};
    while (piece.end < work->read[SIZE]) {
        int64_t size = smaller(work->read[SIZE] - piece.end, PIECE_BYTES);
        piece.begin = piece.end;
        piece.end += size;
        enum fault fault = NO_FAULT;
        if (work->shard->is_file) {
            piece.data = work->scratch;
            fault = read_exactly(work, work->scratch, piece.begin, size);
        } else {
            piece.data = work->shard->memory.data + work->read[OFFSET] + piece.begin;
        }
        if (fault)
            return fault;
        hash_bytes(work, piece.data, size);
        fault = copy_from(work, &piece);
        if (fault)
            return fault;
    }
    return NO_FAULT;
}

static enum fault run_read(struct work *work, int64_t row)
{
    const struct plan *plan = work->plan;
    int64_t *read = work->read;
    if (!load_read(plan, row, read))
        return BAD_READ;
    struct strided copy;
    for (int64_t number = 0; number < read[COPY_COUNT]; number++)
        if (!load_copy(plan, read[FIRST_COPY] + number, read[SIZE], &copy))
            return BAD_COPY;
    work->shard = &plan->shards[read[SHARD]];
    if (!work->shard->is_file && read[SIZE] && read[OFFSET] + read[SIZE] > work->shard->memory.size)
        return CUT_OFF;

    XXH3_64bits_reset(&work->hash);
    enum fault fault = read_and_copy(work);
    if (!fault && plan->verify && XXH3_64bits_digest(&work->hash) != (uint64_t)read[CHECKSUM])
        return WRONG_CHECKSUM;
    return fault;
}

static enum fault run_fill(struct work *work, int64_t row)
{
    struct strided fill;
    if (!load_fill(work->plan, row, &fill))
        return BAD_FILL;
    int64_t started = clock_of(work);
    fill_all(&fill);
    work->outcome.copy_nanoseconds += clock_of(work) - started;
    return NO_FAULT;
}

static void run_rows(struct work *work, int64_t count, enum fault (*run_row)(struct work *, int64_t))
{
    for (int64_t row = 0; row < count && !work->outcome.fault; row++) {
        work->outcome.row = row;
        work->outcome.fault = run_row(work, row);
    }
}

struct outcome run_plan(const struct plan *plan)
{
    struct work work = {.plan = plan, .scratch = aligned_alloc(4096, PIECE_BYTES)};
    if (!work.scratch)
        return (struct outcome){.fault = IO_ERROR, .error_number = ENOMEM};
    run_rows(&work, plan->fills.rows, run_fill);
    run_rows(&work, plan->reads.rows, run_read);
    finish_stores();
    free(work.scratch);
    return work.outcome;
}
