/* Writing into a batch. It is far larger than the cache and is read much later, so long runs go round the cache.
 * That spares fetching each line before it is overwritten. */

#ifndef WDS_STORES_H
#define WDS_STORES_H

#include <stdint.h>
#include <string.h>

/* AddressSanitizer cannot see streaming stores, so it gets the plain version. */
#if defined(__SSE2__) && !defined(__SANITIZE_ADDRESS__)
#include <emmintrin.h>

static inline void store_bytes(char *target, const char *source, size_t size)
{
    enum { LINE_BYTES = 64, LEAST_STREAMED_BYTES = 1024 };
    size_t done = 0;
    if (size >= LEAST_STREAMED_BYTES) {
        done = -(uintptr_t)target % LINE_BYTES;
        memmove(target, source, done);
        for (; done + LINE_BYTES <= size; done += LINE_BYTES)
            for (size_t at = done; at < done + LINE_BYTES; at += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
    }
    memmove(target + done, source + done, size - done);
}

/* Other threads and devices see all that was stored only after this. */
static inline void finish_stores(void)
{
    _mm_sfence();
}

#else

static inline void store_bytes(char *target, const char *source, size_t size)
{
    memmove(target, source, size);
}

static inline void finish_stores(void)
{
}

#endif
#endif
