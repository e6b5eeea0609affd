/* Between the stored floats and tiles of float32. */
#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

INLINE void widen_from(size_t i, const Arg *array, size_t at, size_t n, float *restrict tile) {
    const any_u16 *halves = (any_u16 *)array->data + at;
    if (array->type == F32) memcpy(tile, array->data + 4 * at, 4 * n);
    else if (array->type == BF16) for (; i < n; i++) tile[i] = from_bf16(halves[i]);
    else for (; i < n; i++) tile[i] = from_f16(halves[i]);
}

INLINE void narrow_from(size_t i, const float *restrict tile, const Arg *array, size_t at, size_t n) {
    any_u16 *halves = (any_u16 *)array->data + at;
    if (array->type == F32) memcpy(array->data + 4 * at, tile, 4 * n);
    else if (array->type == BF16) for (; i < n; i++) halves[i] = to_bf16(tile[i]);
    else for (; i < n; i++) halves[i] = to_f16(tile[i]);
}

WITH_AVX2 static void widen_avx2(const Arg *array, size_t at, size_t n, float *restrict tile) {
    size_t i = 0;
#ifdef __x86_64__
    const uint8_t *halves = array->data + 2 * at;
    if (array->type == F16)
        for (; i + 8 <= n; i += 8)
            _mm256_storeu_ps(tile + i, _mm256_cvtph_ps(_mm_loadu_si128((void *)(halves + 2 * i))));
#endif
    widen_from(i, array, at, n, tile);
}

WITH_AVX2 static void narrow_avx2(const float *restrict tile, const Arg *array, size_t at, size_t n) {
    size_t i = 0;
#ifdef __x86_64__
    uint8_t *halves = array->data + 2 * at;
    if (array->type == F16)
        for (; i + 8 <= n; i += 8)
            _mm_storeu_si128((void *)(halves + 2 * i), _mm256_cvtps_ph(_mm256_loadu_ps(tile + i), 0));
#endif
    narrow_from(i, tile, array, at, n);
}

void widen(const Arg *array, size_t at, size_t n, float *restrict tile) {
    if (instructions == AVX2) widen_avx2(array, at, n, tile);
    else widen_from(0, array, at, n, tile);
}

void narrow(const float *restrict tile, const Arg *array, size_t at, size_t n) {
    if (instructions == AVX2) narrow_avx2(tile, array, at, n);
    else narrow_from(0, tile, array, at, n);
}

INLINE bool narrow_finite_from(size_t i, int32_t largest, const float *restrict tile, const Arg *array, size_t at, size_t n) {
    if (i < n) narrow(tile + i, array, at + i, n - i);
    for (; i < n; i++) largest = MAX(largest, size_bits(tile[i]));
    return largest < (array->type == F32 ? INFINITE : array->type == BF16 ? 0x7F7F8000 : size_bits(65520));
}

WITH_AVX2 static bool narrow_finite_avx2(const float *restrict tile, const Arg *array, size_t at, size_t n) {
    size_t i = 0;
    int32_t largest = 0;
#ifdef __x86_64__
    /* By hand, since compilers pack the halves with three times the instructions. */
    typedef int32_t Words __attribute__((vector_size(32), aligned(1), may_alias));
    Words most = {0};
    uint8_t *halves = array->data + 2 * at;
    if (array->type == BF16)
        for (; i + 16 <= n; i += 16) {
            __m256i rounded[2];
            FOR(k, 2) {
                Words bits = *(const Words *)(tile + i + 8 * k);
                most = (Words)_mm256_max_epi32((__m256i)most, (__m256i)(bits & 0x7FFFFFFF));
                rounded[k] = _mm256_srli_epi32(_mm256_add_epi32((__m256i)bits, (__m256i)(0x7FFF + (bits >> 16 & 1))), 16);
            }
            _mm256_storeu_si256((void *)(halves + 2 * i), _mm256_permute4x64_epi64(_mm256_packus_epi32(rounded[0], rounded[1]), 0xD8));
        }
    FOR(k, 8) largest = MAX(largest, most[k]);
#endif
    return narrow_finite_from(i, largest, tile, array, at, n);
}

bool narrow_finite(const float *restrict tile, const Arg *array, size_t at, size_t n) {
    return instructions == AVX2 ? narrow_finite_avx2(tile, array, at, n) : narrow_finite_from(0, 0, tile, array, at, n);
}

/* Returns how many values became zero. */
KERNEL(cast, "OF") {
    const Arg *out = &arg[0], *source = &arg[1];
    REQUIRE(out->count == source->count);
    int32_t vanishing = out->type == F32 ? 0 : out->type == BF16 ? 0x8000 : size_bits(0x1p-25f);
    int64_t flushed = 0;
    FOR_TILES(at, n, out->count) {
        float tile[TILE];
        int32_t count = 0;
        FOR_VALUES(i, x, source, at, n, tile[i] = x, count += (size_bits(x) > 0) & (size_bits(x) <= vanishing));
        if (!narrow_finite(tile, out, at, n)) return DECLINED;
        flushed += count;
    }
    return flushed;
}
