// Shared by every kernel. No system headers: NVRTC compiles these files without a toolkit.
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

// One-to-one, so data read from a wrong address says where it came from.
// The host's copy is `scramble` in pattern.rs.
INLINE u64 scramble(u64 value, u64 odd = 0x9E3779B97F4A7C15ull) {
    u64 spread = value * odd;
    return spread ^ (spread >> 32);
}

// Slower and better mixed than `scramble`.
// The host's copy is `mix` in pattern.rs.
INLINE u64 mix(u64 value) {
    return scramble(scramble(value));
}

INLINE u32 sm_id() {
    u32 id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    return id;
}

// Every lane of the warp must call this, and every lane gets the sum.
INLINE u32 warp_sum(u32 value) {
#pragma unroll
    for (u32 distance = 16; distance > 0; distance /= 2) {
        u32 other;
        asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(other) : "r"(value), "r"(distance));
        value += other;
    }
    return value;
}
