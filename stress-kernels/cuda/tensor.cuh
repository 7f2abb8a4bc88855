// The votes of the tensor cores. Inputs are integers, and small enough that every result is exact. Twin: tensor.rs.
#include "ballot.cuh"

// Eight accumulators keep a tensor core busy. After this many products each is still under 2^22, or 2^52 in fp64.
#define A_FRAGMENTS 2
#define B_FRAGMENTS 4
#define MOST_REPEATS 256

INLINE u32 absorb(u32 digest, u64 bits) {
    return absorb(absorb(digest, (u32)bits), (u32)(bits >> 32));
}

// KEEP and SET turn random bits into a register of inputs: 16 to 31 with either sign, or any bytes.
// In fp64 they make its upper half, and the input is 2^20 to 2^21.
template <class Shape, u32 KEEP, u32 SET>
INLINE u32 tensor(u64 first, u32 steps, u32 flip, u32& done, u32*) {
    typedef typename Shape::Word Word;
    u32 digest = 0, repeats = min(steps, MOST_REPEATS);
#pragma unroll 1
    while (done < steps) {
        Word a[A_FRAGMENTS][4], b[B_FRAGMENTS][2], c[A_FRAGMENTS * B_FRAGMENTS][8] = {};
#pragma unroll
        for (u32 i = 0; i < 16; i++) {
            u32 bits = ((u32)scramble(first + done * 16 + i) & KEEP) | SET;
            (i < 8 ? a[i / 4][i % 4] : b[i / 2 - 4][i % 2]) = (Word)bits << (8 * sizeof(Word) - 32);
        }
#pragma unroll 1
        for (u32 repeat = 0; repeat < repeats; repeat++, done++) {
#pragma unroll
            for (u32 i = 0; i < A_FRAGMENTS * B_FRAGMENTS; i++) Shape::multiply(a[i / B_FRAGMENTS], b[i % B_FRAGMENTS], c[i]);
        }
        c[0][0] ^= flip, flip = 0;
#pragma unroll
        for (u32 i = 0; i < A_FRAGMENTS * B_FRAGMENTS; i++)
#pragma unroll
            for (u32 j = 0; j < Shape::OUTPUTS; j++) digest = absorb(digest, c[i][j]);
    }
    return digest;
}

#define TENSOR_VOTE(name, word, outputs, keep, set, ...)                                                 \
    struct name##_shape {                                                                                \
        typedef word Word;                                                                               \
        enum { OUTPUTS = outputs };                                                                      \
        static INLINE void multiply(const Word* a, const Word* b, Word* c) { asm volatile(__VA_ARGS__); }\
    };                                                                                                   \
    VOTE(name, (tensor<name##_shape, keep, set>))

#define C4 "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
