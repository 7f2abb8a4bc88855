//! What a warp hands in for each of the votes of `vote.cu` but fp32, worked out on the host.

use crate::chain::{absorb, absorb_wide};
use crate::pattern::{mix, scramble};

pub const LANES: u64 = 32;
pub const SHARED_ROWS: u64 = 24;

/// `lane` is given its first value.
pub fn over_lanes(seed: u64, lane: impl Fn(u64) -> u32) -> u32 {
    (0..LANES)
        .map(|number| lane(mix(seed.wrapping_add(number))))
        .fold(0, u32::wrapping_add)
}

pub fn fp64(seed: u64, steps: u32) -> u32 {
    let near_one =
        |bits: u64| f64::from_bits((bits & 0x800F_FFFF_FFFF_FFFF) | 0x3FF0_0000_0000_0000);
    over_lanes(seed, |first| {
        let [mut x, mut y, mut z] = [first, mix(first), mix(!first)].map(near_one);
        let mut noise = 0;
        let mut digest = 0;
        for _ in 0..steps {
            let [fused, product, sum] = [x.mul_add(y, z), y * z, z + x].map(f64::to_bits);
            digest = [fused, product, sum].into_iter().fold(digest, absorb_wide);
            noise = absorb(noise, sum as u32);
            [x, y, z] = [
                fused,
                scramble(product),
                scramble(sum.wrapping_add(noise.into())),
            ]
            .map(near_one);
        }
        digest
    })
}

pub fn integers(seed: u64, steps: u32) -> u32 {
    over_lanes(seed, |first| {
        let mut x = first as u32;
        let mut y = (first >> 32) as u32;
        let mut noise = 0;
        let mut digest = 0;
        for done in 0..steps {
            let wide = u64::from(x) * u64::from(y);
            let shifted = x << (y & 31) | y >> (x & 31);
            let counted = (x ^ y).count_ones().wrapping_add(x.min(y));
            digest = absorb(absorb(absorb_wide(digest, wide), shifted), counted);
            noise = absorb(noise, (wide as u32).wrapping_add(done));
            x = noise.wrapping_add((wide >> 32) as u32);
            y = y.wrapping_sub(shifted) ^ counted ^ noise;
        }
        digest
    })
}

/// Each lane digests its neighbour's rows, which gives the same sum as each its own.
pub fn shared_memory(seed: u64, steps: u32) -> u32 {
    over_lanes(seed, |first| {
        let rows =
            (0..u64::from(steps)).flat_map(|pass| (0..SHARED_ROWS).map(move |row| (pass, row)));
        rows.fold(0, |digest, (pass, row)| {
            let low = scramble(first.wrapping_add(pass / 2 * SHARED_ROWS + row));
            let turn = (pass & 1).wrapping_neg();
            absorb_wide(absorb_wide(digest, low ^ turn), scramble(low) ^ turn)
        })
    })
}

pub fn atomics(seed: u64, steps: u32) -> u32 {
    let firsts = (0..LANES).map(|lane| mix(seed.wrapping_add(lane)));
    let values = firsts
        .flat_map(|first| (0..steps).map(move |step| scramble(first.wrapping_add(step.into()))));
    let cells = values.fold([0u32; 4], |[count, sum, parity, most], bits| {
        [
            count + 1,
            sum.wrapping_add(bits as u32),
            parity ^ (bits >> 32) as u32,
            most.max(bits as u32),
        ]
    });
    // The tickets count from 0 up, once in each memory.
    let tickets = cells[0].wrapping_mul(cells[0].wrapping_sub(1));
    let digest = cells
        .into_iter()
        .fold(0, |digest, cell| absorb(absorb(digest, cell), cell));
    tickets.wrapping_add(digest.wrapping_mul(LANES as u32 - 1))
}
