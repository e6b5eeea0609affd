/* CRC-32C. The libraries for it either hold the GIL or are under the LGPL. */
#include "kernels.h"

#if defined(__x86_64__)
#define WITH_CRC WITH_AVX2
#define HAS_CRC (instructions == AVX2)
#define CRC_STEP(crc, word) __builtin_ia32_crc32di(crc, word)
#elif defined(__aarch64__) && defined(__clang__)
#define WITH_CRC __attribute__((target("crc")))
#define CRC_STEP(crc, word) __builtin_arm_crc32cd(crc, word)
#elif defined(__aarch64__)
#define WITH_CRC __attribute__((target("+crc")))
#define CRC_STEP(crc, word) __builtin_aarch64_crc32cx(crc, word)
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define HAS_CRC (getauxval(AT_HWCAP) & 1 << 7)
#elif defined(__aarch64__) && defined(__APPLE__)
#define HAS_CRC true
#endif

/* Polynomials over two elements, modulo Castagnoli's. The highest bit is the constant term. */
static uint32_t times_x(uint32_t a) { return a >> 1 ^ (0x82F63B78 & -(a & 1)); }

static uint32_t product(uint32_t a, uint32_t b) {
    uint32_t sum = 0;
    for (; a; a <<= 1, b = times_x(b)) sum ^= b & -(a >> 31);
    return sum;
}

static uint32_t tables[8][256]; /* What a byte adds, with 0 to 7 more after it. */
static uint32_t shifts[64];     /* What 2**i more bytes multiply a CRC by. */

__attribute__((constructor)) static void make_tables(void) {
    FOR(i, 64) shifts[i] = i ? product(shifts[i - 1], shifts[i - 1]) : 1u << 23;
    FOR(byte, 256) tables[0][byte] = product(shifts[0], byte);
    FOR(k, 7) FOR(byte, 256) tables[k + 1][byte] = tables[k][byte] >> 8 ^ tables[0][tables[k][byte] & 255];
}

static uint32_t by_tables(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = *(const any_u64 *)data ^ crc;
        crc = 0;
        FOR(k, 8) crc ^= tables[7 - k][word >> 8 * k & 255];
    }
    FOR(i, size) crc = crc >> 8 ^ tables[0][(crc ^ data[i]) & 255];
    return crc;
}

#ifdef HAS_CRC
/* A step waits three cycles for the one before it, so three thirds are summed side by side. */
WITH_CRC static uint32_t by_instruction(uint32_t crc, const uint8_t *data, size_t size) {
    const any_u64 *words = (const any_u64 *)data;
    size_t third = size < 4096 ? 0 : size / 24;
    uint64_t a = crc, b = 0, c = 0;
    if (third) {
        FOR(i, third) a = CRC_STEP(a, words[i]), b = CRC_STEP(b, words[third + i]), c = CRC_STEP(c, words[2 * third + i]);
        uint32_t shift = 1u << 31;
        FOR(i, 64) if (8 * third >> i & 1) shift = product(shift, shifts[i]);
        a = product(product(a, shift) ^ b, shift) ^ c;
    }
    for (size_t i = 3 * third; i < size / 8; i++) a = CRC_STEP(a, words[i]);
    return by_tables(a, data + size / 8 * 8, size % 8);
}
#endif

static uint32_t extend(uint32_t crc, const uint8_t *data, size_t size) {
#ifdef HAS_CRC
    if (HAS_CRC) return ~by_instruction(~crc, data, size);
#endif
    return ~by_tables(~crc, data, size);
}

KERNEL(crc32c, "ri") { return extend(arg[1].integer, arg[0].data, arg[0].size); }

KERNEL(checksum_chunks, "riw") {
    size_t size = arg[1].integer;
    REQUIRE(size && arg[0].size % size == 0 && arg[0].size / size * 4 == arg[2].size);
    FOR(k, arg[0].size / size) ((any_u32 *)arg[2].data)[k] = extend(0, arg[0].data + k * size, size);
    return 0;
}
