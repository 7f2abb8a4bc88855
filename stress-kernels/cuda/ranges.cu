// The votes of the fp32 and fp64 units on values far from 1.
// The host's copy is in ranges.rs.
//
// Every input is finite, so no result is a NaN, and IEEE 754 fixes each bit of the rest.
#include "vote.cuh"

struct Single {
    typedef u32 Bits;
    enum { FRACTION_BITS = 23, BIAS = 127, SIGN_BIT = 31 };
    static INLINE float number(u32 bits) { return __uint_as_float(bits); }
    static INLINE u32 fuse(u32 x, u32 y, u32 z) { return __float_as_uint(__fmaf_rn(number(x), number(y), number(z))); }
    static INLINE u32 multiply(u32 x, u32 y) { return __float_as_uint(__fmul_rn(number(x), number(y))); }
    static INLINE u32 add(u32 x, u32 y) { return __float_as_uint(__fadd_rn(number(x), number(y))); }
};

struct Double {
    typedef u64 Bits;
    enum { FRACTION_BITS = 52, BIAS = 1023, SIGN_BIT = 63 };
    static INLINE double number(u64 bits) { return __longlong_as_double(bits); }
    static INLINE u64 fuse(u64 x, u64 y, u64 z) { return __double_as_longlong(__fma_rn(number(x), number(y), number(z))); }
    static INLINE u64 multiply(u64 x, u64 y) { return __double_as_longlong(__dmul_rn(number(x), number(y))); }
    static INLINE u64 add(u64 x, u64 y) { return __double_as_longlong(__dadd_rn(number(x), number(y))); }
};

// Either sign, any fraction, and an exponent field of `least` plus the bits of `spread`.
template <class F>
INLINE typename F::Bits within(u64 random, u32 least, u32 spread) {
    typedef typename F::Bits Bits;
    Bits one = 1, kept = one << F::SIGN_BIT | (Bits)spread << F::FRACTION_BITS | ((one << F::FRACTION_BITS) - 1);
    return ((Bits)random & kept) + ((Bits)least << F::FRACTION_BITS);
}

template <class F>
INLINE u32 operate(u32 digest, u32 flip, typename F::Bits x, typename F::Bits y, typename F::Bits z) {
    digest = absorb(digest, F::fuse(x, y, z) ^ flip);
    digest = absorb(digest, F::multiply(x, y));
    return absorb(digest, F::add(x, z));
}

template <class F>
INLINE u32 ranges(u64 first, u32 steps, u32 flip, u32& done, u32*) {
    typedef typename F::Bits Bits;
    const u32 ONE = F::BIAS, TINY = ONE / 2 - 15, HUGE = ONE + ONE / 2 - 11, TOP = 2 * ONE - 15;
    u32 digest = 0;
#pragma unroll 1
    for (; done < steps; done++, flip = 0) {
        u64 a = scramble(first + done), b = scramble(a), c = scramble(b);
        // Tiny: products on both sides of the least normal number.
        digest = operate<F>(digest, flip, within<F>(a, TINY, 15), within<F>(b, TINY, 31), within<F>(c, 1, 7));
        // Huge: products on both sides of overflow.
        digest = operate<F>(digest, 0, within<F>(b, HUGE, 15), within<F>(c, HUGE, 15), within<F>(a, TOP, 15));
        // Subnormal inputs.
        digest = operate<F>(digest, 0, within<F>(c, 0, 0), within<F>(a, ONE - 7, 15), within<F>(b, 0, 0));
        // Mixed signs that cancel, which leaves only the lowest bits of the product.
        Bits x = within<F>(a, ONE - 7, 15), y = within<F>(c, ONE - 7, 15);
        digest = operate<F>(digest, 0, x, y, F::multiply(x, y) ^ (Bits)1 << F::SIGN_BIT);
        // Exponents far apart, for the shifter that aligns a sum.
        digest = operate<F>(digest, 0, within<F>(b, ONE / 2, ONE), within<F>(a, ONE / 2, ONE), within<F>(c, ONE / 2, ONE));
    }
    return digest;
}

//@ loop ranges_fp32: 5 FFMA, 5 FMUL, 5 FADD
VOTE(ranges_fp32, ranges<Single>)
//@ loop ranges_fp64: 5 DFMA, 5 DMUL, 5 DADD
VOTE(ranges_fp64, ranges<Double>)
