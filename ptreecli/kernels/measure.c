/* Statistics of one array, and distances between two. */
#include "kernels.h"

/* counts, values of one or two bytes. Counts each pattern of bits. */
KERNEL(count_patterns, "wr") {
    any_u64 *counts = (any_u64 *)arg[0].data;
    const uint8_t *data = arg[1].data;
    const size_t count = arg[1].count, size = arg[1].size;
    REQUIRE(size == count ? arg[0].size >= 8 << 8 : size == 2 * count && arg[0].size == 8 << 16);
    if (size == count) {
        FOR(i, count) counts[data[i]]++;
    } else {
        FOR(i, count) counts[((const any_u16 *)data)[i]]++;
    }
    return 0;
}

/* found, values. Finds the least and the greatest, the point between them that is nearest to zero,
 * and the sums of the distances from that and of their squares. Returns the number of zeros. */
KERNEL(moments, "wF") {
    REQUIRE(arg[0].size == 5 * 8 && arg[1].count);
    int32_t least = INT32_MAX, greatest = INT32_MIN;
    int64_t zeros = 0;
    float tile[TILE];
    FOR_TILES(at, n, arg[1].count) {
        int32_t count = 0;
        widen(&arg[1], at, n, tile);
        FOR(i, n) {
            int32_t rank = choose(bits_of(tile[i]) >> 31, -size_bits(tile[i]), size_bits(tile[i]));
            least = MIN(least, rank), greatest = MAX(greatest, rank), count += !rank;
        }
        zeros += count;
    }
    if (least <= -INFINITE || greatest >= INFINITE) return DECLINED;
    double low = copysign(from_bits(MAX(least, -least)), least);
    double high = copysign(from_bits(MAX(greatest, -greatest)), greatest);
    double origin = MIN(MAX(low, 0), high), total = 0, squares = 0;
    FOR_TILES(at, n, arg[1].count) {
        double sum = 0, squared = 0;
        widen(&arg[1], at, n, tile);
        REDUCING(reduction(+ : sum, squared))
        FOR(i, n) sum += tile[i] - origin, squared += (tile[i] - origin) * (tile[i] - origin);
        total += sum, squares += squared;
    }
    memcpy(arg[0].data, (double[]){low, high, origin, total, squares}, 5 * 8);
    return zeros;
}

/* found, a, b. Finds the first place where they differ, the largest gap, the largest relative to b,
 * and the sums of a², b², gap² and ab. Returns how many differ: in their bits, if of one type. */
KERNEL(distance, "wFF") {
    REQUIRE(arg[0].size == 7 * 8 && arg[1].count == arg[2].count);
    const bool by_bits = arg[1].type == arg[2].type;
    double first = 0, sums[4] = {0};
    int32_t largest = 0, relative = 0;
    int64_t differing = 0;
    uint32_t any_a = 0, any_b = 0;
    FOR_TILES(at, n, arg[1].count) {
        float a[TILE], b[TILE], aa = 0, bb = 0, gg = 0, ab = 0;
        int32_t count = 0;
        widen(&arg[1], at, n, a), widen(&arg[2], at, n, b);
        if (!by_bits) FOR(i, n) a[i] += 0.0f, b[i] += 0.0f; /* Makes the two zeros one. */
        REDUCING(reduction(+ : aa, bb, gg, ab))
        FOR(i, n) aa += a[i] * a[i], bb += b[i] * b[i], gg += (a[i] - b[i]) * (a[i] - b[i]), ab += a[i] * b[i];
        FOR(i, n) {
            int32_t gap = size_bits(a[i] - b[i]), ratio = choose(gap, size_bits((a[i] - b[i]) / b[i]), 0);
            largest = MAX(largest, gap), relative = MAX(relative, ratio);
            count += bits_of(a[i]) != bits_of(b[i]);
        }
        if (!(any_a && any_b)) FOR(i, n) any_a |= size_bits(a[i]), any_b |= size_bits(b[i]);
        if (count && !differing) for (size_t i = 0; first = at + i, bits_of(a[i]) == bits_of(b[i]);) i++;
        differing += count, sums[0] += aa, sums[1] += bb, sums[2] += gg, sums[3] += ab;
    }
    /* Squares may have overflowed or vanished in float32. */
    bool is_there[] = {any_a, any_b, largest};
    FOR(k, 3) if (is_there[k] && !(1e-20 < sums[k] && sums[k] < INFINITY)) return DECLINED;
    memcpy(arg[0].data, (double[]){first, from_bits(largest), from_bits(relative)}, 3 * 8);
    memcpy(arg[0].data + 3 * 8, sums, sizeof sums);
    return differing;
}
