/* The loops that gain from wide registers. Each is compiled once for each instruction set, and chosen at run time. */

#ifndef WDS_VECTORS_H
#define WDS_VECTORS_H

#include <stddef.h>

struct vectors {
    const char *name;
    /* `state` is an XXH3_state_t, whose layout is the same for every instruction set. */
    void (*hash)(void *state, const char *data, size_t size);
    /* `count` values become float32. Neither pointer need be aligned. */
    void (*widen_float16)(char *target, const char *source, size_t count);
    void (*widen_bfloat16)(char *target, const char *source, size_t count);
};

extern const struct vectors baseline_vectors; /* SSE2 on x86-64, NEON on 64-bit Arm */
#ifdef __x86_64__
extern const struct vectors avx2_vectors, avx512_vectors;
#endif

#endif
