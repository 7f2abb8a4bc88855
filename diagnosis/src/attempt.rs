//! One task, with its observations folded to a summary.

use fleet_proto::ending::Kind;
use fleet_proto::ids::{DeviceId, Subject};
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::{
    AllReduceResult, Clue, Coverage, Ending, FarEnd, FlowResult, Health, Heated, Inventory,
    Miscompare, Miscompares, Port, Skipped, Spread, Tally, Task, TelemetryWindow, Test,
};

use crate::FinishedJob;
use crate::trace::Trace;

/// More than any sound agent sends for one task.
const MAX_ERROR_ROUNDS: usize = 64;

/// The `code_path` that a link's test reports when it copies from card to card.
const DIRECT_PATH: &str = "direct";

/// What calls for a retest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// A value that was read back or computed was wrong.
    WrongResults,
    /// No kernel finished for too long.
    Hung,
    /// A kernel or the driver faulted.
    Crashed,
}

/// The figures of one test of a link.
#[derive(Clone, Debug)]
pub struct LinkSummary {
    /// The card that made the copies, and the other one.
    pub ends: [DeviceId; 2],
    /// Whether the copies went from card to card, and not through the host.
    pub is_direct: Option<bool>,
    /// How many words were compared.
    pub checked: u64,
    /// How many of those were wrong.
    pub wrong: u64,
    /// How much was copied.
    pub bytes_moved: u64,
    /// How long that took, by the card's timers.
    pub busy_ns: u64,
}

/// One task, and a summary of what was observed in it.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    /// The task. For a link, its devices are both cards.
    pub task: Task,
    /// How much of the device was under test.
    pub coverage: Option<Coverage>,
    /// The end of heating, if it came to that.
    pub heated: Option<Heated>,
    /// Each test's totals, sorted by test. A map would take twice the room, which at 80,000 cards
    /// is 100 MiB.
    pub tallies: Vec<Tally>,
    /// The first rounds that went wrong.
    pub errors: Vec<Miscompares>,
    /// All telemetry windows, merged into one.
    pub telemetry: TelemetryWindow,
    /// The highest temperature of the newest window.
    pub latest_temperature_c: Option<i32>,
    /// The mean power of that window.
    pub latest_power_w: Option<u32>,
    /// The course of the readings, for a chart.
    pub trace: Trace,
    /// The first value of each of the device's counters.
    pub health_before: Option<Health>,
    /// The last value of each.
    pub health: Health,
    /// What a link's second card counted, if it counted errors.
    pub far_end: Option<Box<FarEnd>>,
    /// The node's InfiniBand ports after the task. They may be left out if they are as surveyed.
    pub ports: Vec<Port>,
    /// Its RoCE ports then.
    pub roce_ports: Vec<Port>,
    /// What the kernel logged of the device meanwhile.
    pub clues: Vec<Clue>,
    /// The tests that the node's software could not run.
    pub skipped: Vec<Skipped>,
    /// How it ended, once it has.
    pub ending: Option<Ending>,
    /// The tool failed in it, and a second try has taken its place.
    pub is_superseded: bool,
    /// For a trial on one node: how its job ended.
    pub job: Option<Box<FinishedJob>>,
    /// For one end of a flow: what it saw.
    pub flow_result: Option<Box<FlowResult>>,
    /// For one node's part of an all-reduce: what it saw.
    pub all_reduce_result: Option<Box<AllReduceResult>>,
}

impl Attempt {
    pub(crate) fn observe(&mut self, fact: &Fact, unix_ms: u64) {
        self.trace.observe(fact, unix_ms);
        match fact {
            Fact::Coverage(coverage) => self.coverage = Some(coverage.clone()),
            Fact::Heated(heated) => self.heated = Some(heated.clone()),
            Fact::Skipped(skipped) if !self.skips(skipped.test()) => {
                self.skipped.push(skipped.clone());
            }
            Fact::Tally(tally) => self.take_tally(*tally),
            Fact::Miscompares(errors) if self.errors.len() < MAX_ERROR_ROUNDS => {
                self.errors.push(errors.clone());
            }
            Fact::Telemetry(window) => {
                self.telemetry = merged(&self.telemetry, window);
                self.latest_temperature_c = window.temperature_c.map(|heat| heat.max as i32);
                self.latest_power_w = window.power_w.map(|power| power.mean as u32);
            }
            Fact::Health(health) => self.take_health(*health),
            Fact::FarEnd(rises) => self.far_end = Some(Box::new(*rises)),
            Fact::Ports(now) => {
                self.ports.clone_from(&now.ports);
                self.roce_ports = Port::of_roce(&now.roce_ports);
            }
            Fact::Clue(clue) if self.clues.len() < MAX_ERROR_ROUNDS => {
                self.clues.push(clue.clone());
            }
            Fact::FlowResult(result) => self.flow_result = Some(result.clone()),
            Fact::AllReduceResult(result) => {
                self.all_reduce_result = Some(Box::new(result.clone()));
            }
            Fact::Ending(ending) => self.ending = Some(ending.clone()),
            // The jobs of a step's members are judged together, once all have ended.
            Fact::JobEnd(end) if self.task.member.is_none() => {
                self.job = Some(Box::new(FinishedJob::new(end.clone())));
            }
            _ => {}
        }
    }

    /// Drops its readings of ports that are as the survey found them. The rules ask only how far
    /// their counters have risen since.
    pub(crate) fn drop_unchanged_ports(&mut self, surveyed: &Inventory) {
        if self.ports == surveyed.ports {
            self.ports = Vec::new();
        }
        if !self.roce_ports.is_empty() && self.roce_ports == surveyed.roce_ports() {
            self.roce_ports = Vec::new();
        }
    }

    /// A tally replaces the one before it of the same test.
    fn take_tally(&mut self, tally: Tally) {
        match self
            .tallies
            .binary_search_by_key(&tally.test(), Tally::test)
        {
            Ok(index) => self.tallies[index] = tally,
            Err(index) => {
                let planned = self.task.stress().map_or(0, |stress| stress.tests.len());
                self.tallies
                    .reserve_exact(planned.saturating_sub(self.tallies.len()));
                self.tallies.insert(index, tally);
            }
        }
    }

    /// A query that fails once must not lose a counter's rise, so each field keeps its first and
    /// its last value.
    fn take_health(&mut self, mut health: Health) {
        if self.health_before.is_none() {
            // This one is from before the load, when a link may be narrow and slow.
            health.pcie_width = None;
            health.pcie_generation = None;
        }
        self.health_before = Some(self.health_before.unwrap_or_default().or(health));
        health.pcie_generation = health.pcie_generation.max(self.health.pcie_generation);
        self.health = health.or(self.health);
    }

    /// What it is evidence of. A trial on several cards says nothing of one alone, so its subject
    /// is the node.
    pub fn subject(&self) -> Subject {
        match &self.task.devices[..] {
            [device] => Subject::Device(device.as_str().into()),
            [near, far] if self.is_of_link() => {
                Subject::Link([near.as_str().into(), far.as_str().into()])
            }
            _ => Subject::Node(self.task.node.as_str().into()),
        }
    }

    /// Whether the test was in the task, and the node's software could run it.
    pub fn has_test(&self, test: Test) -> bool {
        let is_planned = self
            .task
            .stress()
            .is_some_and(|stress| stress.tests.iter().any(|plan| plan.test() == test));
        is_planned && !self.skips(test)
    }

    fn skips(&self, test: Test) -> bool {
        self.skipped.iter().any(|skipped| skipped.test() == test)
    }

    /// How long it took, by its readings. A host has none, and is taken to have used its budget.
    pub fn seconds(&self) -> f64 {
        let window = &self.telemetry;
        let ms = match window.readings {
            0 => self.task.stress().map_or(0, |stress| stress.budget_ms),
            _ => window.end_unix_ms.saturating_sub(window.start_unix_ms),
        };
        ms as f64 / 1000.0
    }

    /// Whether the tool itself failed, for the first time, and left nothing to retest.
    pub fn wants_second_try(&self) -> bool {
        // A load on all cards together cannot be repeated by one of them alone.
        let may_repeat = self
            .task
            .stress()
            .is_some_and(|stress| !stress.second_try && stress.purpose() != Purpose::Together);
        may_repeat
            && self.ended(Kind::ToolFailed).is_some()
            && !self.is_superseded
            && self.trouble().is_none()
    }

    /// The totals of one test so far.
    pub fn tally(&self, test: Test) -> Option<&Tally> {
        self.tallies.iter().find(|tally| tally.test() == test)
    }

    /// The card under test. For a link, it is the one that makes the copies.
    pub fn gpu(&self) -> Option<&fleet_proto::Gpu> {
        self.task.stress()?.gpu.as_ref()
    }

    /// Why the device was loaded, or `None` for a survey or a trial.
    pub fn purpose(&self) -> Option<Purpose> {
        self.task.stress().map(|stress| stress.purpose())
    }

    /// Whether it was a flow or an all-reduce that checked some data.
    pub fn has_sent_traffic(&self) -> bool {
        let all_reduce = self.all_reduce_result.as_ref();
        self.flow_result.is_some() || all_reduce.is_some_and(|result| result.checked > 0)
    }

    /// Whether it tests the link between two cards.
    pub fn is_of_link(&self) -> bool {
        self.task
            .stress()
            .is_some_and(|stress| stress.peer.is_some())
    }

    /// Its figures, if it tests a link.
    pub fn link_summary(&self) -> Option<LinkSummary> {
        let Subject::Link(ends) = self.subject() else {
            return None;
        };
        let total = self.total();
        let coverage = self.coverage.as_ref();
        Some(LinkSummary {
            ends,
            is_direct: coverage.map(|coverage| coverage.code_path == DIRECT_PATH),
            checked: total.checked,
            wrong: total.wrong,
            bytes_moved: total.bytes_moved,
            busy_ns: total.busy_ns,
        })
    }

    /// How far a counter rose during it. One that went down was reset.
    pub fn rise(&self, counter: fn(&Health) -> Option<u64>) -> Option<u64> {
        Some(counter(&self.health)?.saturating_sub(counter(self.health_before.as_ref()?)?))
    }

    /// Its ending, if that is of this kind.
    pub fn ended(&self, kind: Kind) -> Option<&Ending> {
        self.ending.as_ref().filter(|ending| ending.kind() == kind)
    }

    /// The totals of all its tests together.
    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        for tally in &self.tallies {
            total.add(tally);
        }
        // Errors are sent at once, and tallies only now and then. A task that was cut off may have
        // errors that no tally counts.
        let reported = self.errors.iter().map(|errors| errors.total);
        total.wrong = total.wrong.max(reported.fold(0, u64::saturating_add));
        total.failed_rounds = total.failed_rounds.max(self.errors.len() as u64);
        total.rounds = total.rounds.max(total.failed_rounds);
        total
    }

    /// The wrong values that were kept, of all rounds.
    pub fn samples(&self) -> impl Iterator<Item = &Miscompare> {
        self.errors.iter().flat_map(|errors| &errors.samples)
    }

    /// What went wrong in it that a retest should try to repeat.
    pub fn trouble(&self) -> Option<Trouble> {
        match self.ending.as_ref().map(Ending::kind) {
            Some(Kind::WrongEverywhere) => None,
            _ if self.total().wrong > 0 => Some(Trouble::WrongResults),
            Some(Kind::Hung) => Some(Trouble::Hung),
            Some(Kind::Crashed) => Some(Trouble::Crashed),
            _ => None,
        }
    }

    /// Whether every test did its rounds, found nothing, and caught what was planted in it.
    /// A test that the node's software cannot run is excused, and is listed as not tested.
    pub fn is_clean(&self) -> bool {
        let proven = |plan: &fleet_proto::TestPlan| {
            self.tally(plan.test()).is_some_and(|tally| {
                tally.rounds >= plan.min_rounds.into()
                    && tally.checked > 0
                    && tally.planted > 0
                    && tally.planted_caught == tally.planted
            })
        };
        let Some(stress) = self.task.stress() else {
            return false;
        };
        let is_settled = |plan| proven(plan) || self.skips(plan.test());
        self.ended(Kind::Completed).is_some()
            && self.trouble().is_none()
            && stress.tests.iter().any(proven)
            && stress.tests.iter().all(is_settled)
    }
}

/// `share` is the part of all readings that `new` stands for.
fn blended(old: Option<Spread>, new: Option<Spread>, share: f32) -> Option<Spread> {
    let both = |(old, new): (Spread, Spread)| Spread {
        min: old.min.min(new.min),
        mean: old.mean + (new.mean - old.mean) * share,
        max: old.max.max(new.max),
    };
    old.zip(new).map(both).or(old).or(new)
}

/// One window that covers the readings of both.
fn merged(all: &TelemetryWindow, more: &TelemetryWindow) -> TelemetryWindow {
    let readings = all.readings.saturating_add(more.readings);
    let thermal_cap_readings = all
        .thermal_cap_readings
        .saturating_add(more.thermal_cap_readings);
    let share = |part: u32, whole: u32| part as f32 / whole.max(1) as f32;
    let spread = |field: fn(&TelemetryWindow) -> Option<Spread>| {
        blended(field(all), field(more), share(more.readings, readings))
    };
    TelemetryWindow {
        start_unix_ms: if all.readings == 0 {
            more.start_unix_ms
        } else {
            all.start_unix_ms
        },
        end_unix_ms: more.end_unix_ms,
        readings,
        thermal_cap_readings,
        thermal_cap_sm_clock_mhz: blended(
            all.thermal_cap_sm_clock_mhz,
            more.thermal_cap_sm_clock_mhz,
            share(more.thermal_cap_readings, thermal_cap_readings),
        ),
        temperature_c: spread(|window| window.temperature_c),
        power_w: spread(|window| window.power_w),
        sm_clock_mhz: spread(|window| window.sm_clock_mhz),
        memory_clock_mhz: spread(|window| window.memory_clock_mhz),
        fan_percent: spread(|window| window.fan_percent),
        used_mib: spread(|window| window.used_mib),
        throttle_reasons: all
            .throttle_reasons
            .into_iter()
            .chain(more.throttle_reasons)
            .reduce(|all, more| all | more),
        other_slowdown_readings: all
            .other_slowdown_readings
            .saturating_add(more.other_slowdown_readings),
        max_memory_temperature_c: all
            .max_memory_temperature_c
            .max(more.max_memory_temperature_c),
        min_margin_c: all.min_margin_c.into_iter().chain(more.min_margin_c).min(),
        power_brake_readings: all
            .power_brake_readings
            .saturating_add(more.power_brake_readings),
        thermal_slowdown_readings: all
            .thermal_slowdown_readings
            .saturating_add(more.thermal_slowdown_readings),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_that_cannot_be_read_at_the_start_or_the_end_keeps_its_rise() {
        let mut attempt = Attempt::default();
        for pcie_replays in [None, Some(10), Some(500), None] {
            attempt.observe(
                &Fact::Health(Health {
                    pcie_replays,
                    ..Health::default()
                }),
                0,
            );
        }
        assert_eq!(attempt.rise(|health| health.pcie_replays), Some(490));
    }

    #[test]
    fn windows_merge_by_their_number_of_readings() {
        let window = |readings, min, mean, max| TelemetryWindow {
            readings,
            power_w: Some(Spread { min, mean, max }),
            ..Default::default()
        };
        let windows = [
            window(10, 20.0, 100.0, 200.0),
            window(30, 90.0, 200.0, 250.0),
        ];
        let all = windows
            .iter()
            .fold(TelemetryWindow::default(), |all, more| merged(&all, more));
        assert_eq!(all, window(40, 20.0, 175.0, 250.0));
    }
}
