/* What every kernel needs. Each C file of this folder is part of the build.
 *
 *     KERNEL(scale, "Ffw") {
 *         REQUIRE(arg[2].size == 4 * arg[0].count);
 *         FOR_TILES(at, n, arg[0].count) {
 *             float tile[TILE];
 *             widen(&arg[0], at, n, tile);
 *             FOR(i, n) ((any_f32 *)arg[2].data)[at + i] = tile[i] * (float)arg[1].real;
 *         }
 *         return 0;
 *     }
 *
 * stands in for the Python function `scale` that is marked `@kernel`. It runs without the GIL, and
 * returns a whole number that is not negative. Its body, with the INLINE functions that it calls,
 * is compiled once for each instruction set: write plain loops, for the compiler to vectorise.
 * Products and sums are never fused or reordered, so they round as numpy's do.
 *
 * The letters give the arguments:
 *     r, w   any contiguous buffer, to read or to write
 *     F, O   a contiguous array of bfloat16, float16 or float32, to read or to write
 *     i, f   an int (its low 64 bits), a float
 *     *      the letter before it stands for all further arguments
 * Python's function is called instead if an array is of another kind, or the result is DECLINED.
 */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define FOR(i, n) for (size_t i = 0; i < (size_t)(n); i++)
#define REQUIRE(condition) do { if (!(condition)) return -1; } while (0) /* A ValueError. */

enum { DECLINED = -2 };
#undef MAX
#undef MIN
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* Lets the compiler reorder the sums, minima and maxima of the next loop, which are named. */
#define PRAGMA(text) _Pragma(#text)
#define REDUCING(...) PRAGMA(omp simd __VA_ARGS__)

/* Floats are widened a tile at a time, which stays in the fastest cache. */
enum { TILE = 512 };
#define FOR_TILES(at, n, count) \
    for (size_t at = 0, n; (n = (count) - at < TILE ? (count) - at : TILE); at += n)

/* For pointers into buffers, which may lie at any address. */
typedef float any_f32 __attribute__((aligned(1), may_alias));
typedef double any_f64 __attribute__((aligned(1), may_alias));
typedef uint16_t any_u16 __attribute__((aligned(1), may_alias));
typedef uint32_t any_u32 __attribute__((aligned(1), may_alias));
typedef uint64_t any_u64 __attribute__((aligned(1), may_alias));

typedef struct {
    uint8_t *data;
    size_t size, count; /* In bytes, and in elements. */
    enum { BF16 = 'E', F16 = 'e', F32 = 'f' } type;
    int64_t integer;
    double real;
} Arg;

enum { BASELINE, AVX2, INSTRUCTION_SETS };
extern int instructions; /* The set in use. */

typedef struct Kernel {
    const char *name, *letters;
    int64_t (*run[INSTRUCTION_SETS])(const Arg *arg, size_t args);
    struct Kernel *next;
} Kernel;
extern Kernel *kernels;

#ifdef __x86_64__
#define WITH_AVX2 __attribute__((target("avx2,f16c,bmi2,popcnt,sse4.2")))
#else
#define WITH_AVX2
#endif

#define KERNEL(name, letters)                                                                     \
    INLINE int64_t name##_body(const Arg *arg, size_t args);                                      \
    static int64_t name##_baseline(const Arg *arg, size_t n) { return name##_body(arg, n); }      \
    WITH_AVX2 static int64_t name##_avx2(const Arg *arg, size_t n) { return name##_body(arg, n); }\
    __attribute__((constructor)) static void name##_register(void) {                              \
        static Kernel self = {#name, letters, {name##_baseline, name##_avx2}, NULL};              \
        self.next = kernels, kernels = &self;                                                     \
    }                                                                                             \
    INLINE int64_t name##_body(const Arg *arg, size_t args __attribute__((unused)))

INLINE uint32_t bits_of(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE float from_bits(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }

/* Sizes sort as these bits do, with infinity and then the NaNs last. */
INLINE int32_t size_bits(float value) { return bits_of(value) & 0x7FFFFFFF; }
enum { INFINITE = 0x7F800000 };

/* Not `condition ? a : b`, from which compilers make branches that they do not vectorise. */
INLINE uint32_t choose(bool condition, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -(uint32_t)condition); }

/* One value. Narrowing rounds to nearest, ties to even. */
INLINE float from_bf16(uint16_t bits) { return from_bits((uint32_t)bits << 16); }

INLINE uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return choose(value != value, (bits >> 16 & 0x8000) | 0x7FC0, rounded);
}

INLINE float from_f16(uint16_t bits) {
    uint32_t size = bits & 0x7FFF, normal = (size << 13) + (112 << 23);
    uint32_t wide = choose(size < 0x400, bits_of((float)(int32_t)size * 0x1p-24f), normal);
    return from_bits((wide | choose(size >= 0x7C00, 0x7F800000, 0)) | (uint32_t)(bits & 0x8000) << 16);
}

INLINE uint16_t to_f16(float value) {
    uint32_t size = bits_of(value) & 0x7FFFFFFF;
    uint32_t normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    uint32_t small = bits_of(from_bits(size) + 0.5f) - bits_of(0.5f); /* The addition rounds. */
    uint32_t large = choose(size > 0x7F800000, 0x7E00 | (size >> 13 & 0x3FF), 0x7C00);
    uint32_t half = choose(size < 113 << 23, small, choose(size < 143 << 23, normal, large));
    return half | (bits_of(value) >> 16 & 0x8000);
}

/* The elements `at` to `at + n` of an F or O argument, to and from a tile. */
void widen(const Arg *array, size_t at, size_t n, float *restrict tile);
void narrow(const float *restrict tile, const Arg *array, size_t at, size_t n);

/* False if a value does not stay finite. That is rare, and left to numpy, which finds out why. */
bool narrow_finite(const float *restrict tile, const Arg *array, size_t at, size_t n);

/* Runs a statement for `i` up to `n`, with the element `at + i` as `x`. The usual type needs no tile. */
#define FOR_VALUES(i, x, array, at, n, ...)                                                       \
    do {                                                                                          \
        if ((array)->type == BF16) {                                                              \
            const any_u16 *restrict halves = (any_u16 *)(array)->data + (at);                     \
            FOR(i, n) { float x = from_bf16(halves[i]); __VA_ARGS__; }                            \
        } else {                                                                                  \
            float widened[TILE];                                                                  \
            widen(array, at, n, widened);                                                         \
            FOR(i, n) { float x = widened[i]; __VA_ARGS__; }                                      \
        }                                                                                         \
    } while (0)

INLINE bool same_counts(const Arg *arrays, size_t many, size_t count) {
    FOR(k, many) if (arrays[k].count != count) return false;
    return true;
}
