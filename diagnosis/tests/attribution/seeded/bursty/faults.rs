//! What ends a job before its own time: chance, crashes, outages and planted faults.

use std::ops::Range;

use fastrand::Rng;

use super::chance::Draw;
use super::job::{Allocation, Fate, Job, State};
use super::time::{DAY, END, HOUR, MINUTE, Period, Seconds};

/// How often a job fails for no lasting reason, for each hour on each of its nodes.
const FAILURES_A_NODE_HOUR: Range<f64> = 0.0005..0.005;
/// How often a sound node crashes. Large sites report 2 to 7 times in 1,000 days.
const CRASHES_A_NODE_DAY: Range<f64> = 0.001..0.008;
const REBOOT: Period = 10 * MINUTE..2 * HOUR;
/// The share of jobs that an outage ends. The others do not need what is down.
const OUTAGE_REACH: f64 = 0.92;
/// A running job meets an outage within this time.
const OUTAGE_LAG: Period = 1..5 * MINUTE;

/// What a planted fault does to a job.
#[derive(Clone, Copy)]
pub enum Symptom {
    /// This share of the jobs fail, at any point.
    Fails(f64),
    /// This share of the jobs hang until their time is up.
    Hangs(f64),
    /// Every job fails within seconds.
    KillsAtOnce,
    /// The node crashes, which is among its absences.
    Crashes,
}

/// A fault of one node, or of one of its cards.
pub struct PlantedFault {
    pub node: usize,
    pub card: Option<usize>,
    pub during: Period,
    pub symptom: Symptom,
}

/// A time for which a node is down.
#[derive(Clone)]
pub struct Absence {
    pub during: Period,
    /// How the jobs end that are on the node when it goes.
    pub state: State,
    /// The planted fault that brought it about.
    pub fault: Option<usize>,
}

/// How a run really ends.
pub struct Ending {
    pub fate: Fate,
    /// The planted fault that ended it.
    pub fault: Option<usize>,
}

impl Ending {
    /// Takes another ending, if that comes no later.
    fn consider(&mut self, fate: Fate, fault: Option<usize>) {
        if fate.after <= self.fate.after {
            *self = Self { fate, fault };
        }
    }
}

pub struct Faults {
    pub failures_a_node_hour: f64,
    pub planted: Vec<PlantedFault>,
    /// When something that all nodes need is down.
    pub shared_service_down: Option<Period>,
    /// Each node's, in the order of their starts.
    absences: Vec<Vec<Absence>>,
}

impl Faults {
    /// The troubles of a sound cluster, in which all nodes are alike.
    pub fn background(random: &mut Rng, nodes: usize) -> Self {
        let mut faults = Self {
            failures_a_node_hour: random.log_uniform(FAILURES_A_NODE_HOUR),
            planted: Vec::new(),
            shared_service_down: None,
            absences: vec![Vec::new(); nodes],
        };
        let crashes_a_day = random.log_uniform(CRASHES_A_NODE_DAY);
        for node in 0..nodes {
            faults.add_crashes(random, node, crashes_a_day, None);
        }
        faults
    }

    /// Makes a node crash at random moments of the six weeks.
    pub fn add_crashes(&mut self, random: &mut Rng, node: usize, a_day: f64, fault: Option<usize>) {
        let mean_uptime = DAY as f64 / a_day;
        let mut crash = random.wait(mean_uptime);
        while crash < END {
            let back = crash + random.mostly_short(REBOOT);
            let absence = Absence {
                during: crash..back,
                state: State::NodeFail,
                fault,
            };
            self.add_absence(node, absence);
            crash = back + random.wait(mean_uptime);
        }
    }

    pub fn add_absence(&mut self, node: usize, absence: Absence) {
        self.absences[node].push(absence);
        self.absences[node].sort_by_key(|absence| absence.during.start);
    }

    /// The first moment from this one on at which the node is up.
    pub fn up_from(&self, node: usize, mut moment: Seconds) -> Seconds {
        for absence in &self.absences[node] {
            if absence.during.contains(&moment) {
                moment = absence.during.end;
            }
        }
        moment
    }

    /// The first of all the things that would end this job in this place.
    pub fn ending(&self, random: &mut Rng, job: &Job, allocation: &Allocation) -> Ending {
        let mut ending = self.ending_by_planted_faults(random, job, allocation);

        let failures_an_hour = self.failures_a_node_hour * allocation.nodes.len() as f64;
        let bad_luck = random.wait(HOUR as f64 / failures_an_hour);
        ending.consider(Fate::fails(random, bad_luck), None);

        if let Some(outage) = &self.shared_service_down
            && allocation.start < outage.end
            && random.happens(OUTAGE_REACH)
        {
            let fate = if allocation.start < outage.start {
                let meets_it = outage.start + random.mostly_short(OUTAGE_LAG);
                Fate::fails(random, meets_it - allocation.start)
            } else {
                Fate::false_start(random)
            };
            ending.consider(fate, None);
        }

        for &node in &allocation.nodes {
            let mut absences = self.absences[node].iter();
            if let Some(next) = absences.find(|absence| absence.during.start > allocation.start) {
                let fate = Fate {
                    state: next.state,
                    after: next.during.start - allocation.start,
                };
                ending.consider(fate, next.fault);
            }
        }
        ending
    }

    fn ending_by_planted_faults(
        &self,
        random: &mut Rng,
        job: &Job,
        allocation: &Allocation,
    ) -> Ending {
        let mut ending = Ending {
            fate: job.own_fate,
            fault: None,
        };
        for (number, fault) in self.planted.iter().enumerate() {
            if !fault.touches(allocation) {
                continue;
            }
            let fate = match fault.symptom {
                Symptom::Fails(share) if random.happens(share) => {
                    let after = random.u64(1..=job.own_fate.after);
                    Fate::fails(random, after)
                }
                // Only a job that would have finished shows a hang.
                Symptom::Hangs(share)
                    if job.own_fate.state == State::Completed && random.happens(share) =>
                {
                    Fate::times_out(job.time_limit)
                }
                Symptom::KillsAtOnce => {
                    let mut fate = Fate::false_start(random);
                    fate.after = fate.after.min(job.own_fate.after);
                    fate
                }
                _ => continue,
            };
            ending = Ending {
                fate,
                fault: Some(number),
            };
        }
        ending
    }
}

impl PlantedFault {
    fn touches(&self, allocation: &Allocation) -> bool {
        self.during.contains(&allocation.start)
            && allocation.nodes.contains(&self.node)
            && self
                .card
                .is_none_or(|card| allocation.cards.contains(&card))
    }
}
