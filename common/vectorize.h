/* Hints for plain C loops that the compiler vectorizes. PLAIN_LOOPS drops them, for builds that are sanitized or
 * emulated, and would take very long to compile with them. */
#pragma once

#ifdef PLAIN_LOOPS
#define ALWAYS_INLINE static inline
#define UNROLLED
#else
#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* Unrolls the loop that follows, so that its counter is a constant in each copy. */
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Compiles a static function for several vector widths, and lets the loader pick the widest that the CPU has. */
#if defined(__x86_64__) && !defined(PLAIN_LOOPS)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif
