// What every vote shares. Each warp does the same work, on inputs that it makes in registers from
// the seed, and hands in a digest of every result. A warp whose digest differs names its SM.
#include "common.cuh"

// gpu/warp_results.rs has the same layout, and gpu/vote.rs the same number of threads.
struct __align__(16) WarpResult {
    u32 digest, steps, sm_before, sm_after;
};
#define THREADS 128

// Takes one result into a digest. The host's copy is in digest.rs.
// It is one-to-one in `digest` for any `bits`, and in `bits` for any `digest`.
INLINE u32 absorb(u32 digest, u32 bits) {
    return ((digest << 13) | (digest >> 19)) * 0x9E3779B1 + bits;
}

INLINE u32 absorb(u32 digest, u64 bits) {
    return absorb(absorb(digest, (u32)bits), (u32)(bits >> 32));
}

// Makes the kernel `name` of a function that every lane runs:
//
//     u32 work(u64 first, u32 steps, u32 flip, u32& done, u32* own_result)
//
// It makes its inputs from the random value `first`, counts its steps in `done` up to `steps`, and
// returns its digest. `flip` is 1 in one lane of one warp. There `work` must flip the lowest bit of
// one result on its way into the digest, which proves that the vote would see such an error.
// `own_result` is four words of global memory that the warp may use meanwhile.
//
// The planted error cannot be lost, however many steps follow, as long as `work` keeps one rule:
// the digest only absorbs, and no input is made from it or from the flipped result. The planted
// lane and the same lane of a clean warp then absorb the same bits from there on, and each step
// keeps their digests apart. No other lane differs, so the warps' sums differ.
#define VOTE(name, work)                                                                          \
    extern "C" __global__ void __launch_bounds__(THREADS)                                         \
    name(WarpResult* results, u64 seed, u32 steps, u32 planted_warp) {                            \
        u32 sm_before = sm_id(), done = 0;                                                        \
        u32 warp = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;            \
        u32 flip = warp == planted_warp && lane == 0;                                             \
        u32 digest = warp_sum(work(mix(seed + lane), steps, flip, done, (u32*)(results + warp))); \
        WarpResult result = {digest, done, sm_before, sm_id()};                                   \
        if (lane == 0) results[warp] = result;                                                    \
    }
