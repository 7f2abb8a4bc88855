//! Copies over PCIe and between cards: their time, and their damage.
#![allow(unsafe_code, non_snake_case, reason = "the CUDA boundary")]

use std::sync::atomic::Ordering::Relaxed;

use super::context::{Context, INVALID_VALUE, lock, require};
use super::cuda::{card_at, current, give, retained};
use super::{Out, Status, export};
use crate::fault::{Chance, Kind};
use crate::node::CardSpec;

const PEER_ACCESS_UNSUPPORTED: u32 = 217;
const BYTES_A_LANE_SECOND: f64 = 0.8e9;
const BYTES_AN_NVLINK_SECOND: f64 = 22e9;

/// One end of a copy. `peer` is the other card, or nothing for the host.
fn carry(context: &Context, peer: Option<&CardSpec>, bytes: &mut [u8]) -> Status {
    let (temperature_c, mut random) = (context.temperature_c()?, lock(&context.random));
    for fault in context.card.acting(temperature_c) {
        if let Kind::CopyCorruption { rate, peer: with } = fault
            && with == peer.map(|card| card.index)
        {
            let mut chance = Chance::new(rate, &mut random);
            for word in bytes.chunks_mut(8) {
                if chance.fires(&mut random) {
                    word[random.usize(..word.len())] ^= 1 << random.u8(..8);
                }
            }
        }
    }
    Ok(())
}

fn over_pcie(card: &CardSpec, bytes: usize) -> f64 {
    bytes as f64 / (BYTES_A_LANE_SECOND * f64::from(card.lanes()))
}

pub fn from_host(context: &Context, to: u64, from: &[u8]) -> Status {
    let mut bytes = from.to_vec();
    carry(context, None, &mut bytes)?;
    require(context.settled_memory()?.write(to, &bytes), INVALID_VALUE)?;
    context.spend(over_pcie(&context.card, bytes.len()))
}

pub fn to_host(context: &Context, to: &mut [u8], from: u64) -> Status {
    require(context.settled_memory()?.read(from, to), INVALID_VALUE)?;
    carry(context, None, to)?;
    context.spend(over_pcie(&context.card, to.len()))
}

/// GeForce cards lost direct copies with Turing.
fn can_reach(own: &CardSpec, other: &CardSpec) -> bool {
    own.index != other.index
        && own.model.name() == other.model.name()
        && (!own.model.is_consumer() || own.model.target() < 75)
}

export! {
    fn cuMemHostAlloc(start: Out<'_, *mut u64>, bytes: usize, flags: u32) {
        require(bytes > 0 && flags == 0, INVALID_VALUE).and(current())?;
        give(start, vec![0xA5A5_A5A5_A5A5_A5A5; bytes.div_ceil(8)].leak().as_mut_ptr())
    }

    fn cuDeviceCanAccessPeer(can: Out<'_, i32>, own: i32, other: i32) {
        give(can, can_reach(card_at(own)?, card_at(other)?).into())
    }

    fn cuCtxEnablePeerAccess(other: usize, flags: u32) {
        let (own, other) = (current()?, retained(other)?);
        require(flags == 0, INVALID_VALUE).and(require(can_reach(&own.card, &other.card), PEER_ACCESS_UNSUPPORTED))?;
        own.reaches.fetch_or(1 << other.card.index, Relaxed);
        Ok(())
    }

    fn cuMemcpyPeer(to: u64, to_context: usize, from: u64, from_context: usize, bytes: usize) {
        let (target, source) = (retained(to_context)?, retained(from_context)?);
        require(bytes as u64 <= source.card.scaled_bytes(), INVALID_VALUE)?;
        let (mut data, direct) = (vec![0; bytes], source.reaches.load(Relaxed) >> target.card.index & 1 == 1);
        require(source.settled_memory()?.read(from, &mut data), INVALID_VALUE)?;
        carry(&source, Some(&target.card), &mut data).and(carry(&target, Some(&source.card), &mut data))?;
        if direct && source.card.has(Kind::Iommu {}) {
            data.fill(0xFF);
        }
        require(target.settled_memory()?.write(to, &data), INVALID_VALUE)?;
        current()?.spend(match source.card.model.nvlinks() {
            links @ 1.. if direct => bytes as f64 / (BYTES_AN_NVLINK_SECOND * f64::from(links)),
            _ if direct => over_pcie(&source.card, bytes).max(over_pcie(&target.card, bytes)),
            _ => over_pcie(&source.card, bytes) + over_pcie(&target.card, bytes),
        })
    }
}
