//! The matrix of pairs: for each rail, who sent to whom and how that went.

use std::collections::{BTreeMap, HashMap};

use fleet_diagnosis::{Device, FlowOutcome, FlowSummary, Rail, Report, Verdict};
use fleet_proto::text::count;

use super::axis::{self, Line, Room};
use super::{NamedLeaves, figure, is_culprit, shared};
use crate::blame::name_on_node;
use crate::wording::{comma_list, first_few, or_blank};

/// A clean flow under this share of the usual speed has its own sign.
/// A shared uplink can cause that.
pub(crate) const WEAK_PERCENT: u32 = 70;
/// A cell has room for two digits.
const MOST_PERCENT_SHOWN: u32 = 99;
const MOST_RAILS_NAMED: usize = 8;

/// Each outcome that has a sign, with that sign and its meaning. A slow flow has a number.
const SIGNS: [(FlowOutcome, &str, &str); 7] = [
    (FlowOutcome::WrongData, "W", "wrong data"),
    (FlowOutcome::NoAnswer, "N", "no answer"),
    (FlowOutcome::Blocked, "B", "blocked"),
    (FlowOutcome::OnlySmallPackets, "M", "only small packets"),
    (FlowOutcome::Lossy, "L", "lossy"),
    (FlowOutcome::BadFromGpuMemory, "G", "bad from GPU memory"),
    (FlowOutcome::NotRun, "-", "not run"),
];

/// Whether a flow ran and was not clean.
fn went_wrong(outcome: FlowOutcome) -> bool {
    outcome < FlowOutcome::NotRun
}

/// One direction of a flow.
#[derive(Clone, Copy)]
struct Transfer<'a> {
    flow: &'a FlowSummary,
    gbit_per_s: Option<f64>,
}

/// All that one line sent to another.
pub(crate) struct Cell<'a> {
    transfers: Vec<Transfer<'a>>,
    /// The outcome that stands for them all.
    pub outcome: FlowOutcome,
    /// The median speed of the flows with that outcome.
    gbit_per_s: Option<f64>,
    /// That speed as a share of the rail's usual one.
    pub percent: Option<u32>,
}

/// The outcome that stands for the flows between two lines. Among many flows a few are slow by
/// chance, and these must not colour ports that passed.
fn typical_outcome(transfers: &[Transfer<'_>], ends: [&Line<'_>; 2]) -> FlowOutcome {
    let outcomes = || transfers.iter().map(|transfer| transfer.flow.outcome);
    let bad = outcomes().filter(|&outcome| went_wrong(outcome)).count();
    let clean = outcomes().filter(|&outcome| outcome == FlowOutcome::Clean);
    let clean = clean.count();
    let worst = outcomes().min().unwrap_or(FlowOutcome::NotRun);

    let has_troubled_port = ends.iter().any(|line| line.verdict != Verdict::Pass);
    let has_named_leaf = ends.iter().any(|line| line.leaf_finding.is_some());
    let is_typical = bad > clean || (has_named_leaf && bad == clean);
    let is_shown = is_typical || has_troubled_port || worst == FlowOutcome::WrongData;
    if clean == 0 || (bad > 0 && is_shown) {
        worst
    } else {
        FlowOutcome::Clean
    }
}

impl<'a> Cell<'a> {
    fn of(transfers: Vec<Transfer<'a>>, ends: [&Line<'_>; 2], rail: &Rail) -> Self {
        let outcome = typical_outcome(&transfers, ends);
        let mut speeds: Vec<f64> = transfers
            .iter()
            .filter(|transfer| transfer.flow.outcome == outcome)
            .filter_map(|transfer| transfer.gbit_per_s)
            .collect();
        speeds.sort_by(f64::total_cmp);
        let median = speeds.get(speeds.len().saturating_sub(1) / 2).copied();
        let usual = rail.usual_gbit_per_s.filter(|&usual| usual > 0.0);
        let share = median.zip(usual).map(|(speed, usual)| speed / usual);
        Self {
            transfers,
            outcome,
            gbit_per_s: median,
            percent: share.map(|share| (100.0 * share).round() as u32),
        }
    }

    /// Whether it stands for flows that went wrong.
    pub fn is_bad(&self) -> bool {
        went_wrong(self.outcome)
    }

    /// Whether it counts as clean, although some of its flows were not.
    pub fn has_exceptions(&self) -> bool {
        let mut transfers = self.transfers.iter();
        !self.is_bad() && transfers.any(|transfer| went_wrong(transfer.flow.outcome))
    }

    /// Its sign and what that means, in at most two characters and a few words.
    pub fn sign(&self) -> (String, &'static str) {
        let fixed = SIGNS.iter().find(|(outcome, ..)| *outcome == self.outcome);
        if let Some((_, sign, meaning)) = fixed {
            return ((*sign).into(), meaning);
        }
        match (self.outcome, self.percent) {
            (FlowOutcome::Slow, Some(percent)) => (
                percent.min(MOST_PERCENT_SHOWN).to_string(),
                "a slow flow, in % of the usual speed",
            ),
            (FlowOutcome::Slow, None) => ("S".into(), "slow"),
            _ if self.has_exceptions() => (":".into(), "mostly clean"),
            (_, Some(..WEAK_PERCENT)) => ("~".into(), "clean, but well under the usual speed"),
            _ => (".".into(), "clean"),
        }
    }

    /// Its outcomes and figures, as in "slow, 190 Gbit/s, 49% of usual, round 2".
    pub fn details(&self) -> String {
        let mut counts = BTreeMap::<FlowOutcome, usize>::new();
        for transfer in &self.transfers {
            *counts.entry(transfer.flow.outcome).or_default() += 1;
        }
        let mut parts = Vec::new();
        for (outcome, flows) in counts {
            parts.push(match self.transfers.len() {
                1 => outcome.to_string(),
                _ => format!("{flows} {outcome}"),
            });
        }
        let speed = self.gbit_per_s.map(figure);
        parts.extend(speed.map(|speed| format!("{speed} Gbit/s")));
        parts.extend(self.percent.map(|percent| format!("{percent}% of usual")));
        if let [Transfer { flow, .. }] = self.transfers[..] {
            let lost = flow.retransmitted_percent.filter(|&percent| percent > 0.0);
            parts.extend(lost.map(|percent| format!("{}% retransmitted", figure(percent))));
            parts.extend((flow.wrong > 0).then(|| count(flow.wrong, "wrong word")));
            parts.push(format!("round {}", flow.round));
        }
        comma_list(parts)
    }
}

/// The flows of one rail.
pub(crate) struct Matrix<'a> {
    pub rail: &'a Rail,
    pub lines: Vec<Line<'a>>,
    /// By the index of the sender's line, and of the receiver's.
    pub cells: BTreeMap<(usize, usize), Cell<'a>>,
}

impl<'a> Matrix<'a> {
    fn of(rail: &'a Rail, lines: Vec<Line<'a>>, flows: &[&'a FlowSummary]) -> Self {
        let mut line_of = HashMap::new();
        for (index, line) in lines.iter().enumerate() {
            line_of.extend(line.ports.iter().map(|port| (&port.id, index)));
        }
        let mut transfers = BTreeMap::<_, Vec<Transfer<'a>>>::new();
        for &flow in flows {
            let [Some(&first), Some(&second)] = flow.ports.each_ref().map(|id| line_of.get(id))
            else {
                continue;
            };
            let mut add = |pair, gbit_per_s| {
                let transfer = Transfer { flow, gbit_per_s };
                transfers.entry(pair).or_default().push(transfer);
            };
            if first == second {
                // Both directions fall in one cell, which must not count the flow twice.
                let slower = flow.gbit_per_s.into_iter().flatten().reduce(f64::min);
                add((first, first), slower);
            } else {
                add((first, second), flow.gbit_per_s[0]);
                add((second, first), flow.gbit_per_s[1]);
            }
        }
        let mut cells = BTreeMap::new();
        for ((from, to), transfers) in transfers {
            let cell = Cell::of(transfers, [&lines[from], &lines[to]], rail);
            cells.insert((from, to), cell);
        }
        Self { rail, lines, cells }
    }

    /// Whether a line is a blamed port, or part of a named leaf whose fault shows on this rail.
    pub fn is_blamed(&self, line: &Line<'_>) -> bool {
        is_culprit(line.verdict) || self.shows_fault_of_leaf(line)
    }

    /// Whether a finding names the line's leaf, and flows of that leaf went wrong on this rail
    /// with no blamed port to explain them.
    pub fn shows_fault_of_leaf(&self, line: &Line<'_>) -> bool {
        let is_of_leaf = |(&(from, to), cell): (&(usize, usize), &Cell<'_>)| {
            let ends = [&self.lines[from], &self.lines[to]];
            let has_culprit = ends.iter().any(|end| is_culprit(end.verdict));
            cell.is_bad() && !has_culprit && ends[0].leaf == line.leaf
        };
        line.leaf_finding.is_some() && self.cells.iter().any(is_of_leaf)
    }

    /// Whether it has anything to show but clean flows.
    pub fn is_troubled(&self) -> bool {
        self.worst_verdict() != Verdict::Pass || self.cells.values().any(Cell::is_bad)
    }

    fn worst_verdict(&self) -> Verdict {
        let worst = self.lines.iter().map(|line| line.verdict).min();
        worst.unwrap_or(Verdict::Pass)
    }

    /// Whether some of its lines are groups of ports.
    pub fn is_grouped(&self) -> bool {
        self.lines.iter().any(|line| line.ports.len() > 1)
    }

    /// Describes the rail, as in "eth1, ip, 232 ports, usually 390 Gbit/s".
    pub fn facts(&self) -> String {
        let lines = self.lines.iter();
        let ports: Vec<_> = lines.flat_map(|line| &line.ports).copied().collect();
        let name = shared(&ports, |port| Some(name_on_node(port)));
        let usual = self.rail.usual_gbit_per_s.map(figure);
        comma_list([
            or_blank(name.filter(|&name| name != self.rail.name)),
            self.rail.link.to_string(),
            count(ports.len(), "port"),
            or_blank(usual.map(|usual| format!("usually {usual} Gbit/s"))),
        ])
    }
}

/// A matrix for each rail that had flows, with the troubled rails first.
pub(crate) fn matrices(report: &Report, room: Room) -> Vec<Matrix<'_>> {
    let Some(network) = &report.network else {
        return Vec::new();
    };
    let mut ports = HashMap::<Option<&str>, Vec<&Device>>::new();
    for port in super::ports(report) {
        ports.entry(super::rail(port)).or_default().push(port);
    }
    let mut flows = HashMap::<&str, Vec<&FlowSummary>>::new();
    for flow in &network.flows {
        flows.entry(&flow.rail).or_default().push(flow);
    }
    let named = NamedLeaves::of(report);
    let mut matrices = Vec::new();
    for rail in &network.rails {
        let name = rail.name.as_str();
        if let (Some(ports), Some(flows)) = (ports.remove(&Some(name)), flows.get(name)) {
            matrices.push(Matrix::of(rail, axis::lines(ports, &named, room), flows));
        }
    }
    matrices.sort_by_cached_key(|matrix| {
        let has_blame = matrix.lines.iter().any(|line| matrix.is_blamed(line));
        (!has_blame, !matrix.is_troubled())
    });
    matrices
}

/// Says how to read these matrices.
pub(crate) fn caption(matrices: &[Matrix<'_>]) -> String {
    let mut caption = String::from(
        "Each row sent to each column that has a mark. A bad port marks its own row and column, \
         so a mark where another port met it is not that port's fault.",
    );
    if matrices.iter().any(Matrix::is_grouped) {
        caption += " Where ports are grouped, a cell stands for all the flows between two groups.";
    }
    caption
}

/// One cell of each sort that these matrices have, the worst first, for a legend.
pub(crate) fn samples<'m, 'a>(matrices: &'m [Matrix<'a>]) -> Vec<&'m Cell<'a>> {
    let mut cells: Vec<_> = matrices
        .iter()
        .flat_map(|matrix| matrix.cells.values())
        .collect();
    cells.sort_by_key(|cell| (cell.outcome, cell.has_exceptions(), cell.percent));
    cells.dedup_by_key(|cell| cell.sign().1);
    cells
}

/// Says which rails are not drawn, and whether they had trouble.
pub(crate) fn left_out(matrices: &[Matrix<'_>]) -> String {
    let mut sentences = Vec::new();
    for (is_troubled, lead) in [
        (true, "Not drawn, although not all was well"),
        (false, "Not drawn, since every port passed"),
    ] {
        let rails = matrices.iter();
        let rails = rails.filter(|matrix| matrix.is_troubled() == is_troubled);
        let names: Vec<&str> = rails.map(|matrix| &*matrix.rail.name).collect();
        let noun = if names.len() == 1 { "rail" } else { "rails" };
        if !names.is_empty() {
            let names = first_few(&names, MOST_RAILS_NAMED);
            sentences.push(format!("{lead}: {noun} {names}."));
        }
    }
    sentences.join(" ")
}
