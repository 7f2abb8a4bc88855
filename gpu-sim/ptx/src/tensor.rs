//! `mma.sync`: gathers whole matrices from a warp's registers as the PTX manual lays them out, and multiplies them.

use crate::program::{Lanes, Slot};

#[derive(Clone, Copy, PartialEq)]
enum Element {
    F16,
    Bf16,
    Tf32,
    S8,
    E4m3,
    F64,
}

#[derive(Clone, Copy)]
pub struct Mma {
    element: Element,
    rows: usize,
    depth: usize,
    /// The registers of D, A, B and C.
    pub registers: [[Slot; 8]; 4],
}

/// It has 4 bits of exponent and 3 of fraction, one NaN of each sign, and no infinity.
pub fn e4m3(byte: u8) -> f32 {
    if byte & 0x7F == 0x7F {
        return f32::NAN;
    }
    let bits = u32::from(byte & 0x80) << 24 | u32::from(byte & 0x7F) << 20;
    f32::from_bits(bits) * f32::from_bits((127 + 120) << 23)
}

impl Mma {
    /// With the first target and PTX version that have it. The shape is given as in the opcode, and then the types.
    pub fn named(name: &str) -> Option<(Self, u32, u32)> {
        let (element, rows, depth, target, version) = match name {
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
        Some((
            Self {
                element,
                rows,
                depth,
                registers: [[0; 8]; 4],
            },
            target,
            version,
        ))
    }

    /// Volta's shape makes four products in a warp, and every other one.
    fn products(&self) -> usize {
        if self.depth == 4 && self.element == Element::F16 {
            4
        } else {
            1
        }
    }

    /// As many fp16 operations as would take the same time.
    pub fn fp16_flops(&self) -> u64 {
        let depth = match self.element {
            Element::S8 | Element::E4m3 => self.depth / 2,
            Element::F16 | Element::Bf16 => self.depth,
            Element::Tf32 => 2 * self.depth,
            Element::F64 => 16 * self.depth,
        };
        (2 * self.products() * self.rows * 8 * depth) as u64
    }

    pub fn register_bits(&self) -> u32 {
        if self.element == Element::F64 { 64 } else { 32 }
    }

    fn packed(&self) -> usize {
        match self.element {
            Element::S8 | Element::E4m3 => 4,
            Element::Tf32 | Element::F64 => 1,
            _ => 2,
        }
    }

    /// How many registers a lane has of D, A, B and C.
    pub fn sizes(&self) -> [usize; 4] {
        let share = |elements: usize| elements * self.products() / 32;
        let outputs = share(self.rows * 8);
        [
            outputs,
            share(self.rows * self.depth) / self.packed(),
            share(8 * self.depth) / self.packed(),
            outputs,
        ]
    }

    fn value(&self, register: u64, index: usize) -> f64 {
        let half = (register >> (16 * index) & 0xFFFF) as u32;
        let narrow = match self.element {
            Element::F64 => return f64::from_bits(register),
            Element::S8 => ((register >> (8 * index)) as i8).into(),
            Element::E4m3 => e4m3((register >> (8 * index)) as u8),
            Element::Tf32 => f32::from_bits(register as u32 & !0x1FFF),
            Element::Bf16 => f32::from_bits(half << 16),
            Element::F16 if half & 0x7C00 == 0x7C00 => {
                f32::from_bits((half & 0x8000) << 16 | 0x7F80_0000 | (half & 0x3FF) << 13)
            }
            Element::F16 => {
                f32::from_bits((half & 0x8000) << 16 | (half & 0x7FFF) << 13)
                    * f32::from_bits((127 + 112) << 23)
            }
        };
        narrow.into()
    }

    pub fn apply(&self, slots: &mut [Lanes]) {
        // For Volta, each product has eight rows of its own in both.
        let mut a = [[0.0; 32]; 32];
        let mut b = [[0.0; 32]; 32];
        let sizes = self.sizes();
        let packed = self.packed();
        let volta = self.products() > 1;
        #[allow(
            clippy::needless_range_loop,
            reason = "a lane indexes each slot, not the slots"
        )]
        for lane in 0..32 {
            let group = lane >> 2;
            let place = lane % 4;
            let own_row = lane / 4 % 4 * 8 + lane % 4 + lane / 16 * 4;
            for (matrix, operand, halves) in [(&mut a, 1, self.rows / 8), (&mut b, 2, 1)] {
                for (register, &slot) in
                    self.registers[operand][..sizes[operand]].iter().enumerate()
                {
                    let (row, first) = match volta {
                        true => (own_row, register * packed),
                        false => (
                            group + register % halves * 8,
                            (register / halves * 4 + place) * packed,
                        ),
                    };
                    (0..packed).for_each(|index| {
                        matrix[row][first + index] = self.value(slots[slot][lane], index)
                    });
                }
            }
        }
        let mut results = [[0; 32]; 8];
        for (output, results) in results.iter_mut().enumerate().take(sizes[0]) {
            for (lane, result) in results.iter_mut().enumerate() {
                let own = lane / 4 % 4 * 8;
                let (row, column) = match volta {
                    true => (
                        own + (lane & 1) + (output & 2) + lane / 16 * 4,
                        own + (output & 4) + (lane & 2) + (output & 1),
                    ),
                    false => ((lane >> 2) + output / 2 * 8, lane % 4 * 2 + (output & 1)),
                };
                let quads = a[row][..self.depth]
                    .as_chunks::<4>()
                    .0
                    .iter()
                    .zip(b[column].as_chunks::<4>().0);
                let sum: f64 = quads
                    .fold([0.0; 4], |sums, (a, b)| {
                        std::array::from_fn(|k| sums[k] + a[k] * b[k])
                    })
                    .iter()
                    .sum();
                let before = slots[self.registers[3][output]][lane];
                *result = match self.element {
                    Element::F64 => (f64::from_bits(before) + sum).to_bits(),
                    Element::S8 => (before as u32).wrapping_add(sum as i32 as u32).into(),
                    _ => (f32::from_bits(before as u32) + sum as f32)
                        .to_bits()
                        .into(),
                };
            }
        }
        self.registers[0][..sizes[0]]
            .iter()
            .zip(results)
            .for_each(|(&slot, lanes)| slots[slot] = lanes);
    }
}
