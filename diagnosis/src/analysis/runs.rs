//! What is known of each run besides its marks: when it ran, whose it was, and how large.

use fleet_proto::ids;
use fleet_proto::outcome::{Ending, Result as RunResult};
use foldhash::HashMap;

use super::bursts;
use super::clock::Clock;
use super::details::Details;
use crate::attribution::{Mark, Table};
use crate::times;

/// A length of time, or a time since 1970.
pub(super) type Seconds = u32;

pub(super) const MINUTE: Seconds = 60;
pub(super) const HOUR: Seconds = 60 * MINUTE;
pub(super) const DAY: Seconds = 24 * HOUR;

/// One run.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) result: RunResult,
    pub(super) ending: Ending,
    /// What the tasks of one array share, and the attempts of one requeued job. 0 if nothing.
    pub(super) submission: u64,
    /// When it ended, or when it started if only that is known.
    pub(super) time: Option<Seconds>,
    /// Whether that time is its end.
    pub(super) has_end: bool,
    pub(super) length: Option<Seconds>,
    /// `None` also if all runs are of one user, who then sets no run apart.
    pub(super) user: Option<Mark>,
    /// `None` also if all runs are of one job.
    pub(super) job: Option<Mark>,
    /// Its first node, or its first card if the table has only one node. What is expected of a run
    /// is learned from the runs with other homes.
    pub(super) home: Mark,
    pub(super) gpus: Option<u32>,
    /// How many nodes it had.
    pub(super) nodes: u32,
}

impl Run {
    /// Whether it failed, in whatever way.
    pub(super) fn failed(&self) -> bool {
        self.result > RunResult::Pass
    }

    /// Whether it passed or failed, and was not cut short.
    pub(super) fn is_finished(&self) -> bool {
        self.result != RunResult::NoEvidence
    }

    /// Whether a node went down under it at a known time. Without the time, one crash that ended
    /// several runs cannot be told from several crashes, and it counts as any other failure does.
    pub(super) fn crashed(&self) -> bool {
        self.ending == Ending::NodeFail && self.time.is_some()
    }

    /// When it started, or its only known time.
    pub(super) fn start(&self) -> Option<Seconds> {
        Some(self.time?.saturating_sub(self.length.unwrap_or(0)))
    }

    /// Whose work it is: its user's, or for want of a user, its job's.
    pub(super) fn owner(&self) -> Option<Mark> {
        self.user.or(self.job)
    }

    pub(super) fn gpu_hours(&self) -> Option<f64> {
        Some(f64::from(self.gpus?) * hours(self.length?))
    }
}

pub(super) fn hours(seconds: Seconds) -> f64 {
    f64::from(seconds) / f64::from(HOUR)
}

/// A time as the report gives it.
pub(super) fn timestamp(time: Seconds) -> String {
    crate::timestamp(1000 * u64::from(time))
}

/// A time as a sentence gives it.
pub(super) fn in_words(time: Seconds) -> String {
    times::moment(time.into()) + times::zone(time.into())
}

/// All runs of a table, under the numbers that they have there.
pub(super) struct Runs<'a> {
    pub(super) table: &'a Table,
    all: Vec<Run>,
    /// The runs from the earliest to the latest, in an order that the file's own does not affect.
    pub(super) in_order: Vec<u32>,
    /// The runs of each node and card in that order, by its mark less the first node's.
    by_place: Vec<Vec<u32>>,
    /// The node that went down under a run, where the scheduler names it.
    pub(super) failed_nodes: HashMap<u32, Mark>,
    /// Each of these holds if it does for most runs.
    pub(super) has_times: bool,
    pub(super) has_lengths: bool,
    pub(super) has_users: bool,
    pub(super) clock: Clock,
    /// Whether failures come in bursts, in a table that lacks users, times or lengths.
    pub(super) hides_bursts: bool,
}

impl<'a> Runs<'a> {
    /// Takes the table's first runs, as many as there are details for.
    pub(super) fn new(table: &'a Table, details: Details) -> Self {
        let read = |number| read_run(table, number, &details);
        let mut all: Vec<Run> = (0..details.of_runs.len() as u32).map(read).collect();
        forget_lone_submissions(&mut all);
        let clock = Clock::of(&all);
        clock.forget_what_misleads(&mut all);
        let in_order = order(table, &all);

        let places = table.hardware();
        let mut by_place = vec![Vec::new(); places.len()];
        for &run in &in_order {
            for &place in table.marks_in(run, &places) {
                by_place[(place - places.start) as usize].push(run);
            }
        }
        let mut failed_nodes = HashMap::default();
        for (run, name) in &details.failed_nodes {
            failed_nodes.extend(table.node_named(name).map(|node| (*run, node)));
        }
        let holds_for_most =
            |holds: fn(&Run) -> bool| 2 * all.iter().filter(|run| holds(run)).count() > all.len();
        let mut runs = Self {
            hides_bursts: false,
            clock,
            has_times: holds_for_most(|run| run.time.is_some()),
            has_lengths: holds_for_most(|run| run.length.is_some()),
            has_users: holds_for_most(|run| run.user.is_some()),
            table,
            all,
            in_order,
            by_place,
            failed_nodes,
        };
        let has_all = runs.has_times && runs.has_users && runs.has_lengths;
        runs.hides_bursts = !has_all && bursts::are_everywhere(&runs);
        runs
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn get(&self, run: u32) -> &Run {
        &self.all[run as usize]
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Run> {
        self.all.iter()
    }

    /// The runs of a node or a card, the earliest first.
    pub(super) fn on(&self, place: Mark) -> &[u32] {
        &self.by_place[(place - self.table.hardware().start) as usize]
    }

    /// Whether a run used that node or card.
    pub(super) fn used(&self, run: u32, place: Mark) -> bool {
        self.table.marks_of(run).binary_search(&place).is_ok()
    }

    pub(super) fn nodes_of(&self, run: u32) -> &'a [Mark] {
        self.table.marks_in(run, &self.table.nodes())
    }

    pub(super) fn cards_of(&self, run: u32) -> &'a [Mark] {
        self.table.marks_in(run, &self.table.devices())
    }

    /// A node itself, or the node that a card is in. If the card's name does not tell, that is where
    /// it last ran.
    pub(super) fn node_of(&self, place: Mark) -> Option<Mark> {
        let by_name = self.table.node_named(ids::node_of(self.table.label(place)));
        by_name.or_else(|| {
            let mut latest_first = self.on(place).iter().rev();
            let nodes = latest_first.find_map(|&run| match self.nodes_of(run) {
                [only] => Some(*only),
                _ => None,
            });
            nodes.or_else(|| self.nodes_of(*self.on(place).last()?).first().copied())
        })
    }

    /// The time of a list's first or last run. `None` if the list is empty or the run has no time.
    pub(super) fn time_of(&self, run: Option<&u32>) -> Option<Seconds> {
        self.get(*run?).time
    }

    /// When the last run ended.
    pub(super) fn latest_time(&self) -> Option<Seconds> {
        self.time_of(self.in_order.last())
    }

    /// Whether any run passed. A list of faults has none that did.
    pub(super) fn has_passes(&self) -> bool {
        self.iter().any(|run| run.result == RunResult::Pass)
    }
}

fn read_run(table: &Table, number: u32, details: &Details) -> Run {
    let given = details.of_runs[number as usize];
    let seconds = |ms: u64| Seconds::try_from(ms / 1000).ok().filter(|_| ms > 0);
    let start = seconds(given.start_unix_ms);
    let end = seconds(given.end_unix_ms);
    let between = start
        .zip(end)
        .and_then(|(start, end)| end.checked_sub(start));
    let length = between.or(seconds(given.length_ms));
    let after_length = start.map(|start| start.saturating_add(length.unwrap_or(0)));

    let first_of = |marks: &std::ops::Range<Mark>| table.marks_in(number, marks).first().copied();
    let first_of_several = |marks| first_of(&marks).filter(|_| marks.len() > 1);
    let home = first_of_several(table.nodes()).or(first_of(&table.devices()));
    let cards = table.marks_in(number, &table.devices()).len() as u32;
    Run {
        result: table.result(number),
        ending: given.ending,
        submission: given.submission,
        time: end.or(after_length),
        has_end: end.is_some() || length.is_some(),
        length,
        user: first_of_several(table.users()),
        job: first_of_several(table.jobs()),
        home: home.unwrap_or(table.nodes().start),
        nodes: table.marks_in(number, &table.nodes()).len() as u32,
        gpus: details.gpus[number as usize].or((cards > 0).then_some(cards)),
    }
}

/// A submission that only one run has ties it to nothing.
fn forget_lone_submissions(all: &mut [Run]) {
    let mut is_shared = HashMap::<u64, bool>::default();
    for run in all.iter().filter(|run| run.submission != 0) {
        is_shared
            .entry(run.submission)
            .and_modify(|shared| *shared = true)
            .or_default();
    }
    for run in all {
        if is_shared.get(&run.submission) == Some(&false) {
            run.submission = 0;
        }
    }
}

/// Sorts the runs by time. Their other facts break ties, so that the order of rows never does.
fn order(table: &Table, all: &[Run]) -> Vec<u32> {
    let mut keyed: Vec<_> = (0..)
        .zip(all)
        .map(|(number, run)| (run.time, run.length, run.submission, run.home, number))
        .collect();
    let other_facts = |number: u32| {
        let run = &all[number as usize];
        (table.marks_of(number), run.result, run.ending)
    };
    keyed.sort_unstable_by(|left, right| {
        let by_key = (left.0, left.1, left.2, left.3).cmp(&(right.0, right.1, right.2, right.3));
        by_key.then_with(|| other_facts(left.4).cmp(&other_facts(right.4)))
    });
    keyed.into_iter().map(|(.., number)| number).collect()
}
