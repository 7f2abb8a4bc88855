//! The children that talk to NVML. The agent abandons one that hangs.

use std::io;
use std::time::{Duration, Instant};

use fleet_proto::probe_answer::Answer;
use fleet_proto::{Driver, DriverProbe, Ending, ProbeAnswer, Reading, VisibleCards, ending};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;

use super::{Pipe, nvml};
use crate::guard;

const READING_INTERVAL: Duration = Duration::from_millis(100);
/// Listing processes is slow, so only every few readings have it.
const READINGS_A_USAGE: u64 = 3;
const READINGS_A_HEALTH: u64 = 4;
/// A process that has just ended, our own last worker above all, may be listed for a moment longer.
pub(crate) const SETTLING: Duration = Duration::from_secs(2);
/// A single failed query is not a failed card.
const FAILURES_TOLERATED: u32 = 5;
pub(crate) const STANDING_INTERVAL: Duration = Duration::from_secs(5);

impl Pipe {
    fn answer(&mut self, answer: Answer) -> io::Result<()> {
        self.send(&ProbeAnswer {
            answer: Some(answer),
        })
    }

    /// Even a call that never returns must not keep this process beyond its agent.
    fn die_when_closed(&self) -> io::Result<()> {
        let mut watched = self.try_clone()?;
        let watch = move || {
            watched.receive::<()>().ok();
            super::die()
        };
        std::thread::Builder::new().spawn(watch).map(drop)
    }
}

pub fn driver(mut pipe: Pipe) -> io::Result<()> {
    pipe.die_when_closed()?;
    let working = Nvml::init().and_then(|nvml| {
        let version = nvml.sys_driver_version()?;
        let cuda_version = nvml.sys_cuda_driver_version().unwrap_or(0) as u32;
        Ok((
            Driver {
                version,
                cuda_version,
                ..Driver::default()
            },
            nvml.device_count()?,
        ))
    });
    let (mut driver, cards) = working.unwrap_or_else(|error| (nvml::unusable_driver(&error), 0));
    driver.simulated = stress_kernels::gpu::driver_is_simulated();
    pipe.answer(Answer::Driver(DriverProbe {
        driver: Some(driver),
        cards,
    }))
}

pub fn visible(mut pipe: Pipe) -> io::Result<()> {
    pipe.die_when_closed()?;
    pipe.answer(
        stress_kernels::gpu::visible_uuids().map_or_else(Answer::Ending, |uuids| {
            Answer::Visible(VisibleCards { uuids })
        }),
    )
}

/// Describes the card, and then reads it for as long as anyone listens.
/// Not by UUID: that look-up answers "lost" when any card of the box is.
pub fn card(mut pipe: Pipe, index: u32, standing: bool) -> io::Result<()> {
    pipe.die_when_closed()?;
    let ending = match Nvml::init() {
        Ok(nvml) if standing => {
            nvml::ending(&stand_watch(&mut pipe, &nvml, index).unwrap_or_else(|error| error))
        }
        Ok(nvml) => nvml::ending(&watch(&mut pipe, &nvml, index)),
        Err(error) => {
            let Driver {
                problem, remedy, ..
            } = nvml::unusable_driver(&error);
            Ending::new(ending::Kind::Setup, problem).with_remedy(remedy)
        }
    };
    pipe.answer(Answer::Ending(ending))
}

/// Returns only with the error that ended the readings.
fn watch(pipe: &mut Pipe, nvml: &Nvml, index: u32) -> NvmlError {
    let mut send = |answer| pipe.answer(answer).unwrap_or_else(|_| super::die());
    let (mut gpu, device) = match nvml
        .device_by_index(index)
        .and_then(|device| Ok((nvml::describe(&device)?, device)))
    {
        Ok(found) => found,
        Err(error) => return error,
    };
    let began = Instant::now();
    let busy = loop {
        match guard::busy(&gpu, &nvml::usage(&device)) {
            Some(_) if began.elapsed() < SETTLING => std::thread::sleep(READING_INTERVAL),
            settled => break settled,
        }
    };
    gpu.index = index;
    gpu.obstacle = busy.or(gpu.obstacle);
    send(Answer::Gpu(gpu));

    let mut readings = 0u64;
    let mut failures = 0;
    loop {
        match nvml::read(&device) {
            Ok(reading) => {
                let usage = readings
                    .is_multiple_of(READINGS_A_USAGE)
                    .then(|| nvml::usage(&device));
                send(Answer::Reading(Reading { usage, ..reading }));
                if readings.is_multiple_of(READINGS_A_HEALTH) {
                    send(Answer::Health(super::health::read(&device)));
                }
                readings = readings + 1;
                failures = 0;
            }
            Err(error) if failures == FAILURES_TOLERATED || matches!(error, NvmlError::GpuLost) => {
                return error;
            }
            Err(_) => failures += 1,
        }
        std::thread::sleep(READING_INTERVAL);
    }
}

/// The constant watch's slow readings, the card's holders whenever they change, and its Xids.
fn stand_watch(pipe: &mut Pipe, nvml: &Nvml, index: u32) -> Result<NvmlError, NvmlError> {
    let mut send = |answer| pipe.answer(answer).unwrap_or_else(|_| super::die());
    let device = nvml.device_by_index(index)?;
    let mut holders = None;
    let mut failures = 0;
    let events = nvml.create_event_set().ok().and_then(|set| {
        device
            .register_events(EventTypes::CRITICAL_XID_ERROR, set)
            .ok()
    });
    loop {
        match nvml::read(&device) {
            Ok(reading) => {
                failures = 0;
                send(Answer::Reading(Reading {
                    usage: Some(nvml::usage(&device)),
                    ..reading
                }));
            }
            Err(error) if failures == FAILURES_TOLERATED || matches!(error, NvmlError::GpuLost) => {
                return Ok(error);
            }
            Err(_) => failures += 1,
        }
        let now = nvml::holders(&device);
        if holders.replace(now.clone()).as_ref() != Some(&now) {
            send(Answer::Holders(now));
        }
        let began = Instant::now();
        let wait_ms = STANDING_INTERVAL.as_millis() as u32;
        let mut pause = STANDING_INTERVAL;
        if let Some(XidError::Value(number)) = events
            .as_ref()
            .and_then(|set| set.wait(wait_ms).ok()?.event_data)
        {
            send(Answer::Xid(number as u32));
            pause = READING_INTERVAL;
        }
        std::thread::sleep(pause.saturating_sub(began.elapsed()));
    }
}
