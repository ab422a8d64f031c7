/* BitNet's weights for `layers/cpu.c`. `layout.py` describes the two layouts. */

/* Eight weights are two quads. */
INLINE floats eight_weights(const uint8_t *unit, int g, int lower, int column) {
    int step = column / 32, half = column / 16 % 2, quad = column / 4 % 4;
    words codes, bytes = {0, 8, 16, 24, 0, 8, 16, 24};
    if (FRAGMENT_LAYOUT) {
        words lanes = *(const words *)(unit + g * 64 + quad * 16);
        uint32_t first = lanes[step], second = lanes[step + 4];
        codes = (words){first, first, first, first, second, second, second, second};
        codes >>= bytes + 2 * (2 * half + lower);
    } else {
        uint32_t word = *(const uint32_t *)(unit + step * 128 + lower * 64 + half * 32 + g * 4);
        codes = ((words){0} + word) >> (bytes + (words){0, 0, 0, 0, 2, 2, 2, 2} + 2 * quad);
    }
    return __builtin_convertvector((ints)(codes & 3) - CODE_OFFSET, floats);
}
