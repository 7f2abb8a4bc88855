//! A checked all-reduce through NCCL, with one rank for each of the worker's GPUs.
//!
//! The members of the step meet to agree on NCCL's id and on the size of the buffer. Each rank then
//! runs on a thread of its own, while the main thread watches them all.

mod library;
mod rank;
mod settings;
mod sums;
mod watch;

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{AllReduce, AllReduceResult, Ending, Gpu};
use stress_kernels::gpu::Card;

use self::library::{Nccl, NcclError, UniqueId};
use self::rank::{Agreement, Rank, SharedComm};
use self::watch::{News, Patience, Watch};
use crate::Rendezvous;

/// NCCL comes near its full speed at this size.
const LARGEST_BUFFER: u64 = 1 << 30;
const SMALLEST_BUFFER: u64 = 4 << 10;
/// Each of a rank's two buffers takes at most the card's free memory divided by this. NCCL needs
/// some of the rest.
const FREE_MEMORY_DIVISOR: u64 = 8;

/// Why an all-reduce stopped early.
enum Failure {
    /// That is a result of the test.
    Nccl(NcclError),
    /// This node could not do its part.
    Node(Ending),
}

impl From<NcclError> for Failure {
    fn from(error: NcclError) -> Self {
        Self::Nccl(error)
    }
}

impl From<Ending> for Failure {
    fn from(ending: Ending) -> Self {
        Self::Node(ending)
    }
}

/// Does this node's part of an all-reduce. A missing library and an error of NCCL are results.
pub(crate) fn run(
    work: &AllReduce,
    gpus: &[Gpu],
    seed: u64,
    agent: &dyn Rendezvous,
) -> Result<AllReduceResult, Ending> {
    let mut result = AllReduceResult::default();
    // NCCL registers its buffers with the adapters, and opens many sockets for each rank.
    fleet_platform::rdma::raise_locked_memory_limit();
    fleet_platform::this_process::raise_open_file_limit();
    settings::apply(work.nodes.len());
    let outcome = match Nccl::load() {
        Ok(nccl) => take_part(nccl, work, gpus, seed, agent, &mut result),
        Err(reason) => {
            result.unavailable = reason;
            Ok(())
        }
    };
    match outcome {
        Ok(()) => {}
        Err(Failure::Nccl(error)) => {
            result.error = Some(error.code);
            result.detail = error.detail;
        }
        Err(Failure::Node(ending)) => {
            agent.observe(Fact::AllReduceResult(result));
            return Err(ending);
        }
    }
    Ok(result)
}

fn take_part(
    nccl: Nccl,
    work: &AllReduce,
    gpus: &[Gpu],
    seed: u64,
    agent: &dyn Rendezvous,
    result: &mut AllReduceResult,
) -> Result<(), Failure> {
    result.version = nccl.version()?;
    let mut cards = Vec::new();
    let mut bytes = LARGEST_BUFFER;
    for gpu in gpus {
        let (card, room) = open(gpu).map_err(|ending| about_card(gpu.index, ending))?;
        cards.push(card);
        bytes = bytes.min(room);
        agent.alive();
    }

    let id = (work.first_rank == 0).then(|| nccl.unique_id());
    let offers = agent.meet(offer(bytes, id.transpose()?));
    let (bytes, id) = agree(&offers).ok_or_else(|| {
        let detail = "the nodes of the all-reduce did not understand each other";
        Ending::new(Kind::ToolFailed, detail)
    })?;
    result.bytes = bytes;
    let agreement = Agreement {
        id,
        ranks: work.ranks,
        bytes,
        seed,
        duration: Duration::from_millis(work.duration_ms),
    };

    let mut ranks = Vec::new();
    for ((number, card), gpu) in (work.first_rank..).zip(cards).zip(gpus) {
        let rank = Rank::new(card, number, agreement);
        ranks.push(rank.map_err(|ending| about_card(gpu.index, ending))?);
    }
    let (sender, news) = mpsc::channel();
    let mut comms = Vec::new();
    for (rank, gpu) in ranks.into_iter().zip(gpus) {
        comms.push(start(nccl, rank, gpu.index, sender.clone())?);
    }
    drop(sender);
    let watch = Watch {
        ranks: comms.len(),
        news,
        check_async_errors: &|| comms.iter().try_for_each(SharedComm::check_async_error),
        patience: Patience::USUAL,
        agent,
    };
    watch.follow(result)
}

/// Opens a card, and gives the largest buffer that it has room for.
fn open(gpu: &Gpu) -> Result<(Card<'static>, u64), Ending> {
    let card = Card::open(&gpu.uuid, || {})?;
    let bytes = buffer_bytes(card.memory_info()?.free_bytes)
        .ok_or_else(|| Ending::new(Kind::Busy, "too little of the card's memory is free"))?;
    Ok((card, bytes))
}

/// It is a power of two, so that like cards get the same size and their speeds can be compared.
fn buffer_bytes(free_bytes: u64) -> Option<u64> {
    let room = (free_bytes / FREE_MEMORY_DIVISOR).min(LARGEST_BUFFER);
    (room >= SMALLEST_BUFFER).then(|| 1 << room.ilog2())
}

fn about_card(index: u32, ending: Ending) -> Ending {
    Ending {
        detail: format!("gpu{index}: {}", ending.detail),
        ..ending
    }
}

/// What a member tells the others: its largest buffer and, if it is the first, NCCL's id.
fn offer(bytes: u64, id: Option<UniqueId>) -> String {
    format!("{bytes}:{}", id.map(UniqueId::to_hex).unwrap_or_default())
}

/// The size that suits every member, and the first one's id.
fn agree(offers: &[String]) -> Option<(u64, UniqueId)> {
    let mut smallest = LARGEST_BUFFER;
    for offer in offers {
        let (bytes, _id) = offer.split_once(':')?;
        smallest = smallest.min(bytes.parse().ok()?);
    }
    let (_bytes, id) = offers.first()?.split_once(':')?;
    let is_usable = smallest >= SMALLEST_BUFFER && smallest.is_power_of_two();
    is_usable.then_some((smallest, UniqueId::from_hex(id)?))
}

/// Runs a rank on a thread that no one waits for, since it may never end.
fn start(nccl: Nccl, rank: Rank, index: u32, news: Sender<News>) -> Result<SharedComm, Ending> {
    let comm = SharedComm::default();
    let comm_of_thread = comm.clone();
    let body = move || {
        let failure = match rank.run(nccl, &comm_of_thread, &news) {
            Ok(()) => return,
            Err(Failure::Node(ending)) => about_card(index, ending).into(),
            Err(of_nccl) => of_nccl,
        };
        news.send(News::Failed(failure)).ok();
    };
    std::thread::Builder::new().spawn(body).map_err(|error| {
        Ending::new(Kind::ToolFailed, format!("cannot start a thread: {error}"))
    })?;
    Ok(comm)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_buffer_follows_the_free_memory() {
        assert_eq!(buffer_bytes(80 << 30), Some(1 << 30));
        assert_eq!(buffer_bytes(10_800 << 20), Some(1 << 30));
        assert_eq!(buffer_bytes(3 << 30), Some(256 << 20));
        assert_eq!(buffer_bytes(1000), None);
    }

    #[test]
    fn members_agree_on_the_smallest_buffer_and_the_first_id() {
        let id = UniqueId(std::array::from_fn(|place| 2 * place as u8));
        let first = offer(LARGEST_BUFFER, Some(id));
        assert!(first.len() <= 512);
        let offers = [first.clone(), offer(1 << 20, None), offer(1 << 25, None)];
        assert_eq!(agree(&offers), Some((1 << 20, id)));
        assert_eq!(agree(&offers[1..]), None);
        assert_eq!(agree(&[first.clone(), offer(0, None)]), None);
        assert_eq!(agree(&[first, offer(5000, None)]), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn a_damaged_id_is_refused(id in "[0-9a-f]{0,255}|[0-9a-f]{254}[+é-ü]|.{0,100}") {
            prop_assert_eq!(agree(&[format!("4096:{id}")]), None);
        }
    }
}
