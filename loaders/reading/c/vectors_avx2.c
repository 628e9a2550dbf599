/* For x86-64 processors that have AVX2. */

#include "vectors.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define XXH_VECTOR XXH_AVX2
#define HAS_F16C
#include "vector_loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const struct vectors avx2_vectors = {"AVX2", hash, widen_float16, widen_bfloat16};
#endif
