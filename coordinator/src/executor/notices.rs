//! The lines that a run's watchers are shown as things happen.

use std::collections::VecDeque;

use fleet_diagnosis::{Attempt, JointJob};
use fleet_proto::ending::Kind;
use fleet_proto::flow::Stage;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::{Notice, Task, hostlist, text};

const NOTICES_KEPT: usize = 256;
const MAX_NOTICE_CHARS: usize = 500;

/// The latest notices of one run, oldest first.
#[derive(Default)]
pub struct Notices(VecDeque<Notice>);

impl Notices {
    pub fn to_vec(&self) -> Vec<Notice> {
        self.0.iter().cloned().collect()
    }

    /// Announces a task that follows from some trouble.
    pub fn note_task(&mut self, task: &Task) {
        if let Some(flow) = task.flow()
            && matches!(flow.stage(), Stage::Retest | Stage::AcrossAgain)
            && task.member_index() == 0
        {
            let news = format!("a flow with {}, in round {}", flow.partner, flow.round);
            self.add(task.device(), &news);
        }
        let Some(stress) = task.stress() else {
            return;
        };
        let news = match stress.purpose() {
            Purpose::First => return,
            Purpose::Retest => "retesting in a new process".into(),
            Purpose::Control => format!("control for {}", stress.control_for),
            Purpose::Together => "again, with its node's other cards".into(),
        };
        self.add(task.device(), &news);
    }

    /// Announces a fact that `attempt` has just taken in, if it is worth telling.
    pub fn note_fact(&mut self, attempt: &Attempt, fact: &Fact) {
        let Some(news) = news(attempt, fact) else {
            return;
        };
        let task = &attempt.task;
        if task.devices.is_empty() {
            self.add(&task.node, &news);
        } else {
            self.add(&task.devices.join(","), &news);
        }
    }

    /// Announces the end of a trial on several nodes.
    pub fn note_wide_trial(&mut self, number: u32, joint: &JointJob) {
        self.add(&hostlist::fold(&joint.nodes), &joint.job.news(number));
    }

    /// Announces that a node's tasks are being stopped. That is said once, however long it takes.
    pub fn note_giving_way(&mut self, node: &str, why: &str) {
        let news = format!("giving way, because {why}");
        let text = line(node, &news);
        if self.0.back().is_none_or(|last| last.text != text) {
            self.add(node, &news);
        }
    }

    fn add(&mut self, subject: &str, news: &str) {
        let number = self.0.back().map_or(1, |last| last.number + 1);
        let text = line(subject, news);
        self.0.push_back(Notice { number, text });
        if self.0.len() > NOTICES_KEPT {
            self.0.pop_front();
        }
    }
}

fn line(subject: &str, news: &str) -> String {
    text::shorten(&format!("{subject}: {news}"), MAX_NOTICE_CHARS)
}

fn news(attempt: &Attempt, fact: &Fact) -> Option<String> {
    match fact {
        // Only a task's first errors are told, since a bad card has them in every round.
        Fact::Miscompares(errors) if attempt.errors.len() == 1 => {
            let values = text::count(errors.total, "wrong value");
            let heat = errors
                .temperature_c
                .map(|celsius| format!(" at {celsius} C"));
            Some(format!(
                "{values} in the {} test{}",
                errors.test(),
                heat.unwrap_or_default()
            ))
        }
        Fact::Ending(_) => {
            let ending = attempt.ending.as_ref()?;
            let is_expected = match ending.kind() {
                Kind::Completed | Kind::Cancelled => true,
                // Its partner's own ending is told, and says why.
                Kind::PartnerEnded => {
                    attempt.task.traffic().is_some() || attempt.task.trial().is_some()
                }
                _ => false,
            };
            (!is_expected).then(|| ending.detail.clone())
        }
        Fact::JobEnd(_) => Some(attempt.job.as_ref()?.news(attempt.task.trial()?.number)),
        Fact::Inventory(inventory) => inventory
            .busy_card()
            .map(|gpu| format!("gpu{} is busy", gpu.index)),
        _ => None,
    }
}
