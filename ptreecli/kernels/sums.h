/* The sums of merge.c, which includes this once for each type `real` that they compute in. */

INLINE void NAMED(drop)(const Term *term, uint64_t first, size_t n, real *restrict vector) {
    int32_t kept[TILE];
    draw(term, first, n, kept);
    FOR(i, n) vector[i] = vector[i] * (real)kept[i] * (real)term->gain;
}

INLINE int64_t NAMED(weighted_sum)(const Arg *out, const any_f64 *weights, real divisor, const Arg *inputs, size_t many) {
    FOR_TILES(at, n, out->count) {
        float tile[TILE];
        real total[TILE];
        FOR(k, many) {
            const real weight = weights[k];
            if (k) FOR_VALUES(i, x, &inputs[k], at, n, total[i] += x * weight);
            else FOR_VALUES(i, x, &inputs[k], at, n, total[i] = x * weight);
        }
        const bool is_done = sizeof(real) == sizeof(float) && divisor == 1;
        if (!is_done) FOR(i, n) tile[i] = total[i] / divisor;
        if (!narrow_finite(is_done ? (float *)total : tile, out, at, n)) return DECLINED;
    }
    return 0;
}

INLINE int64_t NAMED(add_task_vectors)(const Arg *out, const Term *terms, uint64_t first, const Arg *inputs, size_t many) {
    FOR_TILES(at, n, out->count) {
        float base[TILE];
        real total[TILE], vector[TILE];
        FOR_VALUES(i, x, &inputs[0], at, n, base[i] = x, total[i] = -0.0); /* Adds nothing, even to -0. */
        FOR(k, many - 1) {
            const real weight = terms[k].weight;
            if (drops(&terms[k])) {
                FOR_VALUES(i, x, &inputs[k + 1], at, n, vector[i] = (real)x - base[i]);
                NAMED(drop)(&terms[k], first + at, n, vector);
                FOR(i, n) total[i] += vector[i] * weight;
            } else {
                FOR_VALUES(i, x, &inputs[k + 1], at, n, total[i] += ((real)x - base[i]) * weight);
            }
        }
        FOR(i, n) base[i] = total[i] + base[i];
        if (!narrow_finite(base, out, at, n)) return DECLINED;
    }
    return 0;
}

#undef real
#undef NAMED
