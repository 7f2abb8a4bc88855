//! Cards that have become slower or hotter than they used to be.

use fleet_proto::text;

use super::wording::{short_hostlist, whereabouts};
use super::{Case, Judgement, Outcome};
use crate::drift::{self, Sample};
use crate::{Code, ComparedFigure, Confidence, FigureState, Finding, Target, Trend, Verdict};

/// The cards that are being watched get this many notes, and the rest are counted.
const MOST_NOTES: usize = 10;

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    // A card that has another finding says nothing of what is usual, for itself or for its peers.
    let judged = outcome.judged_devices();
    let unjudged = case
        .targets
        .iter()
        .filter(|card| !judged.contains(&card.id));
    let with_sample = |card| Some((card, Sample::of(case.evidence, card)?));
    let (cards, samples): (Vec<_>, Vec<_>) = unjudged.filter_map(with_sample).unzip();
    let trends = drift::weigh(&samples, case.thresholds().slower_percent);
    let weighed: Vec<_> = cards.into_iter().zip(trends).collect();

    outcome.notes.extend(notes_on_watched_cards(&weighed));
    outcome.notes.extend(notes_on_shared_changes(&weighed));
    for (card, trend) in weighed {
        let figures = trend.figures.iter();
        let drifted = figures.filter(|figure| figure.state == FigureState::Drifted);
        let (speeds, peaks): (Vec<_>, Vec<_>) = drifted.partition(|figure| figure.name.is_speed());
        // Heat costs speed, so it is the one to act on first.
        for finding in [hotter(card, &peaks), slower(card, &speeds)]
            .into_iter()
            .flatten()
        {
            let judgement = Judgement::of_device(card, finding, Verdict::Suspect);
            outcome.judgements.push(judgement);
        }
        outcome.trends.push(trend);
    }
}

/// A change of the figure, with its unit.
fn amount(figure: &ComparedFigure, change: f32) -> String {
    if figure.name.is_speed() {
        format!("{change:.1}%")
    } else {
        format!("{change:.1} C")
    }
}

/// Such as "memory speed: 2600 GB/s, 9.2% below its usual 2862 GB/s".
fn change(figure: &ComparedFigure) -> String {
    let name = figure.name;
    format!(
        "{}: {}, {} {} its usual {}",
        name.noun(),
        name.with_unit(figure.measured),
        amount(figure, figure.worse_by),
        if name.is_speed() { "below" } else { "above" },
        name.with_unit(figure.usual),
    )
}

fn evidence(figure: &ComparedFigure) -> String {
    format!(
        "{}, learnt from {}. Its peers and its surroundings explain {}, and the limit for the \
         rest is {}",
        change(figure),
        text::count(figure.runs, "run"),
        amount(figure, figure.explained),
        amount(figure, figure.limit),
    )
}

fn how_to_accept(card: &Target<'_>) -> String {
    format!(
        "Only a like test clears this. If the change is intended, or once the card has another slot \
         or other settings, run `fleetctl ack {} --new-baseline --reason TEXT`.",
        card.id
    )
}

fn slower(card: &Target<'_>, speeds: &[&ComparedFigure]) -> Option<Finding> {
    let losses = speeds.iter().map(|speed| speed.worse_by);
    let summary = format!(
        "Its results are right, but it is {:.0}% slower than it used to be. It has been slow in \
         three or more like tests in a row.",
        losses.reduce(f32::max)?
    );
    let next_step = format!(
        "Check the clock settings of {} with `nvidia-smi -q -d CLOCK`, then its power and \
         cooling. {}",
        whereabouts(card),
        how_to_accept(card)
    );
    let finding = Code::SlowerThanBefore.finding(Confidence::Likely, summary, next_step);
    Some(finding.citing(speeds.iter().copied().map(evidence)))
}

fn hotter(card: &Target<'_>, peaks: &[&ComparedFigure]) -> Option<Finding> {
    let peak = peaks.first()?;
    let summary = format!(
        "It is within its limits, but runs {:.0} C hotter than it used to. It has been hot in \
         three or more like tests in a row.",
        peak.worse_by
    );
    let next_step = format!(
        "Check the fans, the airflow and the heat sink of {}. {}",
        whereabouts(card),
        how_to_accept(card)
    );
    let finding = Code::HotterThanBefore.finding(Confidence::Likely, summary, next_step);
    Some(finding.citing([evidence(peak)]))
}

fn notes_on_watched_cards(weighed: &[(&Target<'_>, Trend)]) -> Vec<String> {
    let mut watched = weighed.iter().filter_map(|(card, trend)| {
        let mut figures = trend.figures.iter();
        let figure = figures.find(|figure| figure.state == FigureState::Watched)?;
        Some(format!(
            "{} has changed ({}). Three such tests in a row make it suspect.",
            card.id,
            change(figure)
        ))
    });
    let mut notes: Vec<_> = watched.by_ref().take(MOST_NOTES).collect();
    let others = watched.count();
    if others > 0 {
        let others = text::count(others, "more card");
        notes.push(format!("{others} changed in such a way."));
    }
    notes
}

/// Names the nodes whose cards would have had a strike, if nothing had explained their change.
fn notes_on_shared_changes(weighed: &[(&Target<'_>, Trend)]) -> Vec<String> {
    let note = |is_speed: bool, change: &str, causes: &str| {
        let is_excused = |figure: &ComparedFigure| {
            figure.name.is_speed() == is_speed
                && figure.state == FigureState::Steady
                && figure.worse_by.min(figure.explained) > figure.limit
        };
        let cards = weighed.iter();
        let excused = cards.filter(|(_, trend)| trend.figures.iter().any(is_excused));
        let nodes = short_hostlist(excused.map(|(card, _)| card.node.name()));
        (!nodes.is_empty()).then(|| {
            format!(
                "Cards of {nodes} ran {change} than they used to, for a reason that is not their \
                 own. Look at {causes}."
            )
        })
    };
    let notes = [
        note(false, "hotter", "the room and the chassis's fans"),
        note(true, "slower", "the driver, the power supply and the room"),
    ];
    notes.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use crate::fixture::{check_with, evidence};
    use crate::{Evidence, Report, baselines_wanted};

    /// A node of two cards, which are tested again and again.
    #[derive(Default)]
    struct Node {
        reports: Vec<Report>,
    }

    fn with_uuids(evidence: &mut Evidence) {
        for node in evidence.nodes.values_mut() {
            for gpu in &mut node.inventory.gpus {
                gpu.uuid = format!("GPU-{}", gpu.index);
            }
        }
    }

    impl Node {
        /// It has had five sound runs.
        fn with_baselines() -> Self {
            let mut node = Self::default();
            for _ in 0..5 {
                node.test("a/gpu0 speed:100; a/gpu1 speed:100", "", "pass pass");
            }
            node
        }

        /// Judges a run against what the earlier ones left, as the store would find it.
        #[track_caller]
        fn test(&mut self, log: &str, findings: &str, verdicts: &str) -> &Report {
            let add_past = |evidence: &mut Evidence| {
                with_uuids(evidence);
                for wanted in baselines_wanted(&every_card(), evidence) {
                    let trends = self.reports.iter().flat_map(|report| &report.trends);
                    let mut left = trends.map(|trend| &trend.next);
                    let last = left.rfind(|baseline| baseline.conditions == wanted.conditions);
                    let found = last.map(|baseline| (wanted.device, baseline.clone()));
                    evidence.baselines.extend(found);
                }
            };
            let report = check_with(log, add_past, findings, verdicts);
            self.reports.push(report);
            self.reports.last().unwrap()
        }
    }

    fn every_card() -> fleet_proto::BurnInSpec {
        fleet_proto::BurnInSpec {
            gpus: true,
            ..Default::default()
        }
    }

    const ONE_SLOW: &str = "a/gpu0 speed:100; a/gpu1 speed:91";

    #[test]
    fn a_slower_card_gets_a_note_and_then_a_finding_with_its_figures() {
        let mut node = Node::with_baselines();
        let notes = node.test(ONE_SLOW, "", "pass pass").notes.concat();
        assert!(notes.contains("a/gpu1 has changed"), "{notes}");
        node.test(ONE_SLOW, "", "pass pass");

        let report = node.test(ONE_SLOW, "slower-than-before a/gpu1", "pass suspect");
        let line = &report.findings[0].evidence[0].text;
        assert!(line.starts_with("memory speed: 91 GB/s, 9.0% below its usual 100 GB/s"));
        node.test("a/gpu0 speed:100; a/gpu1 speed:99", "", "pass pass");
    }

    #[test]
    fn cards_that_slow_down_together_get_only_a_note() {
        let mut node = Node::with_baselines();
        for _ in 0..3 {
            let report = node.test("a/gpu0 speed:85; a/gpu1 speed:85", "", "pass pass");
            assert!(report.notes.concat().contains("Cards of a ran slower"));
        }
    }

    #[test]
    fn a_run_under_other_conditions_is_not_compared() {
        let mut node = Node::with_baselines();
        for _ in 0..3 {
            node.test("a/gpu1 speed:50", "", "pass");
            let other_tests = "a/gpu0 cublas speed:100; a/gpu1 cublas speed:91";
            node.test(other_tests, "", "pass pass");
        }
    }

    #[test]
    fn a_card_with_another_finding_leaves_no_baseline() {
        let mut node = Node::with_baselines();
        let log = "a/gpu0 speed:100; a/gpu1 speed:50";
        let report = node.test(log, "straggler a/gpu1", "pass suspect");
        assert_eq!(report.trends.len(), 1);
        assert_eq!(report.trends[0].device, "a/gpu0");
    }

    #[test]
    fn the_digest_of_conditions_is_the_one_that_stores_hold() {
        let mut evidence = evidence("a/gpu0 h100 speed:100");
        with_uuids(&mut evidence);
        let wanted = baselines_wanted(&every_card(), &evidence);
        assert_eq!(crate::baseline_id(wanted[0].conditions), "f17243996a6508b1");
    }
}
