/* FP4 weights for `layers/cpu.c`. `layout.py` describes the layout. 16-bit floats have bits enough for them. */

enum { HALF_BYTES = 512, BLOCKS = UNIT_K / BLOCK };

/* All of a row's, so that the compiler decodes them once. */
INLINE floats row_scales(const uint8_t *stored) {
    uint32_t first = *(const uint32_t *)stored, last = *(const uint32_t *)(stored + BLOCKS - 4);
    words bytes = {first, first, first, first, last, last, last, last};
    bytes = bytes >> (words){0, 8, 16, 24, 0, 8, 16, 24} & 0xFF;
    /* The least scale of MXFP4, 2^-127, is subnormal. */
    return BLOCK == 16 ? small_float(bytes, 4, 3) : (floats)(bytes << 23 | ((words)(bytes == 0) & 1 << 22));
}

INLINE floats eight_weights(const uint8_t *unit, int g, int lower, int column) {
    int step = column / STEP_K % 4;
    const uint8_t *lanes = unit + column / 64 * (HALF_BYTES + UNIT_ROWS * BLOCKS) + g * 64;
    words codes = lanes_word(lanes, step % 2 * 2 + step / 2) >> pair_shifts(column % 16 * 2 + lower * 8, 4);
    floats sizes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    floats scales = row_scales(unit + HALF_BYTES + (2 * g + lower) * BLOCKS);
    return one_of_16(sizes, -sizes, codes) * scales[column / BLOCK];
}
