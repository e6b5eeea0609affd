/* The formulas of editing/arithmetic/formulas.py, operation for operation.
 *
 * Values are left out by multiplying with zero. So an input that is not finite always shows in the
 * result, which is then declined.
 */
#include "kernels.h"

/* How one task vector counts. Its elements are kept if their random bits are at most `highest`. */
typedef struct __attribute__((packed)) {
    double weight, gain, least;
    uint64_t seed, highest;
} Term;

INLINE bool drops(const Term *term) { return term->highest < UINT64_MAX || term->gain != 1; }

/* The random bits of `n` elements, from the place `first` on. Each is 1 if it is kept, and else 0. */
INLINE void draw(const Term *term, uint64_t first, size_t n, int32_t *restrict kept) {
    const uint64_t step = 0x9E3779B97F4A7C15, highest = term->highest;
    uint64_t state = first * step + term->seed;
    FOR(i, n) {
        uint64_t bits = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        kept[i] = (bits ^ bits >> 31) <= highest;
        state += step;
    }
}

#define real float
#define NAMED(name) name##_in_floats
#include "sums.h"
#define real double
#define NAMED(name) name##_in_doubles
#include "sums.h"

/* Doubles pass through float32 on their way out, so a narrower type would be rounded twice. */
#define IN_PRECISION(is_double, function, out, ...) \
    (!(is_double) ? function##_in_floats(out, __VA_ARGS__) \
     : (out)->type == F32 ? function##_in_doubles(out, __VA_ARGS__) : DECLINED)

/* out, whether in doubles, the weights, the divisor, the inputs */
KERNEL(weighted_sum, "OirfF*") {
    size_t many = args - 4;
    REQUIRE(arg[2].size == 8 * many && same_counts(arg + 4, many, arg[0].count));
    return IN_PRECISION(arg[1].integer, weighted_sum, &arg[0], (any_f64 *)arg[2].data, arg[3].real, arg + 4, many);
}

/* out, whether in doubles, the terms, the place of the first element, the base, the others */
KERNEL(add_task_vectors, "OiriFF*") {
    size_t many = args - 4;
    REQUIRE(arg[2].size == sizeof(Term) * (many - 1) && same_counts(arg + 4, many, arg[0].count));
    return IN_PRECISION(arg[1].integer, add_task_vectors, &arg[0], (Term *)arg[2].data, arg[3].integer, arg + 4, many);
}

/* out, whether to normalize, the scale, the terms, the place of the first element, the base, the others */
KERNEL(ties, "OifriFF*") {
    const Arg *out = &arg[0], *tuned = arg + 6;
    const Term *terms = (Term *)arg[3].data;
    const size_t many = args - 6;
    const bool normalize = arg[1].integer;
    const float scale = arg[2].real;
    REQUIRE(arg[3].size == sizeof(Term) * many && same_counts(arg + 5, many + 1, out->count));
    FOR_TILES(at, n, out->count) {
        /* Both sides are summed, since the vote is known only at the end. */
        float base[TILE], vector[TILE], vote[TILE], up[TILE], down[TILE], ups[TILE], downs[TILE];
        widen(&arg[5], at, n, base);
        FOR(i, n) vote[i] = up[i] = down[i] = ups[i] = downs[i] = 0;
        FOR(k, many) {
            const float weight = terms[k].weight, least = terms[k].least, sign = terms[k].weight < 0 ? -1 : 1;
            FOR_VALUES(i, x, &tuned[k], at, n, vector[i] = x - base[i]);
            if (drops(&terms[k])) drop_in_floats(&terms[k], arg[4].integer + at, n, vector);
            FOR(i, n) {
                float rises = vector[i] * sign >= least, falls = vector[i] * sign <= -least;
                float weighted = vector[i] * weight;
                vote[i] += weighted * (rises + falls);
                up[i] += weighted * rises, ups[i] += weight * rises;
                down[i] += weighted * falls, downs[i] += weight * falls;
            }
        }
        FOR(i, n) {
            float total = from_bits(choose(vote[i] >= 0, bits_of(up[i]), bits_of(down[i])));
            float weights = from_bits(choose(vote[i] >= 0, bits_of(ups[i]), bits_of(downs[i])));
            base[i] += total / from_bits(choose(normalize & (weights != 0), bits_of(weights), bits_of(1))) * scale;
        }
        if (!narrow_finite(base, out, at, n)) return DECLINED;
    }
    return 0;
}

/* counts, the upper digit or -1, base, tuned. Counts the task vector's sizes by the upper 16 of
 * their bits or, of those that have this digit there, by the lower 16. */
KERNEL(count_digits, "wiFF") {
    any_u64 *counts = (any_u64 *)arg[0].data;
    const int64_t upper = arg[1].integer;
    REQUIRE(arg[0].size == 8 << 16 && arg[2].count == arg[3].count);
    FOR_TILES(at, n, arg[2].count) {
        float base[TILE];
        uint32_t sizes[TILE];
        widen(&arg[2], at, n, base);
        FOR_VALUES(i, x, &arg[3], at, n, sizes[i] = choose(x == base[i], 0, size_bits(x - base[i])));
        if (upper < 0) {
            FOR(i, n) counts[sizes[i] >> 16]++;
            continue;
        }
        /* Few have it, so they are looked for eight at a time. */
        uint8_t has_it[TILE] = {0};
        FOR(i, n) has_it[i] = sizes[i] >> 16 == (uint32_t)upper;
        for (size_t i = 0; i < n; i += 8)
            for (uint64_t found = *(any_u64 *)(has_it + i); found; found &= found - 1)
                counts[sizes[i + __builtin_ctzll(found) / 8] & 0xFFFF]++;
    }
    return 0;
}

/* sums, a, b. Adds a·a, b·b and a·b. */
KERNEL(add_products, "wFF") {
    any_f64 *sums = (any_f64 *)arg[0].data;
    REQUIRE(arg[0].size == 3 * 8 && arg[1].count == arg[2].count);
    FOR_TILES(at, n, arg[1].count) {
        float a[TILE], b[TILE];
        double aa = 0, bb = 0, ab = 0;
        widen(&arg[1], at, n, a), widen(&arg[2], at, n, b);
        REDUCING(reduction(+ : aa, bb, ab))
        FOR(i, n) aa += (double)a[i] * a[i], bb += (double)b[i] * b[i], ab += (double)a[i] * b[i];
        sums[0] += aa, sums[1] += bb, sums[2] += ab;
    }
    return 0;
}
