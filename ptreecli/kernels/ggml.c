/* Encoders for ggml's block types. formats/gguf/codes.py explains the method, step for step. */
#include "kernels.h"

enum { Q4_0 = 2, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14 };
enum { SUPER = 256, MOST_GROUPS = TILE / 16 };
typedef float Lanes[MOST_GROUPS]; /* A number for each group of a tile. */

/* A group's code is (value - origin) * inverse, rounded. It stands for code * step + base. */
typedef struct { Lanes origin, inverse, step, base; } Grids;

INLINE float larger(float a, float b) { return a > b ? a : b; }
INLINE float smaller(float a, float b) { return a < b ? a : b; }
INLINE float clamped(float x, float low, float high) { return smaller(larger(x, low), high); }
INLINE float pick(bool which, float a, float b) { return from_bits(choose(which, bits_of(a), bits_of(b))); }
INLINE float inverted(float x) { return pick(fabsf(x) > 0x1p-100f, 1 / x, 0); }
INLINE float nearest(float x) { return x + 0x1.8p23f - 0x1.8p23f; }
INLINE float as_half(float x) { return from_f16(to_f16(x)); }
INLINE void put_half(uint8_t *to, float x) { *(any_u16 *)to = to_f16(x); }

/* As clamped(x, 0, high), which turns into branches if an integer is made of it. */
INLINE float up_to(float x, float high) {
    int32_t bits = bits_of(x), top = bits_of(high);
    bits = bits > 0 ? bits : 0;
    return from_bits(bits < top ? bits : top);
}

INLINE int32_t largest(const float *x, size_t n) {
    int32_t most = 0;
#pragma GCC unroll 0 /* Unrolled, it is not vectorised. */
    FOR(i, n) {
        int32_t size = bits_of(x[i]) & 0x7FFFFFFF;
        most = size > most ? size : most;
    }
    return most;
}

/* The first of the values that lie farthest from zero. */
INLINE float extreme(const float *x, int n) {
    int32_t most = largest(x, n), first = n;
#pragma GCC unroll 0
    for (int i = 0; i < n; i++) {
        int32_t at = choose((int32_t)(bits_of(x[i]) & 0x7FFFFFFF) == most, i, n);
        first = at < first ? at : first;
    }
    return x[first];
}

INLINE void spanning(const float *tile, int type, Grids *g) {
    FOR(n, TILE / 32) {
        const float *x = tile + 32 * n;
        float low = x[0], high = x[0];
        if (type == Q5_1) FOR(i, 32) low = smaller(x[i], low), high = larger(x[i], high);
        g->origin[n] = type == Q5_1 ? low + 0.0f : 0;
        g->step[n] = type == Q5_1 ? high - low + 0.0f : type == Q8_0 ? from_bits(largest(x, 32)) : extreme(x, 32);
    }
    FOR(n, TILE / 32) {
        float step = g->step[n] / (type == Q8_0 ? 127 : type == Q4_0 ? -8 : type == Q5_0 ? -16 : 31);
        g->inverse[n] = inverted(step), g->step[n] = as_half(step), g->base[n] = as_half(g->origin[n]);
    }
}

/* A tile with its groups side by side, so that one vector holds a value of each. */
typedef struct {
    Lanes x[32], w[32], sw, swx; /* Values, their weights, and sums of those. */
    Lanes swq, swqq, swqx;       /* Sums with the codes of the last trial. */
    Lanes gain, step, base;      /* The best so far. */
} Search;

#define GROUPS(n) FOR(n, TILE / size)

INLINE void trial(Search *restrict s, size_t size, const float *origin, const float *step, float low, float high) {
    Lanes inverse, from;
    GROUPS(n) inverse[n] = inverted(step[n]), from[n] = origin[n], s->swq[n] = s->swqq[n] = s->swqx[n] = 0;
    FOR(i, size) {
#pragma GCC unroll 0
        GROUPS(n) {
            float q = nearest(clamped((s->x[i][n] - from[n]) * inverse[n], low, high)), wq = s->w[i][n] * q;
            s->swq[n] += wq, s->swqq[n] += wq * q, s->swqx[n] += wq * s->x[i][n];
        }
    }
}

/* Whether this grid, with the last trial's codes, leaves less weighted error than the best. */
INLINE bool keep_better(Search *s, size_t n, float step, float base) {
    float gain = step * (2 * (s->swqx[n] - base * s->swq[n]) - step * s->swqq[n]) + base * (2 * s->swx[n] - base * s->sw[n]);
    bool better = gain > s->gain[n];
    s->gain[n] = pick(better, gain, s->gain[n]);
    s->step[n] = pick(better, step, s->step[n]), s->base[n] = pick(better, base, s->base[n]);
    return better;
}

INLINE void refit(Search *s, size_t size) {
    GROUPS(n) {
        float base = (s->swqq[n] * s->swx[n] - s->swq[n] * s->swqx[n]) / (s->sw[n] * s->swqq[n] - s->swq[n] * s->swq[n]);
        base = size == 32 ? smaller(base, 0) : 0;
        keep_better(s, n, (s->swqx[n] - base * s->swq[n]) / s->swqq[n], base);
    }
}

/* `whole` gets each group's multiples of the two `units` of its block. */
INLINE void searched(const float *tile, size_t size, float low, float high, Grids *g, Lanes units[2], Lanes whole[2]) {
    Search s;
    Lanes least, most, squares, span, step, base, floors[2];
    bool affine = size == 32;
    FOR(i, size) GROUPS(n) s.x[i][n] = tile[size * n + i] + 0.0f;
    GROUPS(n) least[n] = squares[n] = s.sw[n] = s.swx[n] = 0, most[n] = s.x[0][n];
    FOR(i, size) GROUPS(n) {
        least[n] = smaller(s.x[i][n], least[n]), most[n] = larger(s.x[i][n], most[n]);
        squares[n] += s.x[i][n] * s.x[i][n];
    }
    GROUPS(n) squares[n] = sqrtf(squares[n] / size);
    FOR(i, size) GROUPS(n) {
        s.w[i][n] = squares[n] + fabsf(s.x[i][n]);
        s.sw[n] += s.w[i][n], s.swx[n] += s.w[i][n] * s.x[i][n];
    }
    GROUPS(n) {
        span[n] = affine ? most[n] - least[n] : pick(most[n] > -least[n], -most[n], -least[n]);
        s.gain[n] = -INFINITY, s.step[n] = span[n] / (affine ? high : -low), s.base[n] = affine ? least[n] : 0;
    }
    FOR(k, 12) {
        float levels = affine ? high - 1 + 0.6f * (k / 3) : -low - 4.5f + 0.5f * k;
        float shift = 0.3f * ((int)(k % 3) - 1);
        GROUPS(n) step[n] = span[n] / levels, base[n] = affine ? least[n] + step[n] * ((levels - high) / 2 + shift) : 0;
        trial(&s, size, base, step, low, high), refit(&s, size);
    }
    trial(&s, size, s.base, s.step, low, high), refit(&s, size);

    size_t count = SUPER / size;
    float bottom = affine ? 0 : -128, top = affine ? 63 : 127;
    FOR(block, TILE / SUPER) {
        float unit = as_half(extreme(s.step + block * count, count) / (affine ? 63 : -128));
        float drop = as_half(from_bits(largest(s.base + block * count, count)) / 63);
        FOR(n, count) units[0][block * count + n] = unit, units[1][block * count + n] = drop;
    }
    GROUPS(n) {
        floors[0][n] = nearest(clamped(s.step[n] * inverted(units[0][n]) - 0.5f, bottom, top - 1));
        floors[1][n] = nearest(clamped(-s.base[n] * inverted(units[1][n]) - 0.5f, 0, 62));
        s.gain[n] = -INFINITY, whole[0][n] = floors[0][n], whole[1][n] = floors[1][n];
    }
    FOR(k, affine ? 4 : 2) {
        float more = k % 2, lower = k / 2;
        GROUPS(n) step[n] = (floors[0][n] + more) * units[0][n], base[n] = -(floors[1][n] + lower) * units[1][n];
        trial(&s, size, base, step, low, high);
        GROUPS(n) {
            bool better = keep_better(&s, n, step[n], base[n]);
            whole[0][n] = pick(better, floors[0][n] + more, whole[0][n]);
            whole[1][n] = pick(better, floors[1][n] + lower, whole[1][n]);
        }
    }
    GROUPS(n) {
        g->step[n] = whole[0][n] * units[0][n], g->inverse[n] = inverted(g->step[n]);
        g->origin[n] = g->base[n] = -whole[1][n] * units[1][n];
    }
}

/* Packs `bits` bits of each code, from bit `from`, so that a byte has codes that lie `run` apart. */
INLINE uint8_t *planes(uint8_t *restrict to, const uint8_t *restrict q, size_t count, size_t run, int from, int bits) {
    FOR(part, count * bits / 8 / run) FOR(i, run) {
        uint8_t byte = 0;
        FOR(k, 8 / bits) byte |= (q[(part * 8 / bits + k) * run + i] >> from & ((1 << bits) - 1)) << k * bits;
        to[part * run + i] = byte;
    }
    return to + count * bits / 8;
}

INLINE uint8_t *packed(uint8_t *restrict to, const uint8_t *restrict q, int type, size_t n, const Grids *g, Lanes units[2], Lanes whole[2]) {
    if (type == Q6_K) {
        to = planes(planes(to, q, SUPER, 64, 0, 4), q, SUPER, 32, 4, 2);
        FOR(i, 16) to[i] = (int8_t)whole[0][n + i];
        return put_half(to + 16, units[0][n]), to + 18;
    }
    if (type >= Q4_K) {
        put_half(to, units[0][n]), put_half(to + 2, units[1][n]);
        FOR(i, 4) {
            to[12 + i] = 0;
            FOR(k, 2) {
                int first = whole[k][n + i], last = whole[k][n + i + 4];
                to[4 + 4 * k + i] = first | last >> 4 << 6, to[12 + i] |= (last & 15) << 4 * k;
            }
        }
        return planes(type == Q5_K ? planes(to + 16, q, SUPER, 32, 4, 1) : to + 16, q, SUPER, 32, 0, 4);
    }
    put_half(to, g->step[n]), to += 2;
    if (type == Q8_0) return memcpy(to, q, 32), to + 32;
    if (type == Q5_1) put_half(to, g->base[n]), to += 2;
    return planes(type == Q4_0 ? to : planes(to, q, 32, 1, 4, 1), q, 32, 16, 0, 4);
}

INLINE int64_t encoded(const Arg *arg, int type, size_t bytes, float low, float high) {
    size_t block = type >= Q4_K ? SUPER : 32, size = type == Q6_K ? 16 : 32;
    REQUIRE(arg[0].count % block == 0 && arg[2].size == arg[0].count / block * bytes && arg[3].size == 16);
    uint8_t *to = arg[2].data;
    double errors[32] = {0}, norms[32] = {0};
    FOR_TILES(at, count, arg[0].count) {
        float tile[TILE], error[32] = {0}, norm[32] = {0};
        uint8_t codes[TILE];
        Grids g;
        Lanes units[2], whole[2];
        widen(&arg[0], at, count, tile);
        memset(tile + count, 0, (TILE - count) * sizeof *tile);
        if (type >= Q4_K) searched(tile, size, low, high, &g, units, whole);
        else spanning(tile, type, &g);
        GROUPS(n) {
#pragma GCC unroll 0
            FOR(i, size) {
                float x = tile[size * n + i], at = (type >= Q5_1 && type != Q8_0 ? x - g.origin[n] : x) * g.inverse[n];
                int32_t code = type == Q8_0 ? copysignf(up_to(fabsf(at) + 0.49999997f, high), at)
                                            : up_to(at + (0.5f - low), high - low);
                float miss = (type == Q8_0 ? code * g.step[n] : (code + low) * g.step[n] + g.base[n]) - x;
                codes[size * n + i] = code, error[i] += miss * miss, norm[i] += x * x;
            }
        }
        FOR(i, 32) errors[i] += error[i], norms[i] += norm[i];
        FOR(n, count / block) to = packed(to, codes + n * block, type, n * block / size, &g, units, whole);
    }
    any_f64 *sums = (any_f64 *)arg[3].data;
    FOR(i, 32) sums[0] += errors[i], sums[1] += norms[i];
    return 0;
}

KERNEL(encode_blocks, "Fiww") {
    switch (arg[1].integer) {
    case Q8_0: return encoded(arg, Q8_0, 34, -127, 127);
    case Q4_0: return encoded(arg, Q4_0, 18, -8, 7);
    case Q5_0: return encoded(arg, Q5_0, 22, -16, 15);
    case Q5_1: return encoded(arg, Q5_1, 24, 0, 31);
    case Q4_K: return encoded(arg, Q4_K, 144, 0, 15);
    case Q5_K: return encoded(arg, Q5_K, 176, 0, 31);
    case Q6_K: return encoded(arg, Q6_K, 210, -32, 31);
    }
    return -1;
}
