//! `mma.sync`: gathers whole matrices from a warp's registers, as the PTX manual lays them out, and
//! computes D = A * B + C.

use crate::program::{Lanes, Slot};

/// The type of the elements of A and B.
#[derive(Clone, Copy, PartialEq)]
enum Element {
    F16,
    Bf16,
    Tf32,
    S8,
    E4m3,
    F64,
}

// The places of the matrices among an instruction's operands.
const D: usize = 0;
const A: usize = 1;
const B: usize = 2;
const C: usize = 3;
/// B, C and D have this many columns in every shape.
const COLUMNS: usize = 8;

/// The rows of A, or the columns of B. In Volta's shape, each of the four products has eight.
type Vectors = [[f64; 32]; 32];

/// One instruction for the tensor cores.
#[derive(Clone, Copy)]
pub struct Mma {
    element: Element,
    /// A has this many rows, and `depth` columns.
    rows: usize,
    depth: usize,
    /// The first architecture that has it, where 70 is sm_70.
    pub since_target: u32,
    /// The first PTX version that has it, where 64 is 6.4.
    pub since_version: u32,
    /// The registers of D, A, B and C. [`Self::sizes`] says how many of each are in use.
    pub registers: [[Slot; 8]; 4],
}

/// The value of an 8-bit float. It has 4 bits of exponent and 3 of fraction, one NaN of each sign,
/// and no infinity.
pub fn e4m3(byte: u8) -> f32 {
    const BIAS: u32 = 7;
    let sign = u32::from(byte & 0x80) << 24;
    let magnitude = u32::from(byte & 0x7F);
    if magnitude == 0x7F {
        return f32::NAN;
    }
    rebiased(sign | (magnitude << 20), BIAS)
}

/// The value of a 16-bit IEEE float.
fn f16(half: u32) -> f32 {
    const BIAS: u32 = 15;
    const EXPONENT: u32 = 0x7C00;
    let sign = (half & 0x8000) << 16;
    let magnitude = (half & 0x7FFF) << 13;
    if half & EXPONENT == EXPONENT {
        return f32::from_bits(sign | f32::INFINITY.to_bits() | magnitude);
    }
    rebiased(sign | magnitude, BIAS)
}

/// The value of a narrow float whose fields have been moved to their places in an fp32. Multiplying
/// by a power of two corrects the exponent's bias, and is right for subnormal numbers too.
fn rebiased(bits: u32, bias: u32) -> f32 {
    const FP32_BIAS: u32 = 127;
    let correction = f32::from_bits((2 * FP32_BIAS - bias) << 23);
    f32::from_bits(bits) * correction
}

/// The dot product, made of four partial sums so that the compiler can vectorise it.
fn dot(left: &[f64], right: &[f64]) -> f64 {
    let (left, _) = left.as_chunks::<4>();
    let (right, _) = right.as_chunks::<4>();
    let mut sums = [0.0; 4];
    for (a, b) in left.iter().zip(right) {
        sums = std::array::from_fn(|k| sums[k] + a[k] * b[k]);
    }
    sums.iter().sum()
}

impl Mma {
    /// The instruction with this shape and these types, as the end of its opcode gives them.
    pub fn named(name: &str) -> Option<Self> {
        let (element, rows, depth, since_target, since_version) = match name {
            "m8n8k4.row.col.f32.f16.f16.f32" => (Element::F16, 8, 4, 70, 64),
            "m16n8k8.row.col.f32.f16.f16.f32" => (Element::F16, 16, 8, 75, 65),
            "m8n8k16.row.col.s32.s8.s8.s32" => (Element::S8, 8, 16, 75, 65),
            "m16n8k16.row.col.f32.f16.f16.f32" => (Element::F16, 16, 16, 80, 70),
            "m16n8k16.row.col.f32.bf16.bf16.f32" => (Element::Bf16, 16, 16, 80, 70),
            "m16n8k8.row.col.f32.tf32.tf32.f32" => (Element::Tf32, 16, 8, 80, 70),
            "m16n8k32.row.col.s32.s8.s8.s32" => (Element::S8, 16, 32, 80, 70),
            "m8n8k4.row.col.f64.f64.f64.f64" => (Element::F64, 8, 4, 80, 70),
            "m16n8k32.row.col.f32.e4m3.e4m3.f32" => (Element::E4m3, 16, 32, 89, 84),
            _ => return None,
        };
        Some(Self {
            element,
            rows,
            depth,
            since_target,
            since_version,
            registers: [[0; 8]; 4],
        })
    }

    /// Volta's shape has a layout of its own, in which a warp makes four products at once.
    fn is_voltas(&self) -> bool {
        self.depth == 4 && self.element == Element::F16
    }

    fn products(&self) -> usize {
        if self.is_voltas() { 4 } else { 1 }
    }

    /// As many fp16 operations as would take the same time.
    pub fn fp16_flops(&self) -> u64 {
        let depth = match self.element {
            Element::S8 | Element::E4m3 => self.depth / 2,
            Element::F16 | Element::Bf16 => self.depth,
            Element::Tf32 => 2 * self.depth,
            Element::F64 => 16 * self.depth,
        };
        (2 * self.products() * self.rows * COLUMNS * depth) as u64
    }

    /// The width of each of its registers.
    pub fn register_bits(&self) -> u32 {
        if self.element == Element::F64 { 64 } else { 32 }
    }

    /// How many elements of A or B one register holds.
    fn packed(&self) -> usize {
        match self.element {
            Element::S8 | Element::E4m3 => 4,
            Element::F16 | Element::Bf16 => 2,
            Element::Tf32 | Element::F64 => 1,
        }
    }

    /// How many registers a lane has of D, A, B and C.
    pub fn sizes(&self) -> [usize; 4] {
        let in_a_lane = |elements: usize| elements * self.products() / 32;
        let of_a = in_a_lane(self.rows * self.depth) / self.packed();
        let of_b = in_a_lane(COLUMNS * self.depth) / self.packed();
        let of_sums = in_a_lane(self.rows * COLUMNS);
        [of_sums, of_a, of_b, of_sums]
    }

    fn registers_of(&self, matrix: usize) -> &[Slot] {
        &self.registers[matrix][..self.sizes()[matrix]]
    }

    /// The registers that it writes.
    pub fn results(&self) -> &[Slot] {
        self.registers_of(D)
    }

    /// The element with this index among those that a register holds.
    fn value(&self, register: u64, index: usize) -> f64 {
        /// TF32 ignores these bits of an fp32.
        const TF32_IGNORED: u32 = 0x1FFF;
        let half = u32::from((register >> (16 * index)) as u16);
        let byte = (register >> (8 * index)) as u8;
        match self.element {
            Element::F64 => f64::from_bits(register),
            Element::S8 => (byte as i8).into(),
            Element::E4m3 => e4m3(byte).into(),
            Element::Tf32 => f32::from_bits(register as u32 & !TF32_IGNORED).into(),
            Element::Bf16 => f32::from_bits(half << 16).into(),
            Element::F16 => f16(half).into(),
        }
    }

    /// Collects A or B from the lanes. `halves` is how many sets of eight vectors the matrix has.
    fn gather(&self, matrix: usize, halves: usize, slots: &[Lanes]) -> Vectors {
        let mut vectors = [[0.0; 32]; 32];
        let packed = self.packed();
        for (register, &slot) in self.registers_of(matrix).iter().enumerate() {
            for (lane, &bits) in slots[slot].iter().enumerate() {
                // The manual calls these the lane's group, and its id in the group.
                let group = lane / 4;
                let member = lane % 4;
                let vector;
                let first;
                if self.is_voltas() {
                    vector = group % 4 * 8 + lane / 16 * 4 + member;
                    first = register * packed;
                } else {
                    vector = group + register % halves * 8;
                    first = (register / halves * 4 + member) * packed;
                }
                for index in 0..packed {
                    vectors[vector][first + index] = self.value(bits, index);
                }
            }
        }
        vectors
    }

    /// The row and the column of the sum that a lane has in one of its registers of C and D.
    fn place_of_sum(&self, lane: usize, register: usize) -> (usize, usize) {
        if self.is_voltas() {
            let start_of_product = lane / 4 % 4 * 8;
            let row = (lane & 1) + (register & 2) + lane / 16 * 4;
            let column = (register & 4) + (lane & 2) + (register & 1);
            return (start_of_product + row, start_of_product + column);
        }
        let row = lane / 4 + register / 2 * 8;
        let column = lane % 4 * 2 + (register & 1);
        (row, column)
    }

    /// Adds to the bits of one element of C, in the type of the sums.
    fn add(&self, before: u64, sum: f64) -> u64 {
        match self.element {
            Element::F64 => (f64::from_bits(before) + sum).to_bits(),
            Element::S8 => (before as u32).wrapping_add(sum as i32 as u32).into(),
            _ => u64::from((f32::from_bits(before as u32) + sum as f32).to_bits()),
        }
    }

    /// Does the instruction on a whole warp's registers.
    pub fn apply(&self, slots: &mut [Lanes]) {
        let rows = self.gather(A, self.rows / 8, slots);
        let columns = self.gather(B, 1, slots);
        // D may share registers with C, so nothing is written until all is computed.
        let mut results = [[0; 32]; 8];
        for (register, &slot) in self.registers_of(C).iter().enumerate() {
            for (lane, &before) in slots[slot].iter().enumerate() {
                let (row, column) = self.place_of_sum(lane, register);
                let sum = dot(&rows[row][..self.depth], &columns[column]);
                results[register][lane] = self.add(before, sum);
            }
        }
        for (&slot, lanes) in self.results().iter().zip(results) {
            slots[slot] = lanes;
        }
    }
}
