// The votes of every unit but the tensor cores. The host's copy of `fp32` is in chain.rs, and those
// of the others are in their tests' files, in src/catalogue.
#include "vote.cuh"

// Keeps the sign and the mantissa, so that no result overflows or is denormal.
INLINE float near_one(u32 bits) {
    return __uint_as_float((bits & 0x807FFFFF) | 0x3F800000);
}

INLINE double near_one(u64 bits) {
    return __longlong_as_double((bits & 0x800FFFFFFFFFFFFFull) | 0x3FF0000000000000ull);
}

// In the next three, `noise` keeps the inputs at full entropy, and knows nothing of the digest.
INLINE u32 fp32(u64 first, u32 steps, u32 flip, u32& done, u32*) {
    u64 second = mix(first);
    float x = near_one((u32)first), y = near_one((u32)(first >> 32)), z = near_one((u32)second);
    u32 noise = (u32)(second >> 32), digest = 0;
#pragma unroll 1
    for (; done < steps; done++, flip = 0) {
        u32 fused = __float_as_uint(__fmaf_rn(x, y, z));
        u32 product = __float_as_uint(__fmul_rn(y, z)), sum = __float_as_uint(__fadd_rn(z, x));
        digest = absorb(absorb(absorb(digest, fused ^ flip), product), sum);
        noise = absorb(noise, sum);
        x = near_one(fused), y = near_one(product ^ noise), z = near_one(noise);
    }
    return digest;
}

INLINE u32 fp64(u64 first, u32 steps, u32 flip, u32& done, u32*) {
    double x = near_one(first), y = near_one(mix(first)), z = near_one(mix(~first));
    u32 noise = 0, digest = 0;
#pragma unroll 1
    for (; done < steps; done++, flip = 0) {
        u64 fused = __double_as_longlong(__fma_rn(x, y, z));
        u64 product = __double_as_longlong(__dmul_rn(y, z)), sum = __double_as_longlong(__dadd_rn(z, x));
        digest = absorb(absorb(absorb(digest, fused ^ flip), product), sum);
        noise = absorb(noise, (u32)sum);
        x = near_one(fused), y = near_one(scramble(product)), z = near_one(scramble(sum + noise));
    }
    return digest;
}

INLINE u32 integers(u64 first, u32 steps, u32 flip, u32& done, u32*) {
    u32 x = (u32)first, y = (u32)(first >> 32), noise = 0, digest = 0;
#pragma unroll 1
    for (; done < steps; done++, flip = 0) {
        u64 wide = (u64)x * y;
        u32 shifted = (x << (y & 31)) | (y >> (x & 31)), counted = __popc(x ^ y) + min(x, y);
        digest = absorb(absorb(absorb(digest, wide ^ flip), shifted), counted);
        noise = absorb(noise, (u32)wide + done);
        x = noise + (u32)(wide >> 32), y = (y - shifted) ^ counted ^ noise;
    }
    return digest;
}

// Little but fused multiply-adds, for heat on a card with no tensor cores. The majority of SMs
// judges it.
#define MOST_REPEATS 256
INLINE u32 fused(u64 first, u32 steps, u32 flip, u32& done, u32*) {
    u32 digest = 0, repeats = min(steps, MOST_REPEATS);
#pragma unroll 1
    while (done < steps) {
        float a[8], b[4], sums[32] = {};
#pragma unroll
        for (u32 i = 0; i < 12; i++) (i < 8 ? a[i] : b[i - 8]) = near_one((u32)scramble(first + done * 12 + i));
#pragma unroll 1
        for (u32 repeat = 0; repeat < repeats; repeat++, done++) {
#pragma unroll
            for (u32 i = 0; i < 32; i++) sums[i] = __fmaf_rn(a[i / 4], b[i % 4], sums[i]);
        }
#pragma unroll
        for (u32 i = 0; i < 32; i++, flip = 0) digest = absorb(digest, __float_as_uint(sums[i]) ^ flip);
    }
    return digest;
}

#define APPROXIMATE(name, operation)                          \
    INLINE float name(float x) {                              \
        float y;                                              \
        asm(operation ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); \
        return y;                                             \
    }
APPROXIMATE(reciprocal, "rcp")
APPROXIMATE(inverse_root, "rsqrt")
APPROXIMATE(power_of_two, "ex2")
APPROXIMATE(logarithm, "lg2")
APPROXIMATE(sine, "sin")
APPROXIMATE(cosine, "cos")

// The bits of these results are not specified, so the SMs' majority judges them. The truth bounds
// them: a step counts only if four identities hold to within 2^-13, which is over 50 times what the
// manual allows.
INLINE u32 special(u64 first, u32 steps, u32 flip, u32& done, u32*) {
    u32 digest = 0, untrue = 0;
#pragma unroll 1
    for (; done < steps; done++, flip = 0) {
        float x = near_one((u32)scramble(first + done) & 0x7FFFFFFF);
        float over = reciprocal(x), root = inverse_root(x), power = power_of_two(x);
        float back = logarithm(power), s = sine(x), c = cosine(x);
        float errors[4] = {__fmaf_rn(over, x, -1.0f), __fmaf_rn(__fmul_rn(root, root), x, -1.0f),
                           __fmaf_rn(x, -1.0f, back), __fmaf_rn(s, s, __fmaf_rn(c, c, -1.0f))};
        float results[6] = {over, root, power, back, s, c};
#pragma unroll
        for (u32 i = 0; i < 4; i++) untrue |= (__float_as_uint(errors[i]) & 0x7FFFFFFF) > 0x39000000;
#pragma unroll
        for (u32 i = 0; i < 6; i++) digest = absorb(digest, __float_as_uint(results[i]) ^ (i == 0 ? flip : 0));
    }
    done -= warp_sum(untrue) != 0;
    return digest;
}

// A block takes all 48 KiB that it may have. Each lane reads what its neighbour wrote, the other
// way up each pass.
#define ROWS 24
INLINE u32 shared_memory(u64 first, u32 steps, u32 flip, u32& done, u32*) {
    __shared__ uint4 cells[ROWS][THREADS];
    u32 digest = 0;
#pragma unroll 1
    for (; done < steps; done++) {
        u32 turn = 0 - (done & 1);
#pragma unroll 1
        for (u32 row = 0; row < ROWS; row++) {
            u64 low = scramble(first + done / 2 * ROWS + row), high = scramble(low);
            cells[row][threadIdx.x] =
                make_uint4((u32)low ^ turn, (u32)(low >> 32) ^ turn, (u32)high ^ turn, (u32)(high >> 32) ^ turn);
        }
        __syncthreads();
#pragma unroll 1
        for (u32 row = 0; row < ROWS; row++, flip = 0) {
            uint4 got = cells[row][threadIdx.x ^ 1];
            digest = absorb(absorb(absorb(absorb(digest, got.x ^ flip), got.y), got.z), got.w);
        }
        __syncthreads();
    }
    return digest;
}

// A warp's lanes meet on its own cells, in shared memory and in its WarpResult, which starts as
// zeros. The operations commute, so their order does not matter. The planted bit moves one cell's
// sum by 1, for good.
INLINE u32 atomics(u64 first, u32 steps, u32 flip, u32& done, u32* global) {
    __shared__ u32 cells[THREADS / 32][4];
    u32* shared = cells[threadIdx.x / 32];
    if (threadIdx.x % 32 < 4) shared[threadIdx.x % 32] = 0;
    __syncthreads();
    u32 tickets = 0;
#pragma unroll 1
    for (; done < steps; done++, flip = 0) {
        u64 bits = scramble(first + done);
        tickets += atomicAdd(shared, 1) + atomicAdd(global, 1);
        atomicAdd(shared + 1, (u32)bits), atomicAdd(global + 1, (u32)bits ^ flip);
        atomicXor(shared + 2, (u32)(bits >> 32)), atomicXor(global + 2, (u32)(bits >> 32));
        atomicMax(shared + 3, (u32)bits), atomicMax(global + 3, (u32)bits);
    }
    __syncthreads();
    u32 digest = 0;
#pragma unroll
    for (u32 i = 0; i < 4; i++) digest = absorb(absorb(digest, atomicXor(shared + i, 0)), atomicXor(global + i, 0));
    __syncthreads();
    // An odd number of lanes hand the cells in, or the warp's sum would lose their top bits.
    return tickets + (threadIdx.x % 32 < 31 ? digest : 0);
}

// Measures what any launch costs. A speed is judged only on launches that are far longer.
//@ loop nothing: none
extern "C" __global__ void nothing() {}

//@ loop vote_fp32: 1 FFMA, 1 FMUL, 1 FADD
VOTE(vote_fp32, fp32)
//@ loop vote_fused: 32 FFMA
VOTE(vote_fused, fused)
//@ loop vote_fp64: 1 DFMA, 1 DMUL, 1 DADD
VOTE(vote_fp64, fp64)
//@ loop vote_int: 2 IMAD, 1 POPC, 2 SHF
VOTE(vote_int, integers)
//@ loop vote_special: 6 MUFU
VOTE(vote_special, special)
//@ loop vote_shared: 1 STS.128, 1 LDS.128
VOTE(vote_shared, shared_memory)
//@ loop vote_atomics: 4 ATOMS, 1 ATOMG
VOTE(vote_atomics, atomics)
