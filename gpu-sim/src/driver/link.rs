//! Copies within a card, over PCIe and between cards: their time, and their damage.
#![allow(unsafe_code, non_snake_case, reason = "the CUDA boundary")]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;

use fleet_proto::ratings;

use super::context::{
    Context, DEFAULT_STREAM, ILLEGAL_ADDRESS, INVALID_VALUE, UNKNOWN, lock, require,
};
use super::cuda::{card_at, current, give, retained};
use super::{Out, Status, export};
use crate::fault::{Chance, Kind};
use crate::node::CardSpec;

const PEER_ACCESS_UNSUPPORTED: u32 = 217;
/// Of a link's rating.
const PAYLOAD_SHARE: f64 = 0.85;

/// One end of a copy. `peer` is the other card, or nothing for the host.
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

fn seconds(bytes: usize, rated_gb_per_s: f64) -> f64 {
    bytes as f64 / (1e9 * PAYLOAD_SHARE * rated_gb_per_s)
}

fn over_pcie(card: &CardSpec, bytes: usize) -> f64 {
    seconds(
        bytes,
        ratings::pcie_gb_per_s(card.profile.pcie_generation, card.lanes()),
    )
}

fn read(context: &Context, from: u64, bytes: usize) -> Status<Vec<u8>> {
    require(bytes as u64 <= context.card.scaled_bytes(), ILLEGAL_ADDRESS)?;
    let mut data = vec![0; bytes];
    require(context.memory()?.read(from, &mut data), ILLEGAL_ADDRESS)?;
    Ok(data)
}

fn write(context: &Context, to: u64, data: &[u8]) -> Status {
    require(context.memory()?.write(to, data), ILLEGAL_ADDRESS)
}

/// The data are staged at once, and reach the card in their stream's order.
fn from_host(stream: usize, to: u64, from: *const u8, bytes: usize) -> Status {
    require(!from.is_null(), INVALID_VALUE)?;
    // SAFETY: the caller's buffer holds that many bytes.
    let mut data = unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec();
    current()?.queue_copy(
        stream,
        Box::new(move |context, _| {
            carry(context, None, &mut data)?;
            write(context, to, &data)?;
            Ok(over_pcie(&context.card, bytes))
        }),
    )
}

/// It returns once the data are there, as a copy to pageable memory does.
fn to_host(stream: usize, to: *mut u8, from: u64, bytes: usize) -> Status {
    require(!to.is_null(), INVALID_VALUE)?;
    let context = current()?;
    let (sender, arrived) = mpsc::channel();
    context.queue_copy(
        stream,
        Box::new(move |context, _| {
            let mut data = read(context, from, bytes)?;
            carry(context, None, &mut data)?;
            sender.send(data).ok();
            Ok(over_pcie(&context.card, bytes))
        }),
    )?;
    context.synchronize(stream)?;
    let data = arrived.try_recv().map_err(|_| UNKNOWN)?;
    // SAFETY: the caller's buffer holds that many bytes.
    unsafe { to.copy_from_nonoverlapping(data.as_ptr(), bytes) };
    Ok(())
}

fn between_cards(
    target: &Context,
    to: u64,
    source: &Context,
    from: u64,
    bytes: usize,
) -> Status<f64> {
    let direct = source.reaches.load(Relaxed) >> target.card.index & 1 == 1;
    let mut data = read(source, from, bytes)?;
    carry(source, Some(&target.card), &mut data)?;
    carry(target, Some(&source.card), &mut data)?;
    if direct && source.card.has(Kind::Iommu {}) {
        data.fill(0xFF);
    }
    write(target, to, &data)?;

    let source = &source.card;
    let target = &target.card;
    let speed = source.nvlink_speed().min(target.nvlink_speed());
    Ok(match source.nvlinks_up().min(target.nvlinks_up()) {
        links @ 1.. if direct => seconds(
            bytes,
            speed * ratings::nvlink_gb_per_s(source.model.target(), links),
        ),
        _ if direct => over_pcie(source, bytes).max(over_pcie(target, bytes)),
        _ => over_pcie(source, bytes) + over_pcie(target, bytes),
    })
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
        let own = current()?;
        let other = retained(other)?;
        require(flags == 0, INVALID_VALUE).and(require(can_reach(&own.card, &other.card), PEER_ACCESS_UNSUPPORTED))?;
        own.reaches.fetch_or(1 << other.card.index, Relaxed);
        Ok(())
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: usize) {
        from_host(stream, to, from, bytes)
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: usize) {
        to_host(stream, to, from, bytes)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) {
        current()?.queue_copy(stream, Box::new(move |context, silicon| {
            write(context, to, &read(context, from, bytes)?)?;
            Ok(silicon.moving_s(2 * bytes as u64))
        }))
    }

    fn cuMemcpyPeerAsync(to: u64, to_context: usize, from: u64, from_context: usize, bytes: usize, stream: usize) {
        let target = retained(to_context)?;
        let source = retained(from_context)?;
        current()?.queue_copy(stream, Box::new(move |_, _| between_cards(&target, to, &source, from, bytes)))
    }

    // Agents of the first release make these three.
    fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) {
        from_host(DEFAULT_STREAM, to, from, bytes)?;
        current()?.synchronize(DEFAULT_STREAM)
    }

    fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) {
        to_host(DEFAULT_STREAM, to, from, bytes)
    }

    fn cuMemcpyPeer(to: u64, to_context: usize, from: u64, from_context: usize, bytes: usize) {
        let target = retained(to_context)?;
        let source = retained(from_context)?;
        current()?.queue_copy(DEFAULT_STREAM, Box::new(move |_, _| between_cards(&target, to, &source, from, bytes)))?;
        current()?.synchronize(DEFAULT_STREAM)
    }
}
