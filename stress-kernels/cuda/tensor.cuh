// The votes of the tensor cores: each format on three sorts of input.
#include "vote.cuh"

// Eight accumulators keep a tensor core busy.
#define A_FRAGMENTS 2
#define B_FRAGMENTS 4

// A format says how random bits become a register of inputs. In fp64 its masks are for the
// register's upper half.
//   EXACT_KEEP, EXACT_SET: integers, so small that a sum of REPEATS products is exact.
//   FULL: the sign, the whole fraction and the lowest bit of the exponent.
//   ORDINARY, TINY, HUGE: the rest of the exponent. No sum of such products overflows.
#define FORMAT(name, word, repeats, exact_keep, exact_set, full, ordinary, tiny, huge)                   \
    struct name {                                                                                        \
        typedef word Word;                                                                               \
        enum { REPEATS = repeats, EXACT_KEEP = exact_keep, EXACT_SET = exact_set };                      \
        enum { FULL = full, ORDINARY = ordinary, TINY = tiny, HUGE = huge };                             \
    };

// Exact inputs are 16 to 31 with either sign, so a sum stays under 2^22.
FORMAT(Fp16, u32, 256, 0x83C083C0, 0x4C004C00, 0x87FF87FF, 0x38003800, 0x08000800, 0x70007000)
FORMAT(Bf16, u32, 256, 0x80788078, 0x41804180, 0x80FF80FF, 0x3F003F00, 0x1E001E00, 0x74007400)
FORMAT(Tf32, u32, 256, 0x80780000, 0x41800000, 0x80FFE000, 0x3F000000, 0x1E000000, 0x74000000)
// They are 2^20 to 2^21, so a sum stays under 2^52.
FORMAT(Fp64, u64, 256, 0x800FFFFF, 0x41300000, 0x801FFFFF, 0x3FE00000, 0x1F600000, 0x7E000000)
// They are any bytes.
FORMAT(Int8, u32, 256, 0xFFFFFFFF, 0, 0, 0, 0, 0)
// They are 8 to 15 with either sign. Ada keeps only 13 bits of a sum,
// which 32 such products just fit.
FORMAT(Fp8, u32, 1, 0x87878787, 0x50505050, 0, 0, 0, 0)

// Small integers, whose sums the host works out in tensor.rs.
struct Exact {
    template <class F>
    static INLINE typename F::Word input(u64 random, u32) {
        u32 bits = ((u32)random & F::EXACT_KEEP) | F::EXACT_SET;
        return (typename F::Word)bits << (8 * sizeof(typename F::Word) - 32);
    }
};

template <class F>
INLINE typename F::Word full_entropy(u64 random, u32 exponent) {
    u64 upper = ((u32)(random >> 32) & F::FULL) | exponent;
    return (typename F::Word)(sizeof(typename F::Word) == 8 ? upper << 32 | (u32)random : upper);
}

// Every bit of the multipliers is used.
// The rounding is not specified, so the majority of SMs decides.
struct Entropy {
    template <class F>
    static INLINE typename F::Word input(u64 random, u32) {
        return full_entropy<F>(random, F::ORDINARY);
    }
};

// Each fragment has its own range: ordinary and tiny for A, and subnormal, tiny, huge and ordinary
// for B.
struct Ranges {
    template <class F>
    static INLINE typename F::Word input(u64 random, u32 fragment) {
        u32 exponent = fragment == 1 || fragment == 3 ? F::TINY : fragment == 4 ? F::HUGE : F::ORDINARY;
        return full_entropy<F>(random, fragment == 2 ? 0 : exponent);
    }
};

template <class Shape, class Inputs>
INLINE u32 tensor(u64 first, u32 steps, u32 flip, u32& done, u32*) {
    typedef typename Shape::Format Format;
    typename Format::Word a[A_FRAGMENTS][4], b[B_FRAGMENTS][2];
    u32 digest = 0, repeats = min(steps, (u32)Format::REPEATS);
#pragma unroll 1
    while (done < steps) {
        typename Format::Word c[A_FRAGMENTS * B_FRAGMENTS][8] = {};
#pragma unroll
        for (u32 i = 0; i < 16; i++) {
            u32 fragment = i < 8 ? i / 4 : i / 2 - 2;
            (i < 8 ? a[i / 4][i % 4] : b[i / 2 - 4][i % 2]) =
                Inputs::template input<Format>(scramble(first + done * 16 + i), fragment);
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

// Makes the kernel tensor_NAME.
#define EXACT_VOTE(name, format, outputs, ...)                                                           \
    struct name##_shape {                                                                                \
        typedef format Format;                                                                           \
        typedef format::Word Word;                                                                       \
        enum { OUTPUTS = outputs };                                                                      \
        static INLINE void multiply(const Word* a, const Word* b, Word* c) { asm volatile(__VA_ARGS__); }\
    };                                                                                                   \
    VOTE(tensor_##name, (tensor<name##_shape, Exact>))

// Makes the kernels tensor_NAME_entropy and tensor_NAME_ranges, with the instruction of
// tensor_NAME.
#define INEXACT_VOTES(name)                                                                              \
    VOTE(tensor_##name##_entropy, (tensor<name##_shape, Entropy>))                                       \
    VOTE(tensor_##name##_ranges, (tensor<name##_shape, Ranges>))

#define C4 "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])

// The shapes of Ampere and later, which take four registers of A and two of B.
#define WIDE_VOTE(name, format, shape, types)                                                            \
    EXACT_VOTE(name, format, 4,                                                                          \
               "mma.sync.aligned." shape ".row.col." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : C4 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
