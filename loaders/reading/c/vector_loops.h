/* The body of each vectors_*.c, which first chooses an instruction set. */

#include <stdint.h>
#include <string.h>

#include "vectors.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

static void hash(void *state, const char *data, size_t size)
{
    XXH3_64bits_update(state, data, size);
}

/* A NaN keeps its payload and becomes quiet, as it does in the processor's own conversion. */
static uint32_t float16_to_float32(uint16_t bits)
{
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = bits & 0x7fffu;
    float subnormal = (float)magnitude * 0x1p-24f;
    uint32_t wide;
    memcpy(&wide, &subnormal, sizeof wide);
    if (magnitude >= 0x0400)
        wide = (magnitude << 13) + ((127u - 15u) << 23);
    if (magnitude >= 0x7c00)
        wide |= 0x7f800000;
    if (magnitude > 0x7c00)
        wide |= 0x00400000;
    return sign | wide;
}

static void widen_float16(char *target, const char *source, size_t count)
{
    size_t done = 0;
#ifdef HAS_F16C
    for (; done + 8 <= count; done += 8) {
        __m128i narrow = _mm_loadu_si128((const __m128i *)(source + 2 * done));
        _mm256_storeu_ps((float *)(target + 4 * done), _mm256_cvtph_ps(narrow));
    }
#endif
    for (; done < count; done++) {
        uint16_t narrow;
        memcpy(&narrow, source + 2 * done, sizeof narrow);
        uint32_t wide = float16_to_float32(narrow);
        memcpy(target + 4 * done, &wide, sizeof wide);
    }
}

static void widen_bfloat16(char *target, const char *source, size_t count)
{
    for (size_t done = 0; done < count; done++) {
        uint16_t narrow;
        memcpy(&narrow, source + 2 * done, sizeof narrow);
        uint32_t wide = (uint32_t)narrow << 16;
        memcpy(target + 4 * done, &wide, sizeof wide);
    }
}
