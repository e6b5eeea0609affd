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

KERNEL(convert, "FO") {
    REQUIRE(arg[0].count == arg[1].count);
    FOR_TILES(at, n, arg[0].count) {
        float tile[TILE];
        widen(&arg[0], at, n, tile);
        narrow(tile, &arg[1], at, n);
    }
    return 0;
}
