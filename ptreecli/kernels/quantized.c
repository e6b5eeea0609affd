/* Quantised codes, which share a scale with a group of their neighbours in a row.
 * The references are in quantization/grid.py. */
#include "kernels.h"

enum { INT8, UINT8, UINT4, FP8, FP4 }; /* As in `ROUNDED`. */

/* The runs of a row that lie in one group, the `g`th, and in the tile of `size` at `start`. */
#define FOR_RUNS(at, n, g, start, size, group)                                                    \
    for (size_t at = 0, g = (start) / (group), n;                                                 \
         at < (size) && (n = least((g + 1) * (group) - (start), size) - at); at += n, g++)

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t groups_in(size_t count, size_t group) { return (count - 1) / group + 1; }

/* Whether there are whole rows of float32 values, and a factor for each of their groups. */
INLINE bool fits(const Arg *values, const Arg *factors, int64_t count, int64_t group) {
    return count > 0 && group > 0 && values->size && values->size / 4 % count == 0 &&
           factors->size == 4 * (values->size / 4 / count) * groups_in(count, group);
}

/* Magnitudes are ordered as their bits are, and integers are quick to compare. */
INLINE uint32_t largest_of(const any_u32 *bits, size_t n) {
    uint32_t most = 0;
    FOR(i, n) most = (bits[i] & 0x7FFFFFFF) > most ? bits[i] & 0x7FFFFFFF : most;
    return most;
}

KERNEL(group_largest, "rwii") {
    REQUIRE(fits(&arg[0], &arg[1], arg[2].integer, arg[3].integer));
    size_t count = arg[2].integer, group = arg[3].integer;
    any_u32 *out = (any_u32 *)arg[1].data;
    FOR(row, arg[0].size / 4 / count) {
        const any_u32 *bits = (any_u32 *)arg[0].data + row * count;
        for (size_t at = 0; at < count; at += group) *out++ = largest_of(bits + at, least(group, count - at));
    }
    return 0;
}

/* A float with these many bits of fraction and of all but its sign, which saturates at `most`. */
INLINE uint32_t small_float(float value, int fraction, int bits, int bias, float most) {
    uint32_t size = bits_of(value) & 0x7FFFFFFF, dropped = 23 - fraction;
    size = size < bits_of(most) ? size : bits_of(most);
    uint32_t normal = (size - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
    uint32_t unit = (127 + 24 - bias - fraction) << 23; /* Adding this rounds to a subnormal step. */
    uint32_t small = bits_of(from_bits(size) + from_bits(unit)) - unit;
    return choose(size < (uint32_t)(128 - bias) << 23, small, normal) | bits_of(value) >> 31 << bits;
}

INLINE int32_t small_integer(float whole, float half) {
    whole = whole > -half ? whole : -half;
    return (int32_t)(whole < half - 1 ? whole : half - 1);
}

KERNEL(round_to_codes, "rrrwiii") {
    REQUIRE(fits(&arg[0], &arg[1], arg[4].integer, arg[5].integer));
    size_t count = arg[4].integer, group = arg[5].integer, groups = groups_in(count, group);
    int64_t kind = arg[6].integer;
    size_t shared = kind == UINT4 || kind == FP4 ? 2 : 1;
    REQUIRE(count % shared == 0 && arg[3].size == arg[0].size / 4 / shared);
    REQUIRE(!arg[2].size || arg[2].size == arg[1].size);
    float half = kind == UINT4 ? 8 : 128;
    int32_t offset = kind == INT8 ? 0 : half;
    FOR(row, arg[0].size / 4 / count) FOR_TILES(start, size, count) {
        const any_f32 *values = (any_f32 *)arg[0].data + row * count + start;
        float tile[TILE];
        uint8_t codes[TILE], *out = arg[3].data + (row * count + start) / shared;
        FOR_RUNS(at, n, g, start, size, group) {
            float scale = ((any_f32 *)arg[1].data)[row * groups + g];
            float zero = arg[2].size ? ((any_f32 *)arg[2].data)[row * groups + g] : 0;
            if (kind >= FP8) FOR(i, n) tile[at + i] = values[at + i] / scale;
            else FOR(i, n) tile[at + i] = rintf(values[at + i] / scale) + zero;
        }
        if (kind == FP8) FOR(i, size) codes[i] = small_float(tile[i], 3, 7, 7, 448);
        else if (kind == FP4) FOR(i, size) codes[i] = small_float(tile[i], 1, 3, 1, 6);
        else FOR(i, size) codes[i] = small_integer(tile[i], half) + offset;
        if (shared == 2) FOR(i, size / 2) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
        else memcpy(out, codes, size);
    }
    return 0;
}

/* Shifted, a code is the float16 of a 256th of its value, which processors widen by themselves. */
INLINE void from_fp8(const uint8_t *codes, size_t n, float *tile) {
    uint16_t halves[TILE];
    FOR(i, n) {
        uint16_t size = codes[i] & 0x7F, sign = codes[i] & 0x80;
        halves[i] = sign << 8 | size << 7 | (-(size == 0x7F) & 0x7C00);
    }
    widen(&(Arg){.data = (uint8_t *)halves, .type = F16}, 0, n, tile);
    FOR(i, n) tile[i] *= 256;
}

KERNEL(scale_codes, "rrrrwiii") {
    REQUIRE(fits(&arg[4], &arg[2], arg[5].integer, arg[6].integer));
    size_t count = arg[5].integer, group = arg[6].integer, groups = groups_in(count, group);
    size_t rows = arg[4].size / 4 / count, stride = arg[0].size / rows, bits = 1;
    while (bits < 8 && (size_t)4 << bits < arg[1].size) bits++;
    REQUIRE(arg[1].size == (size_t)4 << bits && count * bits <= 8 * stride);
    REQUIRE(!arg[3].size || arg[3].size == arg[2].size);
    float table[256], pairs[256][2];
    memcpy(table, arg[1].data, arg[1].size);
    FOR(i, bits == 4 ? 256 : 0) pairs[i][0] = table[i & 15], pairs[i][1] = table[i >> 4];
    FOR(row, rows) FOR_TILES(start, size, count) {
        const uint8_t *data = arg[0].data + row * stride + start * bits / 8;
        any_f32 *out = (any_f32 *)arg[4].data + row * count + start;
        float tile[TILE];
        if (bits == 8 && arg[7].integer == FP8) from_fp8(data, size, tile);
        else if (bits == 8 && arg[7].integer == INT8) FOR(i, size) tile[i] = (int8_t)data[i];
        else if (bits == 8) FOR(i, size) tile[i] = table[data[i]];
        else if (bits == 4) FOR(i, (size + 1) / 2) memcpy(tile + 2 * i, pairs[data[i]], 8);
        else FOR(i, size) {
            size_t first = i * bits, last = first + bits - 1;
            tile[i] = table[(data[first / 8] | data[last / 8] << 8) >> first % 8 & ((1 << bits) - 1)];
        }
        FOR_RUNS(at, n, g, start, size, group) {
            float scale = ((any_f32 *)arg[2].data)[row * groups + g];
            float zero = arg[3].size ? ((any_f32 *)arg[3].data)[row * groups + g] : 0;
            FOR(i, n) out[at + i] = (tile[at + i] - zero) * scale;
        }
    }
    return 0;
}

KERNEL(sum_squares, "rrw") {
    enum { LANES = 16 };
    REQUIRE(arg[2].size == 8 && (!arg[1].size || arg[1].size == arg[0].size));
    double sums[LANES] = {0}, total = 0;
    FOR_TILES(start, size, arg[0].size / 4) {
        const any_f32 *values = (any_f32 *)arg[0].data + start;
        float tile[TILE + LANES];
        if (arg[1].size) FOR(i, size) tile[i] = values[i] - ((any_f32 *)arg[1].data)[start + i];
        else FOR(i, size) tile[i] = values[i];
        FOR(i, LANES) tile[size + i] = 0;
        for (size_t at = 0; at < size; at += LANES) FOR(i, LANES) sums[i] += (double)tile[at + i] * tile[at + i];
    }
    FOR(i, LANES) total += sums[i];
    memcpy(arg[2].data, &total, 8);
    return 0;
}
