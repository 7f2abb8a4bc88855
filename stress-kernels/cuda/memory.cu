// One sweep of a memory test over one span. It checks what is there, writes what comes next, or
// both.
#include "common.cuh"

// The launcher, gpu/memory.rs, holds the same numbers and layouts.
#define THREADS 256
#define IN_FLIGHT 4
#define BATCHES 4
#define RECORDS 32

struct Record {
    u64 word, expected, got, sm;
};

struct Log {
    u64 vectors_done, wrong_words, records_claimed, padding;
    Record records[RECORDS];
};

struct Vector {
    u64 low, high;
};

// `.cg` goes past L1. Nothing portable goes past L2, so the order of the sweeps sees to that.
INLINE Vector load(const Vector* address) {
    Vector value;
    asm volatile("ld.global.cg.v2.u64 {%0, %1}, [%2];" : "=l"(value.low), "=l"(value.high) : "l"(address));
    return value;
}

INLINE void store(Vector* address, u64 low, u64 high) {
    asm volatile("st.global.v2.u64 [%0], {%1, %2};" : : "l"(address), "l"(low), "l"(high));
}

// A thread records only its first errors, so that wholly bad memory does not stall on one atomic.
INLINE void note(Log* log, u32& wrong, u64 word, u64 expected, u64 got) {
    if (got == expected || ++wrong > 2) return;
    u64 slot = atomicAdd(&log->records_claimed, 1ull);
    if (slot >= RECORDS) return;
    Record* record = &log->records[slot];
    record->word = word;
    record->expected = expected;
    record->got = got;
    record->sm = sm_id();
}

// A word holds scramble(its number + seed, spread) ^ background. A spread of 0 leaves the
// background alone.
template <bool CHECK, bool WRITE>
INLINE void sweep(Vector* span, u32 vectors, u32 descending, u64 first_word, u64 seed, u64 spread,
                  u64 expected_background, u64 next_background, Log* log) {
    __shared__ u32 block_done;
    if (threadIdx.x == 0) block_done = 0;
    __syncthreads();

    u32 done = 0, wrong = 0;
#pragma unroll 1
    for (u32 batch = 0; batch < BATCHES; batch++) {
        u32 first = (blockIdx.x * BATCHES + batch) * IN_FLIGHT * THREADS + threadIdx.x;
        u32 place[IN_FLIGHT];
        Vector got[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++) {
            // Past the end, a descending place wraps round and is out of range too.
            place[i] = descending ? vectors - 1 - (first + i * THREADS) : first + i * THREADS;
            got[i].low = got[i].high = 0;
            if (CHECK && place[i] < vectors) got[i] = load(span + place[i]);
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; i++) {
            if (place[i] >= vectors) continue;
            u64 word = first_word + 2ull * place[i];
            u64 low = scramble(word + seed, spread), high = scramble(word + seed + 1, spread);
            u64 want_low = low ^ expected_background, want_high = high ^ expected_background;
            if (CHECK && ((got[i].low ^ want_low) | (got[i].high ^ want_high))) {
                note(log, wrong, word, want_low, got[i].low);
                note(log, wrong, word + 1, want_high, got[i].high);
            }
            if (WRITE) store(span + place[i], low ^ next_background, high ^ next_background);
            done++;
        }
    }

    if (CHECK && wrong) atomicAdd(&log->wrong_words, (u64)wrong);
    done = warp_sum(done);
    if (threadIdx.x % 32 == 0) atomicAdd(&block_done, done);
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(&log->vectors_done, (u64)block_done);
}

#define SWEEP(name, check, write)                                                                        \
    extern "C" __global__ void __launch_bounds__(THREADS)                                                \
    name(Vector* span, u32 vectors, u32 descending, u64 first_word, u64 seed, u64 spread,                \
         u64 expected_background, u64 next_background, Log* log) {                                       \
        sweep<check, write>(span, vectors, descending, first_word, seed, spread, expected_background,    \
                            next_background, log);                                                       \
    }

//@ loop memory_write: 4 STG.128
SWEEP(memory_write, false, true)
//@ loop memory_check: 4 LDG.128, 8 ISETP, 8 ATOMG.ADD
SWEEP(memory_check, true, false)
//@ loop memory_check_write: 4 LDG.128, 4 STG.128, 8 ISETP, 8 ATOMG.ADD
SWEEP(memory_check_write, true, true)
