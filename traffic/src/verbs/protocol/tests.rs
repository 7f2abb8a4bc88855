//! Both ends of the protocol, on two threads, over a model of a link.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread;

use fleet_proto::ending::Kind;

use super::*;
use crate::verbs::wire::{Event, Frame, Region};

const CAPACITY: usize = 4 * SMALLEST_BURST_WORDS;
const HOST: u64 = 0;
const GPU: u64 = 1;

/// What the link does to a burst.
#[derive(Clone, Copy, Default)]
enum Fate {
    #[default]
    Arrives,
    Damaged,
    /// It is acknowledged, but never reaches memory.
    Vanishes,
    Unanswered,
    /// Neither it nor anything after it arrives.
    CutsLink,
    /// The sender's adapter cannot read it.
    Unreadable,
}

#[derive(Default)]
struct Link {
    events: [VecDeque<Event>; 2],
    /// Each end's host memory and GPU memory.
    memory: [[Vec<u64>; 2]; 2],
    is_cut: bool,
    /// How many messages are lost before the first arrives.
    lost_at_first: usize,
    /// The fate of the first burst that this end sends from this memory.
    fate: Option<(usize, u64, Fate)>,
    bursts: usize,
}

fn unanswered(lane: Lane) -> Event {
    Event::Failed(lane, Fault::Unanswered("no retries are left".into()))
}

struct ModelWire<'a> {
    link: &'a Mutex<Link>,
    end: usize,
}

impl Wire for ModelWire<'_> {
    fn connect(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn send(&mut self, lane: Lane, frame: Frame) -> Result<(), Fault> {
        let mut link = self.link.lock().unwrap();
        if link.is_cut || link.lost_at_first > 0 {
            link.lost_at_first = link.lost_at_first.saturating_sub(1);
            link.events[self.end].push_back(unanswered(lane));
        } else {
            link.events[1 - self.end].push_back(Event::Received(frame));
            link.events[self.end].push_back(Event::Delivered(lane));
        }
        Ok(())
    }

    fn write(&mut self, from: Region, to: Target, words: usize) -> Result<(), Fault> {
        let mut link = self.link.lock().unwrap();
        link.bursts += 1;
        let is_meant = |&mut (end, memory, _): &mut _| end == self.end && memory == from.address;
        let fate = link.fate.take_if(is_meant).unwrap_or_default().2;
        let mut burst = link.memory[self.end][from.address as usize][..words].to_vec();
        let mut event = Event::Written;
        match fate {
            Fate::Arrives => {}
            Fate::Damaged => burst[5] ^= 0x11,
            Fate::Vanishes => burst.clear(),
            Fate::Unanswered => event = unanswered(Lane::Main),
            Fate::CutsLink => {
                link.is_cut = true;
                link.events[1 - self.end].push_back(unanswered(Lane::Main));
                event = unanswered(Lane::Main);
            }
            Fate::Unreadable => {
                let ending = Ending::new(Kind::ToolFailed, "a protection error");
                event = Event::Failed(Lane::Main, ending.into());
            }
        }
        link.memory[1 - self.end][to.address as usize][..burst.len()].copy_from_slice(&burst);
        link.events[self.end].push_back(event);
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Event>, Fault> {
        thread::yield_now();
        Ok(self.link.lock().unwrap().events[self.end].pop_front())
    }
}

struct ModelBuffer<'a> {
    link: &'a Mutex<Link>,
    end: usize,
    memory: u64,
    loaded: Vec<u64>,
}

impl Buffer for ModelBuffer<'_> {
    fn region(&self) -> Region {
        Region {
            address: self.memory,
            local_key: 0,
            remote_key: 0,
        }
    }

    fn capacity(&self) -> usize {
        CAPACITY
    }

    fn store(&mut self, words: usize, fill: &dyn Fn(&mut [u64])) -> Result<(), Ending> {
        fill(&mut self.link.lock().unwrap().memory[self.end][self.memory as usize][..words]);
        Ok(())
    }

    fn load(&mut self, words: usize) -> Result<&[u64], Ending> {
        self.loaded = self.link.lock().unwrap().memory[self.end][self.memory as usize].clone();
        Ok(&self.loaded[..words])
    }
}

/// Runs both ends, with a pass from GPU memory. It also gives the number of bursts.
fn run_both(
    mut link: Link,
    adjust: impl Fn(&mut Plan) + Sync,
) -> ([Result<FlowResult, Ending>; 2], usize) {
    link.memory.as_flattened_mut().fill(vec![0; CAPACITY]);
    let link = Mutex::new(link);
    let run_end = |end: usize| {
        let mut plan = Plan {
            is_first: end == 0,
            seed: 42,
            own_secret: Secret(end as u128),
            partners_secret: Secret(1 - end as u128),
            duration: Duration::from_millis(20),
            cap: Cap(None),
            limits: Limits::USUAL,
        };
        adjust(&mut plan);
        let link = &link;
        let [mut host, mut gpu] = [HOST, GPU].map(|memory| ModelBuffer {
            link,
            end,
            memory,
            loaded: Vec::new(),
        });
        let mut wire = ModelWire { link, end };
        run(&plan, &mut wire, &mut host, Some(&mut gpu), &|| {})
    };
    let results = thread::scope(|scope| {
        let second = scope.spawn(|| run_end(1));
        [run_end(0), second.join().unwrap()]
    });
    (results, link.into_inner().unwrap().bursts)
}

fn with_fate(sender: usize, memory: u64, fate: Fate) -> [Result<FlowResult, Ending>; 2] {
    let link = Link {
        fate: Some((sender, memory, fate)),
        ..Link::default()
    };
    run_both(link, |_| {}).0
}

fn assert_clean(transfer: &Option<Transfer>) {
    let transfer = transfer.as_ref().unwrap();
    assert!(transfer.bytes > 0 && transfer.ns > 0, "{transfer:?}");
    assert_eq!(transfer.checked * 8, transfer.bytes);
    assert_eq!(transfer.wrong, 0);
    assert_eq!((transfer.planted, transfer.planted_caught), (1, 1));
}

#[test]
fn a_sound_link_is_clean_both_ways_from_both_memories_although_one_end_is_late() {
    let link = Link {
        lost_at_first: 2,
        ..Link::default()
    };
    let results = run_both(link, |_| {}).0.map(Result::unwrap);
    for result in &results {
        assert_eq!(result.problem(), Problem::None);
        assert!(result.latency_ns > Some(0));
        assert_clean(&result.host_memory);
        assert_clean(&result.gpu_memory);
    }
}

#[test]
fn a_damaged_word_is_counted_by_the_end_that_received_it() {
    let [first, second] = with_fate(0, HOST, Fate::Damaged).map(Result::unwrap);
    assert_clean(&first.host_memory);
    let transfer = second.host_memory.unwrap();
    assert_eq!((transfer.wrong, transfer.planted_caught), (1, 1));
    let sample = transfer.samples[0];
    assert_eq!((sample.offset, sample.expected ^ sample.got), (40, 0x11));
}

#[test]
fn what_an_earlier_burst_left_in_the_buffer_does_not_pass_for_a_lost_one() {
    let [first, _] = with_fate(1, HOST, Fate::Vanishes).map(Result::unwrap);
    let transfer = first.host_memory.unwrap();
    assert_eq!(transfer.wrong, SMALLEST_BURST_WORDS as u64);
}

#[test]
fn a_link_that_carries_nothing_gives_no_answer() {
    let link = Link {
        is_cut: true,
        ..Link::default()
    };
    let (results, _) = run_both(link, |plan| {
        plan.limits.greeting = Duration::from_millis(50)
    });
    for result in results.map(Result::unwrap) {
        assert_eq!(result.problem(), Problem::NoAnswer);
        assert_eq!(result.host_memory, None);
    }
}

#[test]
fn an_end_that_does_not_know_the_secret_is_sent_no_data_and_can_send_none() {
    for stranger_is_first in [true, false] {
        let (results, bursts) = run_both(Link::default(), |plan| {
            if plan.is_first == stranger_is_first {
                plan.partners_secret = Secret(99);
                plan.limits.greeting = Duration::from_secs(1);
                plan.limits.message = Duration::from_millis(50);
            }
        });
        let honest = results[usize::from(stranger_is_first)].as_ref().unwrap();
        assert_eq!(honest.problem(), Problem::NoAnswer);
        assert_eq!(bursts, 0);
    }
}

#[test]
fn a_lost_first_burst_means_the_mtu_only_if_small_messages_still_arrive() {
    for sender in 0..2 {
        let problems = |fate| with_fate(sender, HOST, fate).map(|end| end.unwrap().problem());
        assert_eq!(problems(Fate::Unanswered), [Problem::OnlySmallPackets; 2]);
        assert_eq!(problems(Fate::CutsLink), [Problem::BrokeOff; 2]);
    }
}

#[test]
fn a_fault_of_this_node_is_an_ending_and_no_problem_of_the_link() {
    let [first, _] = with_fate(0, HOST, Fate::Unreadable);
    assert_eq!(first.unwrap_err().kind(), Kind::ToolFailed);
}

#[test]
fn a_failure_from_gpu_memory_leaves_the_result_from_host_memory_standing() {
    for fate in [Fate::Unanswered, Fate::Unreadable, Fate::CutsLink] {
        for sender in 0..2 {
            for result in with_fate(sender, GPU, fate).map(Result::unwrap) {
                assert_eq!(result.problem(), Problem::None);
                assert_clean(&result.host_memory);
                assert_eq!(result.gpu_memory.unwrap().bytes, 0);
                assert!(result.detail.starts_with("from GPU memory, "));
            }
        }
    }
    let [_, second] = with_fate(0, GPU, Fate::Damaged).map(Result::unwrap);
    assert_clean(&second.host_memory);
    assert_eq!(second.gpu_memory.unwrap().wrong, 1);
}

#[test]
fn a_cap_bounds_both_the_bytes_that_are_sent_and_the_speed_that_is_reported() {
    let (results, _) = run_both(Link::default(), |plan| plan.cap = Cap(8.try_into().ok()));
    for result in results.map(Result::unwrap) {
        // 8 Mbit/s is a byte in a microsecond, so a second burst begins just within the 20 ms.
        let transfer = result.host_memory.unwrap();
        assert!((1..=2 * 16_384).contains(&transfer.bytes), "{transfer:?}");
        assert!(transfer.ns >= 1000 * transfer.bytes, "{transfer:?}");
    }
}
