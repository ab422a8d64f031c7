// The int8 x int2 GEMM for any GPU from sm_80 on: decode weight tiles into shared memory, multiply with WMMA.
//
// The algorithm, the packed layout and the C entry point are those of Microsoft's BitNet bitgemm.cu. The device code
// includes no header, so NVRTC builds it on a machine with no toolkit; nvcc also builds the C entry point at the end.

namespace {

using u32 = unsigned int;
using i64 = long long;

enum FloatType : int { BF16 = 0, FP16 = 1, FP32 = 2 };

constexpr int THREADS = 128;
constexpr int TILE = 64;              // Tokens, and weight rows, per block. Each of four warps sums a 32 x 32 quarter.
constexpr int TILE_K = 128;
constexpr int PITCH = TILE_K + 16;    // Eight consecutive rows then lie in eight different groups of banks.
constexpr int WORDS = TILE_K / 32;    // Packed words per thread and stage.

struct Stage {
  signed char tokens[TILE][PITCH];
  signed char weights[TILE][PITCH];
};

union alignas(128) Shared {
  Stage stages[2];
  int sums[TILE][TILE + 8];
};

struct Operand { u32 r[2]; };
struct Sums { int r[8]; };

// ---- Instructions

__device__ u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

__device__ void copy_16_or_zero(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0) : "memory");
}

__device__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ Operand load_tokens(const signed char* corner) {
  Operand a;
  asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.shared.s8 {%0, %1}, [%2], %3;"
               : "=r"(a.r[0]), "=r"(a.r[1]) : "r"(shared_address(corner)), "r"(PITCH) : "memory");
  return a;
}

__device__ Operand load_weights(const signed char* corner) {
  Operand b;
  asm volatile("wmma.load.b.sync.aligned.col.m16n16k16.shared.s8 {%0, %1}, [%2], %3;"
               : "=r"(b.r[0]), "=r"(b.r[1]) : "r"(shared_address(corner)), "r"(PITCH) : "memory");
  return b;
}

__device__ void multiply_add(Sums& c, const Operand& a, const Operand& b) {
  asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.s32.s8.s8.s32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
               "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
               : "+r"(c.r[0]), "+r"(c.r[1]), "+r"(c.r[2]), "+r"(c.r[3]),
                 "+r"(c.r[4]), "+r"(c.r[5]), "+r"(c.r[6]), "+r"(c.r[7])
               : "r"(a.r[0]), "r"(a.r[1]), "r"(b.r[0]), "r"(b.r[1]));
}

__device__ void store_sums(int* corner, const Sums& c, int pitch) {
  asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.s32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8}, %9;"
               :: "r"(shared_address(corner)), "r"(c.r[0]), "r"(c.r[1]), "r"(c.r[2]), "r"(c.r[3]),
                  "r"(c.r[4]), "r"(c.r[5]), "r"(c.r[6]), "r"(c.r[7]), "r"(pitch) : "memory");
}

__device__ u32 round_pair(float low, float high, FloatType type) {
  u32 pair;
  if (type == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ float widen_fp16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// ---- Steps

__device__ float load_scale(const void* scales, i64 index, FloatType type) {
  if (type == FP32) return static_cast<const float*>(scales)[index];
  const unsigned short bits = static_cast<const unsigned short*>(scales)[index];
  return type == FP16 ? widen_fp16(bits) : __uint_as_float(static_cast<u32>(bits) << 16);
}

// `a` points at the tile's corner. Whatever lies past `rows` or `depth` becomes zero, which also cancels the
// weights decoded there.
__device__ void fetch_tokens(Stage& stage, const signed char* a, i64 K, int rows, int depth) {
  constexpr int CHUNKS = TILE_K / 16;
  const int k = threadIdx.x % CHUNKS * 16;
#pragma unroll
  for (int pass = 0; pass < TILE * CHUNKS / THREADS; ++pass) {
    const int row = pass * (THREADS / CHUNKS) + threadIdx.x / CHUNKS;
    const bool valid = row < rows && k < depth;
    copy_16_or_zero(&stage.tokens[row][k], valid ? a + row * K + k : a, valid);
  }
}

// 32 consecutive words hold 16 rows by 32 of K, so a warp takes 16 rows and a lane one word of each such block.
__device__ void fetch_words(u32 (&words)[WORDS], const u32* lane_words, int depth) {
#pragma unroll
  for (int block = 0; block < WORDS; ++block) words[block] = 32 * block < depth ? lane_words[32 * block] : 0;
}

// Adding 126 to a code never carries into the next byte, and flipping the top bit takes off 128: code - 2.
__device__ u32 four_weights(u32 word, int field) {
  return ((word >> 2 * field & 0x03030303u) + 0x7e7e7e7eu) ^ 0x80808080u;
}

__device__ void decode_words(Stage& stage, const u32 (&words)[WORDS]) {
  const int row = threadIdx.x / 16 * 8 + threadIdx.x % 8;
  const int k = threadIdx.x / 8 % 2 * 16;
#pragma unroll
  for (int block = 0; block < WORDS; ++block) {
    const u32 word = words[block];
    *reinterpret_cast<uint4*>(&stage.weights[row][32 * block + k]) =
        make_uint4(four_weights(word, 0), four_weights(word, 1), four_weights(word, 2), four_weights(word, 3));
  }
}

__device__ void multiply_stage(Sums (&sums)[2][2], const Stage& stage, int token, int row) {
#pragma unroll
  for (int k = 0; k < TILE_K; k += 16) {
    const Operand a[2] = {load_tokens(&stage.tokens[token][k]), load_tokens(&stage.tokens[token + 16][k])};
    const Operand b[2] = {load_weights(&stage.weights[row][k]), load_weights(&stage.weights[row + 16][k])};
#pragma unroll
    for (int i = 0; i < 4; ++i) multiply_add(sums[i / 2][i % 2], a[i / 2], b[i % 2]);
  }
}

// Leaves the products of `rows` tokens from `a` on with the weight rows from `n0` on in `shared.sums`.
__device__ void multiply_tile(Shared& shared, const signed char* a, const u32* packed, int rows, int n0, int N, int K) {
  const int warp = threadIdx.x / 32, token = warp / 2 * 32, row = warp % 2 * 32;
  // A warp whose rows lie past N reads the last ones instead; those sums are never written.
  const int row_block = min(n0 / 16 + warp, N / 16 - 1);
  const u32* lane_words = packed + static_cast<i64>(row_block) * K + threadIdx.x % 32;
  Sums sums[2][2] = {};
  u32 words[WORDS];

  fetch_tokens(shared.stages[0], a, K, rows, K);
  fetch_words(words, lane_words, K);
  for (int depth = K, slot = 0; depth > 0; depth -= TILE_K, slot ^= 1) {
    decode_words(shared.stages[slot], words);
    wait_for_copies();
    __syncthreads();  // This stage is full, and every warp has finished with the other one.
    if (depth > TILE_K) {
      fetch_tokens(shared.stages[slot ^ 1], a += TILE_K, K, rows, depth - TILE_K);
      fetch_words(words, lane_words += TILE_K, depth - TILE_K);
    }
    if (token < rows) multiply_stage(sums, shared.stages[slot], token, row);
  }

  __syncthreads();  // The sums overwrite the stages.
#pragma unroll
  for (int i = 0; i < 4; ++i)
    store_sums(&shared.sums[token + i / 2 * 16][row + i % 2 * 16], sums[i / 2][i % 2], TILE + 8);
  __syncthreads();
}

}  // namespace

// out[m, n] = acc / s[m] * ws[n / ws_width] + bias[n], where `bias` may be null. One block per tile, in a
// one-dimensional grid, since the other dimensions stop at 65535.
extern "C" __global__ void __launch_bounds__(THREADS) cute_lowbit_wmma(
    const signed char* __restrict__ a, const u32* __restrict__ packed, const void* __restrict__ s,
    const void* __restrict__ ws, const float* __restrict__ bias, void* __restrict__ out, i64 M, int N, int K,
    int ws_width, FloatType s_type, FloatType ws_type, FloatType out_type) {
  __shared__ Shared shared;
  const u32 tiles_n = (N + TILE - 1) / TILE;
  const i64 m0 = static_cast<i64>(blockIdx.x / tiles_n) * TILE;
  const int n0 = blockIdx.x % tiles_n * TILE;
  const int rows = M - m0 < TILE ? static_cast<int>(M - m0) : TILE;
  multiply_tile(shared, a + m0 * K, packed, rows, n0, N, K);

  // A warp writes whole rows of the tile, two columns a lane.
  const int column = threadIdx.x % 32 * 2, n = n0 + column;
  if (n >= N) return;
  const float column_scales[2] = {load_scale(ws, n / ws_width, ws_type), load_scale(ws, (n + 1) / ws_width, ws_type)};
#pragma unroll 4
  for (int token = threadIdx.x / 32; token < rows; token += THREADS / 32) {
    const float token_scale = load_scale(s, m0 + token, s_type);
    float y[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // The intrinsics are never fused or approximated, whatever the compiler's flags.
      y[i] = __fmul_rn(__fdiv_rn(__int2float_rn(shared.sums[token][column + i]), token_scale), column_scales[i]);
      if (bias) y[i] = __fadd_rn(y[i], bias[n + i]);
    }
    const i64 pair = ((m0 + token) * N + n) / 2;
    if (out_type == FP32) static_cast<float2*>(out)[pair] = make_float2(y[0], y[1]);
    else static_cast<u32*>(out)[pair] = round_pair(y[0], y[1], out_type);
  }
}

#ifndef __CUDACC_RTC__
#include <cuda_bf16.h>

#include <cstdint>
#include <cstdio>

// A drop-in for bitgemm.cu's entry point. As there, `ws` holds six scales at N = 3840, two at N = 13824 and one
// otherwise. A bad shape is reported on stderr and launches nothing.
extern "C" void bitlinear_fused_int8xint2(int8_t* a, int8_t* packed, __nv_bfloat16* out, int M, int N, int K,
                                          __nv_bfloat16* s, __nv_bfloat16* ws, cudaStream_t stream = 0) {
  if (M < 0 || N <= 0 || K <= 0 || N % 16 != 0 || K % 32 != 0) {
    std::fprintf(stderr, "bitlinear_fused_int8xint2: got M=%d, N=%d, K=%d; wanted M >= 0, N a positive multiple "
                         "of 16 and K a positive multiple of 32\n", M, N, K);
    return;
  }
  if (M == 0) return;
  const int ws_width = N == 3840 ? N / 6 : N == 13824 ? N / 2 : N;
  const u32 tiles = static_cast<u32>((M - 1) / TILE + 1) * ((N - 1) / TILE + 1);
  cute_lowbit_wmma<<<tiles, THREADS, 0, stream>>>(a, reinterpret_cast<const u32*>(packed), s, ws, nullptr, out, M, N,
                                                  K, ws_width, BF16, BF16, BF16);
}
#endif
