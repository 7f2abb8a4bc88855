//! The children that talk to NVML, called probes. The agent abandons one that hangs.

use std::convert::Infallible;
use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fleet_proto::ending::Kind;
use fleet_proto::probe_answer::Answer;
use fleet_proto::{Driver, DriverProbe, Ending, Gpu, ProbeAnswer, Reading, VisibleCards};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

use super::{Pipe, die, health, nvml};
use crate::guard;

/// How often a card is read while a task holds it.
const READING_INTERVAL: Duration = Duration::from_millis(100);
/// How often a card is read for the constant watch.
pub(crate) const WATCH_INTERVAL: Duration = Duration::from_secs(5);
/// Listing processes is slow, so only one reading in this many has the usage.
const READINGS_PER_USAGE: u64 = 3;
const READINGS_PER_HEALTH: u64 = 4;
/// How long a card may look busy before it counts as busy. A process that has just ended, our own
/// last worker above all, may be listed for a moment longer.
pub(crate) const SETTLING: Duration = Duration::from_secs(2);
/// A single failed query is not a failed card, so this many in a row are passed over.
const FAILURES_TOLERATED: u32 = 5;

/// What a card is read for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// The card is described, and then read often enough for the guard.
    Task,
    /// The card is read seldom, and its holders and Xids are reported.
    Watch,
}

/// The card that a probe is to read.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    /// Its number on the node, which is NVML's index unless some cards are hidden.
    pub index: u32,
    /// It is empty if it is not known yet.
    pub pci_address: &'a str,
}

impl Wanted<'_> {
    /// It goes by indexes, because a look-up by UUID fails when any card is lost.
    fn find(self, library: &Nvml) -> Result<Device<'_>, NvmlError> {
        let at_its_index = library.device_by_index(self.index);
        if self.pci_address.is_empty() {
            return at_its_index;
        }
        let is_wanted = |device: &Device<'_>| nvml::address_of(device) == self.pci_address;
        if at_its_index.as_ref().is_ok_and(is_wanted) {
            return at_its_index;
        }
        // Hidden cards only ever lower an index.
        let mut earlier = (0..self.index).filter_map(|index| library.device_by_index(index).ok());
        match (earlier.find(is_wanted), at_its_index) {
            (Some(device), _) => Ok(device),
            // A card that is lost may have a handle, and no address.
            (None, Ok(device)) => device.pci_info().and(Err(NvmlError::NotFound)),
            (None, Err(error)) => Err(error),
        }
    }
}

impl Pipe {
    fn answer(&mut self, answer: Answer) -> io::Result<()> {
        self.send(&ProbeAnswer {
            answer: Some(answer),
        })
    }

    fn answer_or_die(&mut self, answer: Answer) {
        if self.answer(answer).is_err() {
            die();
        }
    }

    /// Even a call that never returns must not keep this process alive beyond its agent.
    fn die_when_closed(&self) -> io::Result<()> {
        self.when_closed(|| die())
    }
}

/// Answers with the driver and the number of its cards, or with why it is of no use.
pub(super) fn describe_driver(mut pipe: Pipe) -> io::Result<()> {
    pipe.die_when_closed()?;
    let (mut driver, cards) = match working_driver() {
        Ok(found) => found,
        Err(error) => (nvml::unusable_driver(&error), 0),
    };
    driver.simulated = stress_kernels::gpu::driver_is_simulated();
    pipe.answer(Answer::Driver(DriverProbe {
        driver: Some(driver),
        cards,
    }))
}

/// The driver, and how many cards it has.
fn working_driver() -> Result<(Driver, u32), NvmlError> {
    let library = Nvml::init()?;
    let driver = Driver {
        version: library.sys_driver_version()?,
        cuda_version: library.sys_cuda_driver_version().unwrap_or(0) as u32,
        ..Driver::default()
    };
    Ok((driver, library.device_count()?))
}

/// Answers with the cards that CUDA shows this process, or with why CUDA does not start.
pub(super) fn list_visible_cards(mut pipe: Pipe) -> io::Result<()> {
    pipe.die_when_closed()?;
    pipe.answer(match stress_kernels::gpu::visible_uuids() {
        Ok(uuids) => Answer::Visible(VisibleCards { uuids }),
        Err(ending) => Answer::Ending(ending),
    })
}

/// Reads a card for as long as the agent listens, and at last says why it no longer can.
pub(super) fn read_card(mut pipe: Pipe, card: Wanted<'_>, purpose: Purpose) -> io::Result<()> {
    pipe.die_when_closed()?;
    let ending = match Nvml::init() {
        Ok(library) => {
            let Err(error) = match purpose {
                Purpose::Task => read_for_task(&mut pipe, &library, card),
                Purpose::Watch => read_for_watch(&mut pipe, &library, card),
            };
            nvml::ending(&error)
        }
        Err(error) => {
            let driver = nvml::unusable_driver(&error);
            Ending::new(Kind::Setup, driver.problem).with_remedy(driver.remedy)
        }
    };
    pipe.answer(Answer::Ending(ending))
}

fn read_for_task(
    pipe: &mut Pipe,
    library: &Nvml,
    card: Wanted<'_>,
) -> Result<Infallible, NvmlError> {
    let device = card.find(library)?;
    let mut gpu = nvml::describe(&device)?;
    gpu.index = card.index;
    if let Some(busy) = busy_once_settled(&gpu, &device) {
        gpu.obstacle = Some(busy);
    }
    pipe.answer_or_die(Answer::Gpu(gpu));

    let mut readings: u64 = 0;
    let mut failures = 0;
    loop {
        if let Some(mut reading) = read_tolerantly(&device, &mut failures)? {
            if readings.is_multiple_of(READINGS_PER_USAGE) {
                reading.usage = Some(nvml::usage(&device));
            }
            pipe.answer_or_die(Answer::Reading(reading));
            if readings.is_multiple_of(READINGS_PER_HEALTH) {
                pipe.answer_or_die(Answer::Health(health::read(&device)));
            }
            readings += 1;
        }
        sleep(READING_INTERVAL);
    }
}

/// Why the card is someone else's, if it goes on looking so for the whole time to settle.
fn busy_once_settled(gpu: &Gpu, device: &Device<'_>) -> Option<Ending> {
    let began = Instant::now();
    loop {
        let busy = guard::busy(gpu, &nvml::usage(device))?;
        if began.elapsed() >= SETTLING {
            return Some(busy);
        }
        sleep(READING_INTERVAL);
    }
}

/// Sends slow readings, the card's holders whenever they change, and its Xids.
fn read_for_watch(
    pipe: &mut Pipe,
    library: &Nvml,
    card: Wanted<'_>,
) -> Result<Infallible, NvmlError> {
    let device = card.find(library)?;
    let xid_events = subscribe_to_xids(library, &device);
    let mut last_holders = None;
    let mut failures = 0;
    loop {
        if let Some(mut reading) = read_tolerantly(&device, &mut failures)? {
            reading.usage = Some(nvml::usage(&device));
            pipe.answer_or_die(Answer::Reading(reading));
        }
        let holders = nvml::holders(&device);
        if last_holders.as_ref() != Some(&holders) {
            last_holders = Some(holders.clone());
            pipe.answer_or_die(Answer::Holders(holders));
        }

        let wait_began = Instant::now();
        let pause = match xid_events.as_ref().and_then(wait_for_xid) {
            Some(number) => {
                pipe.answer_or_die(Answer::Xid(number));
                READING_INTERVAL
            }
            None => WATCH_INTERVAL,
        };
        sleep(pause.saturating_sub(wait_began.elapsed()));
    }
}

fn subscribe_to_xids<'a>(library: &'a Nvml, device: &Device<'a>) -> Option<EventSet<'a>> {
    let events = library.create_event_set().ok()?;
    device
        .register_events(EventTypes::CRITICAL_XID_ERROR, events)
        .ok()
}

/// Waits for an Xid until the next reading is due, and gives its number.
fn wait_for_xid(events: &EventSet<'_>) -> Option<u32> {
    let event = events.wait(WATCH_INTERVAL.as_millis() as u32).ok()?;
    match event.event_data? {
        XidError::Value(number) => Some(number as u32),
        XidError::Unknown => None,
    }
}

/// Reads the card, or gives `None` for a failure that is passed over. `failures` counts those.
fn read_tolerantly(device: &Device<'_>, failures: &mut u32) -> Result<Option<Reading>, NvmlError> {
    match nvml::read(device) {
        Ok(reading) => {
            *failures = 0;
            Ok(Some(reading))
        }
        Err(lost @ NvmlError::GpuLost) => Err(lost),
        Err(error) if *failures == FAILURES_TOLERATED => Err(error),
        Err(_) => {
            *failures += 1;
            Ok(None)
        }
    }
}
