/* For any processor: the compiler's default instruction set. */

#include "vector_loops.h"

const struct vectors baseline_vectors = {"baseline", hash, widen_float16, widen_bfloat16};
