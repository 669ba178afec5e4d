/* Hints for plain C loops that the compiler vectorizes. */
#pragma once

#ifndef ALWAYS_INLINE
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#endif

/* Unrolls the loop that follows, so that its counter is a constant in each copy. */
#ifndef UNROLLED
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Compiles a static function for several vector widths, and lets the loader pick the widest that the CPU has. */
#ifdef __x86_64__
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif
