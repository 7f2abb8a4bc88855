// An fp32 matrix product of small integers, which makes every output exact.
#include "common.cuh"

// The launcher, gpu/matmul.rs, holds the same numbers and layouts.
#define TILE 128
#define DEPTH 8
#define THREADS 256

struct __align__(16) TileSum {
    u32 checksum, fractions, sm, elements;
};

INLINE float small_integer(u64 bits, u32 shift) {
    return (float)((int)((u32)(bits >> shift) & 127) - 64);
}

// The host's copy is `quad` in product.rs.
//@ loop matmul_inputs: none
extern "C" __global__ void matmul_inputs(float4* matrix, u32 quads, u64 seed) {
    u32 quad = blockIdx.x * blockDim.x + threadIdx.x;
    if (quad >= quads) return;
    u64 bits = mix(seed + quad);
    matrix[quad] = make_float4(small_integer(bits, 0), small_integer(bits, 16), small_integer(bits, 32),
                               small_integer(bits, 48));
}

// The bits that `matmul_inputs` would use for one element, moved to the bottom.
INLINE u32 element_bits(u64 seed, u32 line, u32 k, u32 depth) {
    u32 index = (line / TILE * depth + k) * TILE + line % TILE;
    return (u32)(mix(seed + index / 4) >> (index % 4 * 16));
}

// The same matrix for cuBLAS: a line of the product's side lies together. The depth is
// 2^depth_bits.
//@ loop matmul_inputs_bf16: none
extern "C" __global__ void matmul_inputs_bf16(u32* matrix, u32 words, u64 seed, u32 depth_bits) {
    u32 word = blockIdx.x * blockDim.x + threadIdx.x, depth = 1 << depth_bits, packed = 0;
    if (word >= words) return;
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
        u32 at = 2 * word + i, bits = element_bits(seed, at >> depth_bits, at & (depth - 1), depth);
        packed |= __float_as_uint(small_integer(bits, 0)) >> 16 << (16 * i);
    }
    matrix[word] = packed;
}

// The same matrix in e4m3, which holds the integers from -8 to 7.
//@ loop matmul_inputs_fp8: none
extern "C" __global__ void matmul_inputs_fp8(u32* matrix, u32 words, u64 seed, u32 depth_bits) {
    u32 word = blockIdx.x * blockDim.x + threadIdx.x, depth = 1 << depth_bits, packed = 0;
    if (word >= words) return;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        u32 at = 4 * word + i, bits = element_bits(seed, at >> depth_bits, at & (depth - 1), depth);
        // Scaled by 2^-120, an fp32 has the exponent and the fraction of the e4m3
        // in its bits 20 to 26.
        u32 scaled = __float_as_uint(__fmul_rn((float)((int)(bits & 15) - 8), __uint_as_float(7 << 23)));
        packed |= ((scaled >> 24 & 0x80) | (scaled >> 20 & 0x7F)) << (8 * i);
    }
    matrix[word] = packed;
}

// c[m][n] = sum over k of a[k][m] * b[k][n]. A block makes one tile, and a thread 8 x 8 of it.
// The inputs lie tile by tile, so that a block reads each in one run.
//@ loop matmul_product: 2 LDG.128, 32 LDS.128, 512 FFMA
extern "C" __global__ void __launch_bounds__(THREADS, 2)
matmul_product(const float4* __restrict__ a, const float4* __restrict__ b, float4* __restrict__ c,
               u32 depth, TileSum* sums) {
    __shared__ float4 a_slab[2][DEPTH][TILE / 4], b_slab[2][DEPTH][TILE / 4];
    u32 slab_row = threadIdx.x / 32, slab_quad = threadIdx.x % 32;
    u32 row_quad = threadIdx.x / 16, column_quad = threadIdx.x % 16;
    // In shared memory, because every register is needed below.
    __shared__ u32 sm;
    if (threadIdx.x == 0) sm = sm_id();

    a += blockIdx.y * depth * (TILE / 4) + threadIdx.x;
    b += blockIdx.x * depth * (TILE / 4) + threadIdx.x;
    float4 a_next = *a, b_next = *b;
    float sum[8][8] = {};
    u32 side = 0;
#pragma unroll 1
    for (u32 left = depth; left > 0; left -= DEPTH, side ^= 1) {
        a_slab[side][slab_row][slab_quad] = a_next;
        b_slab[side][slab_row][slab_quad] = b_next;
        __syncthreads();
        // The last slab is read twice, which spares a branch.
        u32 ahead = left > DEPTH ? THREADS : 0;
        a_next = *(a += ahead);
        b_next = *(b += ahead);
#pragma unroll
        for (u32 k = 0; k < DEPTH; k++) {
            float4 a0 = a_slab[side][k][row_quad], a1 = a_slab[side][k][row_quad + 16];
            float4 b0 = b_slab[side][k][column_quad], b1 = b_slab[side][k][column_quad + 16];
            float rows[8] = {a0.x, a0.y, a0.z, a0.w, a1.x, a1.y, a1.z, a1.w};
            float columns[8] = {b0.x, b0.y, b0.z, b0.w, b1.x, b1.y, b1.z, b1.w};
#pragma unroll
            for (u32 i = 0; i < 8; i++)
#pragma unroll
                for (u32 j = 0; j < 8; j++) sum[i][j] = __fmaf_rn(rows[i], columns[j], sum[i][j]);
        }
    }

#pragma unroll
    for (u32 i = 0; i < 8; i++) {
        u32 row = blockIdx.y * TILE + (i / 4) * (TILE / 2) + row_quad * 4 + i % 4;
        float4* out = c + (row * gridDim.x + blockIdx.x) * (TILE / 4) + column_quad;
        out[0] = make_float4(sum[i][0], sum[i][1], sum[i][2], sum[i][3]);
        out[16] = make_float4(sum[i][4], sum[i][5], sum[i][6], sum[i][7]);
    }
    // A block that was moved to another SM names neither.
    if (threadIdx.x == 0) sums[blockIdx.y * gridDim.x + blockIdx.x].sm = sm == sm_id() ? sm : ~0u;
}

// The host's copy is `weight` in product.rs.
INLINE u32 weight(u64 seed, u32 index) {
    return (u32)mix(seed + index) | 1;
}

// Freivalds' check, two-sided and for each tile, so that a wrong product names the SM that made it.
// Each output is then spoilt: a later product that did not run cannot pass on this one's answer.
//@ loop matmul_check: 1 LDG.128, 1 STG.128, 4 F2I, 4 ISETP
extern "C" __global__ void __launch_bounds__(THREADS)
matmul_check(float4* c, u64 row_seed, u64 column_seed, TileSum* sums) {
    u32 pitch = gridDim.x * (TILE / 4), quad = blockIdx.x * (TILE / 4) + threadIdx.x % 32;
    u32 column_weights[4];
#pragma unroll
    for (u32 j = 0; j < 4; j++) column_weights[j] = weight(column_seed, quad * 4 + j);

    u32 checksum = 0, fractions = 0, elements = 0;
#pragma unroll 1
    for (u32 line = threadIdx.x / 32; line < TILE; line += THREADS / 32) {
        u32 row = blockIdx.y * TILE + line, row_sum = 0;
        float4 read = c[row * pitch + quad];
        c[row * pitch + quad] = make_float4(0.5f, 0.5f, 0.5f, 0.5f);
        float values[4] = {read.x, read.y, read.z, read.w};
#pragma unroll
        for (u32 j = 0; j < 4; j++) {
            int whole = __float2int_rz(values[j]);
            fractions += __float_as_uint(__int2float_rn(whole)) != __float_as_uint(values[j]);
            row_sum += (u32)whole * column_weights[j];
        }
        checksum += row_sum * weight(row_seed, row);
        elements += 4;
    }

    checksum = warp_sum(checksum);
    fractions = warp_sum(fractions);
    elements = warp_sum(elements);
    if (threadIdx.x % 32 != 0) return;
    TileSum* tile = &sums[blockIdx.y * gridDim.x + blockIdx.x];
    atomicAdd(&tile->checksum, checksum);
    atomicAdd(&tile->fractions, fractions);
    atomicAdd(&tile->elements, elements);
}
