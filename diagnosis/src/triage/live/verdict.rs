//! Names the suspects in a job that did not get on. None is ever more than a suspect.

use std::collections::BTreeSet;

use fleet_proto::gap::Kind;
use fleet_proto::{NodeSnapshot, hostlist, text};

use super::groups::{self, Group};
use super::jobs::{Job, Member, nodes_of, ranks_of, subject};
use super::motion::Motion;
use super::{Circumstances, hardware, next_step};
use crate::triage::ranks::list_ranks;
use crate::{Code, Confidence, Finding, LiveState};

/// How many groups, and the cards of how many suspects, a finding quotes.
const MOST_QUOTED: usize = 4;

/// One job, and what has been worked out about it.
pub(super) struct Case<'c, 'a> {
    pub job: &'c Job<'a>,
    /// All nodes that were asked, and not only the job's.
    pub nodes: &'a [NodeSnapshot],
    pub groups: &'c [Group<'a>],
    pub motion: Motion,
    pub circumstances: &'c Circumstances,
}

impl Case<'_, '_> {
    /// `by_collectives` is what the flight recorders and RAS show.
    pub(super) fn finding(&self, by_collectives: Option<Finding>) -> Option<Finding> {
        if !self.motion.may_hang() {
            return None;
        }
        let (naming, nobody_late) = match by_collectives {
            Some(finding) if finding.is(Code::NoRankLate) => (None, Some(finding)),
            other => (other, None),
        };
        // Processes that only share a parent, such as notebooks, need not be doing the same.
        let is_comparable = self.job.size() > 1 || self.circumstances.has_stalled;
        let by_comparison = || self.compare(nobody_late).filter(|_| is_comparable);
        let mut finding = naming.or_else(by_comparison)?;
        finding.jobs = vec![self.job.name.clone()];
        let mut finding = self.with_evidence(finding);
        next_step::fit(self.job, self.circumstances, &mut finding);
        Some(finding)
    }

    fn stands_still(&self) -> bool {
        self.motion.state() == LiveState::Still || self.circumstances.has_stalled
    }

    /// The surest sign comes first.
    fn compare(&self, nobody_late: Option<Finding>) -> Option<Finding> {
        if !self.stands_still() {
            return self.slow_or_stuck();
        }
        self.standing_apart(&groups::held(self.groups), Confidence::Likely)
            .or_else(|| self.ended_ranks())
            .or_else(|| self.silent_nodes())
            .or_else(|| self.odd_stacks())
            .or_else(|| self.idle_cards())
            .or_else(|| self.ports_down())
            .or(nobody_late)
            .or_else(|| self.all_in_one_collective())
            .or_else(|| Some(self.nobody_stands_out()))
    }

    fn standing_apart(&self, odd: &[&Group<'_>], confidence: Confidence) -> Option<Finding> {
        let first = odd.first()?;
        let is_odd = |group: &Group<'_>| odd.iter().any(|own| std::ptr::eq(*own, group));
        let mut detail = format!("{} {}", was(&first.members), first.doing());
        let usual = self.groups.iter().find(|group| !is_odd(group));
        if let Some(usual) = usual.filter(|usual| usual.has_stack()) {
            let others = match usual.members.len() {
                1 => "1 other was".into(),
                others => format!("{others} others were"),
            };
            detail += &format!(", while {others} {}", usual.doing());
        }
        let members = odd.iter().flat_map(|group| &group.members);
        let members: Vec<_> = members.copied().collect();
        Some(naming(&members, confidence, &format!("{detail}.")))
    }

    fn odd_stacks(&self) -> Option<Finding> {
        let odd = groups::apart(self.groups);
        let is_at_work = odd.iter().all(|group| group.has_changed());
        let confidence = if is_at_work || self.job.unseen() > 0 {
            Confidence::Possible
        } else {
            Confidence::Likely
        };
        let mut finding = self.standing_apart(&odd, confidence)?;
        if is_at_work {
            finding.summary +=
                " Work that only one rank does, such as a checkpoint, looks the same.";
        }
        Some(finding)
    }

    /// A job that may be moving gets a finding only for ranks that others were always waiting for.
    fn slow_or_stuck(&self) -> Option<Finding> {
        let mut odd = groups::apart(self.groups);
        odd.retain(|group| !group.has_changed());
        let mut finding = self.standing_apart(&odd, Confidence::Possible)?;
        finding.summary += " The job's processes do run, so it may only be slow there.";
        Some(finding)
    }

    fn idle_cards(&self) -> Option<Finding> {
        let idle = hardware::with_idle_cards(self.job);
        let detail = format!(
            "{} giving no work to the GPU, while the others' GPUs were at full load, as they are \
             in a collective.",
            was(&idle)
        );
        (!idle.is_empty()).then(|| naming(&idle, Confidence::Possible, &detail))
    }

    /// The nodes that have fewer ranks than their launcher started.
    fn ended_ranks(&self) -> Option<Finding> {
        let mut nodes = Vec::new();
        let mut ended = 0;
        for part in &self.job.parts {
            let lacking = (part.job.local_size as usize).saturating_sub(part.members.len());
            let mut kinds = part.node.gaps.iter().map(|gap| gap.kind());
            if lacking > 0 && !kinds.any(|kind| kind == Kind::ProcessUnreadable) {
                nodes.push(part.node.node.clone());
                ended += lacking;
            }
        }
        if nodes.is_empty() || ended != self.job.unseen() {
            return None;
        }
        let ranks = self.job.unseen_ranks();
        let (confidence, others) = if self.groups.iter().any(Group::waits) {
            (Confidence::Likely, "go on waiting")
        } else {
            (Confidence::Possible, "may be waiting, or finishing")
        };
        let summary = format!(
            "No process is left for {} on {}, and the job's other ranks {others}.",
            list_ranks(&ranks),
            hostlist::fold(&nodes)
        );
        let mut finding = of_code(Code::RankEndedFirst, confidence, "");
        finding.summary = summary;
        finding.ranks = ranks.into_iter().collect();
        finding.nodes = nodes;
        Some(finding)
    }

    /// The nodes that did not answer, if they have room for just the ranks that were not seen, and
    /// those can be nowhere else.
    fn silent_nodes(&self) -> Option<Finding> {
        let own_nodes: BTreeSet<_> = self.job.node_names().collect();
        let mut others = self
            .nodes
            .iter()
            .filter(|node| !own_nodes.contains(&*node.node));
        if !self.job.has_ranks() || others.any(may_hide_ranks) {
            return None;
        }
        let is_silent = |node: &&NodeSnapshot| {
            let mut kinds = node.gaps.iter().map(|gap| gap.kind());
            kinds.any(|kind| matches!(kind, Kind::Offline | Kind::NoAnswer))
                && !self.circumstances.long_offline.contains(&node.node)
        };
        let silent = self.nodes.iter().filter(is_silent);
        let silent: Vec<_> = silent.map(|node| node.node.clone()).collect();
        let room = silent.len().saturating_mul(self.job.ranks_a_node());
        if silent.is_empty() || room != self.job.unseen() || room > self.job.members.len() {
            return None;
        }
        let ranks = self.job.unseen_ranks();
        let detail = format!(
            "No node that answered has {}, and {} did not answer.",
            list_ranks(&ranks),
            hostlist::fold(&silent)
        );
        let mut finding = of_code(Code::RanksFellSilent, Confidence::Possible, &detail);
        finding.ranks = ranks.into_iter().collect();
        finding.nodes = silent;
        Some(finding)
    }

    /// The few nodes that have a port down, in a job in which no rank stands out.
    fn ports_down(&self) -> Option<Finding> {
        let mut troubles = hardware::port_troubles(self.job);
        troubles.retain(|trouble| trouble.is_down);
        let nodes: BTreeSet<_> = troubles.iter().map(|trouble| trouble.node).collect();
        let first = troubles.first()?;
        // Without ranks, only the few nodes that asked RAS are joined, and they are no majority.
        let is_sample = !self.job.has_ranks() && self.job.unseen() > 0;
        if is_sample || 2 * nodes.len() > self.job.parts.len() {
            return None;
        }
        let mut finding = of_code(Code::NoRankLate, Confidence::Possible, "");
        finding.summary = format!(
            "No rank is seen to be late, which points at the network. Port {}.",
            first.text
        );
        finding.nodes = nodes.into_iter().map(String::from).collect();
        Some(finding)
    }

    fn all_in_one_collective(&self) -> Option<Finding> {
        let [only] = self.groups else {
            return None;
        };
        let ranks = only.members.len();
        let detail = format!("All {ranks} ranks were {}.", only.doing());
        let is_whole = self.job.unseen() == 0 && self.job.parts.len() > 1;
        (is_whole && only.waits()).then(|| of_code(Code::NoRankLate, Confidence::Possible, &detail))
    }

    fn nobody_stands_out(&self) -> Finding {
        let detail = match self.job.unseen() {
            0 => String::new(),
            unseen => format!(
                "Of its {}, {unseen} could not be seen.",
                text::count(self.job.size(), "rank")
            ),
        };
        of_code(Code::JobStandsStill, Confidence::Possible, &detail)
    }

    /// Whether it may be RAS's counts alone that show the job to stand still.
    fn rests_on_ras(&self) -> bool {
        let has_ras = self.job.parts.iter().any(|part| part.job.ras.is_some());
        has_ras && self.motion == Motion::NoCollective
    }

    /// Adds where the suspects and the others were, and what their cards and ports showed.
    fn with_evidence(&self, finding: Finding) -> Finding {
        let ranks: BTreeSet<_> = finding.ranks.iter().copied().collect();
        let is_suspect = |member: &Member<'_>| {
            let rank = member.process.rank;
            rank.is_some_and(|rank| ranks.contains(&rank))
        };
        let telling = self.groups.iter().filter(|group| group.says_something());
        let (odd, usual): (Vec<_>, Vec<_>) =
            telling.partition(|group| group.members.iter().any(is_suspect));
        let quoted = odd.iter().take(MOST_QUOTED).chain(usual.first());
        let mut lines: Vec<_> = quoted.map(|group| group.exhibit()).collect();

        let suspects = self.job.members.iter().filter(|member| is_suspect(member));
        lines.extend(suspects.take(MOST_QUOTED).flat_map(hardware::card_lines));
        let troubles = hardware::port_troubles(self.job).into_iter();
        lines.extend(troubles.map(|trouble| trouble.text));
        if finding.ranks.is_empty() && self.rests_on_ras() {
            lines.push("RAS does not count collectives that a CUDA graph replays".into());
        }
        finding.citing(lines)
    }
}

/// Whether a node that is not silent may have ranks that its snapshot lacks.
fn may_hide_ranks(node: &NodeSnapshot) -> bool {
    node.gaps.iter().any(|gap| {
        matches!(
            gap.kind(),
            Kind::AgentTooOld
                | Kind::JobsNotAllowed
                | Kind::AgentBusy
                | Kind::OtherAccounts
                | Kind::HiddenProcesses
                | Kind::ProcessUnreadable
                | Kind::TooMuch
        )
    })
}

/// As in "Rank 3 (pid 4711) on n02 was".
fn was(members: &[Member<'_>]) -> String {
    let verb = if members.len() == 1 { "was" } else { "were" };
    format!("{} {verb}", subject(members))
}

/// A finding whose summary is `detail` and then the code's meaning. It has no next step yet.
fn of_code(code: Code, confidence: Confidence, detail: &str) -> Finding {
    let summary = format!("{detail} {}", code.meaning());
    code.finding(confidence, summary.trim_start(), "")
}

fn naming(suspects: &[Member<'_>], confidence: Confidence, detail: &str) -> Finding {
    Finding {
        ranks: ranks_of(suspects).into_iter().collect(),
        nodes: nodes_of(suspects).into_iter().map(String::from).collect(),
        ..of_code(Code::RankStandsApart, confidence, detail)
    }
}
