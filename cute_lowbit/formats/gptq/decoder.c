/* GPTQ's weights for `layers/cpu.c`. `layout.py` describes the layout. */

enum { SCALES = UNIT_ROWS * UNIT_K * BITS / 8, ZEROS = SCALES + UNIT_ROWS * SETS * SCALE_BYTES };

/* Word i of the lanes of row g. At 3 bits, their second read has two words each. */
INLINE words code_word(const uint8_t *unit, int g, int i) {
    if (BITS != 3 || i < 4) return lanes_word(unit + i / 4 * 512 + g * 64, i % 4);
    words w = *(const words *)(unit + 512 + g * 32);
    return (words){w[i - 4], w[i - 4], w[i - 2], w[i - 2], w[i], w[i], w[i + 2], w[i + 2]};
}

INLINE floats scale_at(const uint8_t *place) {
    uint32_t stored = SCALE_BYTES == 2 ? *(const uint16_t *)place : *(const uint32_t *)place;
    words bits = (words){0} + stored;
    return SCALE_IS_FP16 ? small_float(bits, 5, 10) : (floats)(bits << (32 - 8 * SCALE_BYTES));
}

INLINE floats weights_of(words codes, int zero, floats scale) {
    return rounded(__builtin_convertvector((ints)codes - zero, floats) * scale);
}

INLINE floats eight_weights(const uint8_t *unit, int g, int lower, int column) {
    int start = (column / 4 + lower) * BITS, inside = 16 - start % 16;
    words codes = code_word(unit, g, start / 16) >> pair_shifts(start % 16, 16);
    if (inside < BITS) {
        words rest = code_word(unit, g, start / 16 + 1) >> pair_shifts(0, 16);
        codes = (codes & ((1 << inside) - 1)) | rest << inside;
    }
    int set = 2 * (g * SETS + column * SETS / UNIT_K) + lower;
    int zero = ZERO_POINTS ? unit[ZEROS + set] : 1 << (BITS - 1);
    floats scale = scale_at(unit + SCALES + set * SCALE_BYTES);
    if (BITS != 4) return weights_of(codes & ((1 << BITS) - 1), zero, scale);
    /* Looking up is cheaper than rounding, and the compiler works out a set's 16 weights only once. */
    words low = {0, 1, 2, 3, 4, 5, 6, 7};
    return one_of_16(weights_of(low, zero, scale), weights_of(low + 8, zero, scale), codes);
}
