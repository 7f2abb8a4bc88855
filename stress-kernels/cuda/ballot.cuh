// Every warp does the same work, made in registers from the seed, and hands in a digest of every result.
#include "common.cuh"

// The launcher, gpu/vote.rs, holds the same layout and number of threads.
struct __align__(16) Ballot {
    u32 digest, steps, sm_before, sm_after;
};
#define THREADS 128

INLINE u32 absorb(u32 digest, u32 bits) {
    return ((digest << 13) | (digest >> 19)) * 0x9E3779B1 + bits;
}

// `work` gives its digest and counts its steps in `done`. It flips the lowest bit of one result where `flip` is 1,
// which proves that the vote would see that. With no ballots, the launch only keeps the card hot.
#define VOTE(name, work)                                                                                 \
    extern "C" __global__ void __launch_bounds__(THREADS)                                                \
    name(Ballot* ballots, u64 seed, u32 steps, u32 planted_warp) {                                       \
        u32 sm_before = sm_id(), done = 0;                                                               \
        u32 warp = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;                   \
        u32 flip = warp == planted_warp && lane == 0;                                                    \
        u32 digest = warp_sum(work(mix(seed + lane), steps, flip, done, (u32*)(ballots + warp)));        \
        Ballot ballot = {digest, done, sm_before, sm_id()};                                              \
        if (lane == 0 && ballots) ballots[warp] = ballot;                                                \
    }
