//! Copies within a card, over PCIe and between cards: their time, and their damage.
#![allow(unsafe_code, non_snake_case, reason = "the CUDA boundary")]

use std::sync::mpsc;

use fleet_proto::ratings;

use super::context::{Context, DEFAULT_STREAM, Job};
use super::cuda::{card_at, current, give, retained};
use super::cuda_error::{ILLEGAL_ADDRESS, INVALID_VALUE, PEER_ACCESS_UNSUPPORTED, UNKNOWN};
use super::{Out, Status, export, lock, require};
use crate::card::CardSpec;
use crate::fault::{Chance, Kind};

/// The share of a link's rating that carries data.
const PAYLOAD_SHARE: f64 = 0.85;
/// New host memory holds this, so that nothing can count on zeroes.
const GARBAGE: u64 = 0xA5A5_A5A5_A5A5_A5A5;

/// Lets the faults at one end of a copy damage it. `peer` is `None` for a copy with the host.
fn carry(context: &Context, peer: Option<&CardSpec>, bytes: &mut [u8]) -> Status {
    let temperature_c = context.temperature_c()?;
    let mut random = lock(&context.random).fork();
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

/// The time that so many bytes take over a link with that rating.
pub fn seconds(bytes: usize, rated_gb_per_s: f64) -> f64 {
    bytes as f64 / (1e9 * PAYLOAD_SHARE * rated_gb_per_s)
}

fn seconds_over_pcie(card: &CardSpec, bytes: usize) -> f64 {
    let rating = ratings::pcie_gb_per_s(card.profile.pcie_generation, card.lanes());
    seconds(bytes, rating)
}

/// A copy that is not direct goes through the host, over one card's link and then the other's.
pub fn seconds_between(source: &CardSpec, target: &CardSpec, is_direct: bool, bytes: usize) -> f64 {
    let nvlinks = source.nvlinks_up().min(target.nvlinks_up());
    if is_direct && nvlinks > 0 {
        let speed = source.nvlink_speed().min(target.nvlink_speed());
        let rating = ratings::nvlink_gb_per_s(source.model.target(), nvlinks);
        return seconds(bytes, speed * rating);
    }
    let out_s = seconds_over_pcie(source, bytes);
    let in_s = seconds_over_pcie(target, bytes);
    if is_direct {
        out_s.max(in_s)
    } else {
        out_s + in_s
    }
}

/// Reads from the card's memory, for a job that is running.
pub fn read(context: &Context, from: u64, bytes: usize) -> Status<Vec<u8>> {
    require(bytes as u64 <= context.card.scaled_bytes(), ILLEGAL_ADDRESS)?;
    let mut data = vec![0; bytes];
    require(context.memory()?.read(from, &mut data), ILLEGAL_ADDRESS)?;
    Ok(data)
}

/// Writes to the card's memory, for a job that is running.
pub fn write(context: &Context, to: u64, data: &[u8]) -> Status {
    require(context.memory()?.write(to, data), ILLEGAL_ADDRESS)
}

/// The data are staged at once, and reach the card in their stream's order.
fn from_host(stream: usize, to: u64, from: *const u8, bytes: usize) -> Status {
    require(!from.is_null(), INVALID_VALUE)?;
    // SAFETY: the caller's buffer holds that many bytes.
    let mut data = unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec();
    let copy: Job = Box::new(move |context, _| {
        carry(context, None, &mut data)?;
        write(context, to, &data)?;
        Ok(seconds_over_pcie(&context.card, bytes))
    });
    current()?.queue_copy(stream, copy)
}

/// It returns once the data are there, as a copy to pageable memory does.
fn to_host(stream: usize, to: *mut u8, from: u64, bytes: usize) -> Status {
    require(!to.is_null(), INVALID_VALUE)?;
    let context = current()?;
    let (sender, arrived) = mpsc::channel();
    let copy: Job = Box::new(move |context, _| {
        let mut data = read(context, from, bytes)?;
        carry(context, None, &mut data)?;
        sender.send(data).ok();
        Ok(seconds_over_pcie(&context.card, bytes))
    });
    context.queue_copy(stream, copy)?;
    context.synchronize(stream)?;
    let data = arrived.try_recv().map_err(|_| UNKNOWN)?;
    // SAFETY: the caller's buffer holds that many bytes.
    unsafe { to.copy_from_nonoverlapping(data.as_ptr(), bytes) };
    Ok(())
}

/// The job of a copy between the two contexts with these handles.
fn peer_copy(to: u64, target: usize, from: u64, source: usize, bytes: usize) -> Status<Job> {
    let target = retained(target)?;
    let source = retained(source)?;
    Ok(Box::new(move |_, _| {
        let is_direct = source.has_peer_access(&target.card);
        let mut data = read(&source, from, bytes)?;
        carry(&source, Some(&target.card), &mut data)?;
        carry(&target, Some(&source.card), &mut data)?;
        if is_direct && source.card.has(Kind::Iommu {}) {
            data.fill(0xFF);
        }
        write(&target, to, &data)?;
        Ok(seconds_between(
            &source.card,
            &target.card,
            is_direct,
            bytes,
        ))
    }))
}

/// Whether two cards can copy directly. GeForce cards lost that with Turing.
fn can_reach(own: &CardSpec, other: &CardSpec) -> bool {
    own.index != other.index
        && own.model.name() == other.model.name()
        && (!own.model.is_consumer() || own.model.target() < 75)
}

export! {
    fn cuMemHostAlloc(start: Out<'_, *mut u64>, bytes: usize, flags: u32) {
        require(bytes > 0 && flags == 0, INVALID_VALUE)?;
        current()?;
        give(start, vec![GARBAGE; bytes.div_ceil(8)].leak().as_mut_ptr())
    }

    fn cuDeviceCanAccessPeer(can: Out<'_, i32>, own: i32, other: i32) {
        give(can, can_reach(card_at(own)?, card_at(other)?).into())
    }

    fn cuCtxEnablePeerAccess(other: usize, flags: u32) {
        let own = current()?;
        let other = retained(other)?;
        require(flags == 0, INVALID_VALUE)?;
        require(can_reach(&own.card, &other.card), PEER_ACCESS_UNSUPPORTED)?;
        own.enable_peer_access(&other.card);
        Ok(())
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: usize) {
        from_host(stream, to, from, bytes)
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: usize) {
        to_host(stream, to, from, bytes)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) {
        let copy: Job = Box::new(move |context, silicon| {
            write(context, to, &read(context, from, bytes)?)?;
            Ok(silicon.moving_s(2 * bytes as u64))
        });
        current()?.queue_copy(stream, copy)
    }

    fn cuMemcpyPeerAsync(
        to: u64, to_context: usize,
        from: u64, from_context: usize,
        bytes: usize,
        stream: usize,
    ) {
        let copy = peer_copy(to, to_context, from, from_context, bytes)?;
        current()?.queue_copy(stream, copy)
    }

    // Only agents of the first release make the remaining three calls.
    fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) {
        from_host(DEFAULT_STREAM, to, from, bytes)?;
        current()?.synchronize(DEFAULT_STREAM)
    }

    fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) {
        to_host(DEFAULT_STREAM, to, from, bytes)
    }

    fn cuMemcpyPeer(to: u64, to_context: usize, from: u64, from_context: usize, bytes: usize) {
        let copy = peer_copy(to, to_context, from, from_context, bytes)?;
        current()?.queue_copy(DEFAULT_STREAM, copy)?;
        current()?.synchronize(DEFAULT_STREAM)
    }
}
