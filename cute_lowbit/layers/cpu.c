/* The mainloop of a CPU. A format's `decoder.c` is appended to it, and `cpu.py` defines the capitals. */

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { UNIT_ROWS = 16, UNIT_K = 128, STEP_K = 16 };

typedef float floats __attribute__((vector_size(32), aligned(1), may_alias));
typedef int32_t ints __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint32_t words __attribute__((vector_size(32), aligned(1), may_alias));

/* The weights of row `g + 8 * lower` of a unit, from that column on. Only `unit` and `g` vary at run time. */
INLINE floats eight_weights(const uint8_t *unit, int g, int lower, int column);

/* Word i of four lanes that have 16 bytes each. It comes twice, for the two weights of a lane's register. */
INLINE words lanes_word(const uint8_t *lanes, int i) {
    words first = *(const words *)lanes, second = *(const words *)(lanes + 32);
    return (words){
        first[i], first[i], first[i + 4], first[i + 4], second[i], second[i], second[i + 4], second[i + 4]};
}

/* Shifts that bring down a register's first weight from `bit`, and its second from `gap` bits further up. */
INLINE words pair_shifts(int bit, int gap) { return (words){0, 1, 0, 1, 0, 1, 0, 1} * gap + bit; }

/* By the low four bits of each code. */
INLINE floats one_of_16(floats first, floats second, words codes) {
#ifdef __AVX512VL__
    return _mm256_permutex2var_ps(first, (__m256i)codes, second);
#else
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(first, (__m256i)codes),
                            _mm256_permutevar8x32_ps(second, (__m256i)codes), (floats)(codes << 28));
#endif
}

/* From the low bits: a sign, an exponent and a fraction. It meets no subnormal fp32, which would be slow. */
INLINE floats small_float(words codes, int exponent_bits, int fraction_bits) {
    int size = exponent_bits + fraction_bits, rebias = 128 - (1 << (exponent_bits - 1));
    words normal = (codes << (32 - size) >> (9 - exponent_bits)) + (rebias << 23), zero = {0};
    words subnormal = (words)((floats)normal * 2 - (floats)(zero + ((rebias + 1) << 23)));
    words is_normal = (words)((ints)normal < (ints)subnormal);
    return (floats)((normal & is_normal) | (subnormal & ~is_normal) | (codes >> size << 31));
}

/* To the activations' type, as on a GPU. Ties go to the even neighbour. */
INLINE floats rounded(floats weights) {
    if (DROPPED_BITS == 13) return _mm256_cvtph_ps(_mm256_cvtps_ph(weights, _MM_FROUND_TO_NEAREST_INT));
    words bits = (words)weights;
    uint32_t last = 1u << DROPPED_BITS;
    return DROPPED_BITS ? (floats)((bits + (last / 2 - 1) + (bits >> DROPPED_BITS & 1)) & -last) : weights;
}

/* Rows g and g + 8, `pitch` apart. It reads only the first `columns`, since a unit may be cut short. */
INLINE void decode(const uint8_t *restrict unit, int g, int64_t columns, float *restrict out, int64_t pitch) {
#pragma GCC unroll 8
    for (int step = 0; step < UNIT_K; step += STEP_K) {
        if (step >= columns) break;
#pragma GCC unroll 4
        for (int r = 0; r < 4; r++) {
            int column = step + r / 2 * 8;
            *(floats *)(out + r % 2 * pitch + column) = eight_weights(unit, g, r % 2, column);
        }
    }
}

/* out[16 * tiles][k], where k is a multiple of STEP_K and a tile has `pitch` bytes. */
void expand(const uint8_t *weights, int64_t tiles, int64_t pitch, int64_t k, int64_t threads, float *out) {
#pragma omp parallel for num_threads(threads)
    for (int64_t tile = 0; tile < tiles; tile++)
        for (int64_t start = 0; start < k; start += UNIT_K)
            for (int g = 0; g < 8; g++)
                decode(weights + tile * pitch + start / UNIT_K * UNIT_BYTES, g, k - start,
                       out + (tile * UNIT_ROWS + g) * k + start, 8 * k);
}

/* Adds two rows' products with a token to their sums, which lie 8 apart. */
INLINE void accumulate(const float *rows, const float *x, int64_t columns, floats *sums) {
    floats parts[4] = {0};
#pragma GCC unroll 8
    for (int step = 0; step < UNIT_K; step += STEP_K) {
        if (step >= columns) break;
#pragma GCC unroll 4
        for (int r = 0; r < 4; r++) {
            int column = step + r / 2 * 8;
            parts[r] += *(const floats *)(rows + r % 2 * UNIT_K + column) * *(const floats *)(x + column);
        }
    }
    sums[0] += parts[0] + parts[2];
    sums[8] += parts[1] + parts[3];
}

/* out[m][16 * tiles] from x[m][k], for a few tokens. No weight leaves the first cache. */
void multiply(const uint8_t *weights, int64_t tiles, int64_t pitch, int64_t k, int64_t threads, float *out,
              const float *x, int64_t m) {
#pragma omp parallel for num_threads(threads)
    for (int64_t tile = 0; tile < tiles; tile++) {
        floats sums[m][UNIT_ROWS];
        _Alignas(64) float rows[2 * UNIT_K];
        memset(sums, 0, sizeof sums);
        for (int64_t start = 0; start < k; start += UNIT_K)
            for (int g = 0; g < 8; g++) {
                decode(weights + tile * pitch + start / UNIT_K * UNIT_BYTES, g, k - start, rows, UNIT_K);
                for (int64_t token = 0; token < m; token++)
                    accumulate(rows, x + token * k + start, k - start, &sums[token][g]);
            }
        for (int64_t token = 0; token < m; token++)
            for (int row = 0; row < UNIT_ROWS; row++) {
                floats s = sums[token][row];
                out[(token * tiles + tile) * UNIT_ROWS + row] =
                    ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
            }
    }
}
