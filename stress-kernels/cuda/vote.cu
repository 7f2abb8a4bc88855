// Every warp does the same full-entropy fp32 work in registers, and hands in a digest of every result.
#include "common.cuh"

// The launcher, gpu/vote.rs, holds the same layout.
struct __align__(16) Ballot {
    u32 digest, steps, sm_before, sm_after;
};

// Twin: `Lanes` in chain.rs.
struct Lane {
    float x, y, z;
    u32 digest;
};

// Keeps the sign and the mantissa, so that no result overflows or is denormal.
INLINE float near_one(u32 bits) {
    return __uint_as_float((bits & 0x807FFFFF) | 0x3F800000);
}

INLINE u32 absorb(u32 digest, u32 bits) {
    return ((digest << 13) | (digest >> 19)) * 0x9E3779B1 + bits;
}

INLINE void step(Lane& lane, u32 flip) {
    u32 fused = __float_as_uint(__fmaf_rn(lane.x, lane.y, lane.z)) ^ flip;
    u32 product = __float_as_uint(__fmul_rn(lane.y, lane.z));
    u32 sum = __float_as_uint(__fadd_rn(lane.z, lane.x));
    lane.digest = absorb(absorb(absorb(lane.digest, fused), product), sum);
    lane.x = near_one(fused);
    lane.y = near_one(product ^ lane.digest);
    lane.z = near_one(lane.digest);
}

// One result of `planted_warp` has its lowest bit flipped, to prove that the vote would see it.
extern "C" __global__ void vote_fp32(Ballot* ballots, u64 seed, u32 steps, u32 planted_warp) {
    u32 sm_before = sm_id();
    u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane_id = threadIdx.x % 32;
    u64 first = mix(seed + lane_id), second = mix(first);
    Lane lane = {near_one((u32)first), near_one((u32)(first >> 32)), near_one((u32)second), (u32)(second >> 32)};

    step(lane, warp == planted_warp && lane_id == 0);
    u32 done = 1;
#pragma unroll 1
    for (; done < steps; done++) step(lane, 0);

    Ballot ballot = {warp_sum(lane.digest), done, sm_before, sm_id()};
    if (lane_id == 0) ballots[warp] = ballot;
}
