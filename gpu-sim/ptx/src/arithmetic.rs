//! The instructions that work on each lane alone. A 32-bit value is kept zero-extended.
#![allow(unsafe_code, reason = "the vector boundary")]

use crate::program::{Lanes, Slot, Unit, WHOLE_WARP, lanes};

/// The NaN that a GPU gives for every invalid single-precision result.
const CANONICAL_NAN: u64 = 0x7FFF_FFFF;

/// An arithmetic instruction, compiled for this processor's vector units.
#[derive(Clone, Copy)]
pub struct Lanewise(unsafe fn(&mut [Lanes], Slot, [Slot; 3], u32));

/// A comparison, compiled for this processor's vector units.
#[derive(Clone, Copy)]
pub struct Comparison(unsafe fn(&Lanes, &Lanes) -> u32);

impl Lanewise {
    /// Computes the slot `to` from up to three others, in the lanes of `mask`.
    pub fn apply(self, slots: &mut [Lanes], to: Slot, from: [Slot; 3], mask: u32) {
        // SAFETY: `for_this_processor!` picks the AVX2 build only where the processor has it.
        unsafe { self.0(slots, to, from, mask) }
    }
}

impl Comparison {
    /// Returns the mask of the lanes in which the comparison holds.
    pub fn apply(self, left: &Lanes, right: &Lanes) -> u32 {
        // SAFETY: as for `Lanewise`.
        unsafe { self.0(left, right) }
    }
}

/// Compiles a function with AVX2 and without, and wraps the one that this processor can run.
macro_rules! for_this_processor {
    ($wrapper:ident, ($($name:ident: $type:ty),*) -> $result:ty $body:block) => {'chosen: {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            #[target_feature(enable = "avx2,fma")]
            fn vectorised($($name: $type),*) -> $result $body
            break 'chosen $wrapper(vectorised);
        }
        fn portable($($name: $type),*) -> $result $body
        break 'chosen $wrapper(portable);
    }};
}

/// Copies the lanes of `mask`, and leaves the others as they are.
#[inline(always)]
pub fn write_masked(to: &mut Lanes, values: &Lanes, mask: u32) {
    if mask == WHOLE_WARP {
        *to = *values;
    } else {
        for lane in lanes(mask) {
            to[lane] = values[lane];
        }
    }
}

#[inline(always)]
fn low(value: u64) -> u64 {
    value & 0xFFFF_FFFF
}

#[inline(always)]
fn float(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

#[inline(always)]
fn double(bits: u64) -> f64 {
    f64::from_bits(bits)
}

#[inline(always)]
fn bits(value: f32) -> u64 {
    if value.is_nan() {
        CANONICAL_NAN
    } else {
        value.to_bits().into()
    }
}

/// The manual allows an approximate result some error, so nothing may count on the last bit.
#[inline(always)]
fn roughly(value: f32) -> u64 {
    if value.is_normal() {
        bits(value) ^ 1
    } else {
        bits(value)
    }
}

/// What the decoder needs to know of an arithmetic instruction.
pub struct Arithmetic {
    /// What it computes.
    pub function: Lanewise,
    /// The part of an SM that does it, or `None` for a move.
    pub unit: Option<Unit>,
    /// The width in bits of the result, then of each operand.
    pub widths: &'static [u32],
}

/// The arithmetic instruction with this opcode, if it is a known one.
pub fn arithmetic(opcode: &str) -> Option<Arithmetic> {
    const MOVE: Option<Unit> = None;
    const I32: Option<Unit> = Some(Unit::Int { bits: 32 });
    const I64: Option<Unit> = Some(Unit::Int { bits: 64 });
    const F32: Option<Unit> = Some(Unit::Fp32 { fused: false });
    const FMA: Option<Unit> = Some(Unit::Fp32 { fused: true });
    const F64: Option<Unit> = Some(Unit::Fp64);
    const SFU: Option<Unit> = Some(Unit::Special);
    macro_rules! table {
        ($($names:pat => $unit:ident $widths:tt |$a:tt, $b:tt, $c:tt| $result:expr,)*) => {
            match opcode {
                $($names => Some(Arithmetic {
                    unit: $unit,
                    widths: &$widths,
                    function: for_this_processor!(Lanewise, (
                        slots: &mut [Lanes], to: Slot, from: [Slot; 3], mask: u32
                    ) -> () {
                        let first = &slots[from[0]];
                        let second = &slots[from[1]];
                        let third = &slots[from[2]];
                        let mut results = [0; 32];
                        for lane in 0..32 {
                            let $a: u64 = first[lane];
                            let $b: u64 = second[lane];
                            let $c: u64 = third[lane];
                            results[lane] = $result;
                        }
                        write_masked(&mut slots[to], &results, mask);
                    }),
                }),)*
                _ => None,
            }
        };
    }
    // Each row has the opcodes, the unit, the widths (of the result first), and the result.
    table! {
        "mov.u32" | "mov.b32" | "mov.f32" => MOVE [32, 32] |a, _, _| a,
        "mov.u64" | "mov.b64" | "cvta.to.global.u64" => MOVE [64, 64] |a, _, _| a,
        "cvt.u32.u64" => MOVE [32, 64] |a, _, _| low(a),
        "cvt.u64.u32" => MOVE [64, 32] |a, _, _| a,
        "add.s32" => I32 [32, 32, 32] |a, b, _| low(a.wrapping_add(b)),
        "add.s64" => I64 [64, 64, 64] |a, b, _| a.wrapping_add(b),
        "sub.s32" => I32 [32, 32, 32] |a, b, _| low(a.wrapping_sub(b)),
        "sub.s64" => I64 [64, 64, 64] |a, b, _| a.wrapping_sub(b),
        "mul.lo.s32" => I32 [32, 32, 32] |a, b, _| low(low(a) * low(b)),
        "mul.lo.s64" => I64 [64, 64, 64] |a, b, _| a.wrapping_mul(b),
        "mul.wide.u32" => I64 [64, 32, 32] |a, b, _| low(a) * low(b),
        "mad.lo.s32" => I32 [32, 32, 32, 32] |a, b, c| low((low(a) * low(b)).wrapping_add(c)),
        "and.b32" => I32 [32, 32, 32] |a, b, _| a & b,
        "and.b64" => I64 [64, 64, 64] |a, b, _| a & b,
        "or.b32" => I32 [32, 32, 32] |a, b, _| a | b,
        "or.b64" => I64 [64, 64, 64] |a, b, _| a | b,
        "xor.b32" => I32 [32, 32, 32] |a, b, _| a ^ b,
        "xor.b64" => I64 [64, 64, 64] |a, b, _| a ^ b,
        "not.b32" => I32 [32, 32] |a, _, _| low(!a),
        "not.b64" => I64 [64, 64] |a, _, _| !a,
        "neg.s32" => I32 [32, 32] |a, _, _| low(a.wrapping_neg()),
        "min.u32" => I32 [32, 32, 32] |a, b, _| a.min(b),
        "popc.b32" => I32 [32, 32] |a, _, _| a.count_ones().into(),
        "add.rn.f64" => F64 [64, 64, 64] |a, b, _| (double(a) + double(b)).to_bits(),
        "mul.rn.f64" => F64 [64, 64, 64] |a, b, _| (double(a) * double(b)).to_bits(),
        "fma.rn.f64" => F64 [64, 64, 64, 64] |a, b, c| {
            double(a).mul_add(double(b), double(c)).to_bits()
        },
        "rcp.approx.ftz.f32" => SFU [32, 32] |a, _, _| roughly(float(a).recip()),
        "rsqrt.approx.ftz.f32" => SFU [32, 32] |a, _, _| roughly(float(a).sqrt().recip()),
        "ex2.approx.ftz.f32" => SFU [32, 32] |a, _, _| roughly(float(a).exp2()),
        "lg2.approx.ftz.f32" => SFU [32, 32] |a, _, _| roughly(float(a).log2()),
        "sin.approx.ftz.f32" => SFU [32, 32] |a, _, _| roughly(float(a).sin()),
        "cos.approx.ftz.f32" => SFU [32, 32] |a, _, _| roughly(float(a).cos()),
        "shl.b32" => I32 [32, 32, 32] |a, b, _| if b < 32 { low(a << b) } else { 0 },
        "shl.b64" => I64 [64, 64, 32] |a, b, _| if b < 64 { a << b } else { 0 },
        "shr.u32" => I32 [32, 32, 32] |a, b, _| if b < 32 { a >> b } else { 0 },
        "shr.u64" => I64 [64, 64, 32] |a, b, _| if b < 64 { a >> b } else { 0 },
        "shf.l.wrap.b32" => I32 [32, 32, 32, 32] |a, b, c| (b << 32 | a) << (c & 31) >> 32,
        "bfe.u32" => I32 [32, 32, 32, 32] |a, b, c| {
            let start = (b & 255).min(32);
            let length = (c & 255).min(32);
            (a >> start) & ((1 << length) - 1)
        },
        // The decoder packs the field's start and length into one operand.
        "bfi.b32" => I32 [32, 32, 32, 32] |a, b, c| {
            let start = (c & 255).min(32);
            let length = (c >> 8).min(32);
            let field = low(((1 << length) - 1) << start);
            ((a << start) & field) | (b & !field)
        },
        "add.rn.f32" => F32 [32, 32, 32] |a, b, _| bits(float(a) + float(b)),
        "mul.rn.f32" => F32 [32, 32, 32] |a, b, _| bits(float(a) * float(b)),
        "fma.rn.f32" => FMA [32, 32, 32, 32] |a, b, c| bits(float(a).mul_add(float(b), float(c))),
        "cvt.rn.f32.s32" => F32 [32, 32] |a, _, _| bits(a as i32 as f32),
        "cvt.rzi.s32.f32" => F32 [32, 32] |a, _, _| u64::from(float(a) as i32 as u32),
    }
}

/// The `setp` with this opcode, and the width of its operands in bits.
pub fn comparison(opcode: &str) -> Option<(Comparison, u32)> {
    macro_rules! holds {
        ($operator:tt) => {
            for_this_processor!(Comparison, (left: &Lanes, right: &Lanes) -> u32 {
                let mut mask = 0;
                for lane in 0..32 {
                    mask |= u32::from(left[lane] $operator right[lane]) << lane;
                }
                mask
            })
        };
    }
    let (relation, kind) = opcode.strip_prefix("setp.")?.split_once('.')?;
    let (unsigned, width) = match kind {
        "u32" => (true, 32),
        "u64" => (true, 64),
        "s32" => (false, 32),
        "s64" => (false, 64),
        _ => return None,
    };
    let function = match relation {
        "eq" => holds!(==),
        "ne" => holds!(!=),
        "lt" if unsigned => holds!(<),
        "le" if unsigned => holds!(<=),
        "gt" if unsigned => holds!(>),
        "ge" if unsigned => holds!(>=),
        _ => return None,
    };
    Some((function, width))
}
