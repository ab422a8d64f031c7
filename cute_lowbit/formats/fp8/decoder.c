/* FP8 weights for `layers/cpu.c`. `layout.py` describes the layout. */

INLINE floats eight_weights(const uint8_t *unit, int g, int lower, int column) {
    words codes = lanes_word(unit + column / 32 * 512 + g * 64, column / 8 % 4) >> pair_shifts(16 * lower, 8);
    floats weights = small_float(codes, 4, 3);
    return BY_BLOCK ? rounded(weights * *(const float *)(unit + UNIT_ROWS * UNIT_K)) : weights;
}
