//! Reads the status that NCCL's RAS subsystem gives as JSON. A file may hold several answers.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ras_outlier::Kind;
use fleet_proto::{Collectives, RankPlace, Ranks, RasOutlier, ids};
use serde::Deserialize;

use super::DumpError;
use crate::ranks::ras::{self, Launches};
use crate::recognise::quotation;

#[derive(Deserialize)]
struct Answer {
    communicators: Vec<Communicator>,
}

#[derive(Deserialize)]
struct Communicator {
    size: u32,
    ranks: Vec<Process>,
    #[serde(default)]
    missing_ranks: Vec<Process>,
}

#[derive(Deserialize)]
struct Process {
    rank: u32,
    #[serde(default)]
    host: String,
    pid: Option<i64>,
    cuda_dev: Option<i64>,
    nvml_dev: Option<i64>,
    #[serde(default)]
    status: Status,
    #[serde(default)]
    collective_counts: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
struct Status {
    unresponsive: Option<bool>,
    #[serde(default)]
    considered_dead: bool,
}

pub(crate) fn read(json: &[u8]) -> Result<Collectives, DumpError> {
    let mut ranks = Ranks::default();
    let mut progress = Vec::new();
    let mut job_id = String::new();
    for answer in serde_json::Deserializer::from_slice(json).into_iter::<Answer>() {
        let communicators = answer?.communicators;
        let launched = communicators.iter().map(Communicator::most_launched);
        progress.extend(launched.reduce(u64::wrapping_add));
        ranks.ras_answers += 1;
        ranks
            .ras_outliers
            .extend(outliers(&communicators, ranks.ras_answers));
        let processes = communicators
            .iter()
            .flat_map(|all| all.ranks.iter().chain(&all.missing_ranks));
        let cards: BTreeSet<_> = processes
            .map(|process| (&process.host, process.pid, process.nvml_dev))
            .collect();
        ranks.world_size = cards.len().min(Ranks::MOST as usize) as u32;
        if let Some((host, Some(pid), _)) = cards.first() {
            job_id = quotation(&format!("pid {pid} on {host}"));
        }
        // Only in the largest communicator may a rank's number be its global one.
        let largest = communicators
            .iter()
            .max_by_key(|communicator| communicator.size);
        if let Some(largest) = largest {
            let all = largest.ranks.iter().chain(&largest.missing_ranks);
            ranks.places = all.map(|process| largest.place_of(process)).collect();
        }
    }
    Ok(Collectives {
        ranks: Some(ranks),
        progress,
        job_id,
    })
}

/// The odd processes, without those that are only behind because they wait for another.
fn outliers(communicators: &[Communicator], answer: u32) -> Vec<RasOutlier> {
    let mut all = Vec::new();
    let mut waiting = BTreeSet::new();
    for communicator in communicators {
        let odd = communicator.outliers(answer);
        let odd_places = odd.iter().flat_map(|outlier| &outlier.place);
        let odd_ranks: BTreeSet<_> = odd_places.filter_map(|place| place.rank).collect();
        if odd.iter().any(|outlier| outlier.kind() != Kind::Ahead) {
            let others = communicator.ranks.iter();
            let others = others.filter(|process| !odd_ranks.contains(&process.rank));
            let places = others.map(|process| communicator.place_of(process));
            waiting.extend(places.map(|place| (place.node, place.pid)));
        }
        all.extend(odd);
    }
    let is_root = |outlier: &RasOutlier| {
        let mut places = outlier.place.iter();
        let waits = places.any(|place| waiting.contains(&(place.node.clone(), place.pid)));
        outlier.kind() != Kind::Behind || !waits
    };
    if all.iter().any(is_root) {
        all.retain(is_root);
    }
    all
}

impl Communicator {
    /// The collectives of its foremost rank, which stay the same when another stops answering.
    fn most_launched(&self) -> u64 {
        let launched = |process: &Process| {
            let counts = process.collective_counts.values();
            counts.copied().fold(0, u64::wrapping_add)
        };
        self.ranks.iter().map(launched).max().unwrap_or(0)
    }

    fn place_of(&self, process: &Process) -> RankPlace {
        // RAS gives -1 for what it does not know.
        let known = |number: Option<i64>| u32::try_from(number?).ok();
        let is_named = ids::check_node_name(&process.host).is_ok();
        RankPlace {
            rank: Some(process.rank).filter(|&rank| rank < Ranks::MOST),
            communicator_size: self.size.min(Ranks::MOST),
            node: if is_named {
                process.host.clone()
            } else {
                String::new()
            },
            pid: known(process.pid),
            gpu: known(process.nvml_dev),
            cuda_device: known(process.cuda_dev),
            ..RankPlace::default()
        }
    }

    fn outliers(&self, answer: u32) -> Vec<RasOutlier> {
        let mut outliers = ras::outliers(self.unusual_launches(), answer);
        // A process that answers may be missing only because it has left the communicator.
        let is_gone = |process: &&Process| {
            process.status.considered_dead || process.status.unresponsive != Some(false)
        };
        for process in self.missing_ranks.iter().filter(is_gone) {
            outliers.push(RasOutlier {
                kind: Kind::Missing.into(),
                place: Some(self.place_of(process)),
                count: 0,
                text: self.describe(process, "does not answer"),
                answer,
            });
        }
        outliers
    }

    fn unusual_launches(&self) -> Vec<Launches> {
        let mut ranks_by_count = BTreeMap::<_, BTreeMap<_, usize>>::new();
        for (operation, count) in self.ranks.iter().flat_map(|rank| &rank.collective_counts) {
            let of_operation = ranks_by_count.entry(operation).or_default();
            *of_operation.entry(*count).or_default() += 1;
        }
        // Of two counts that are as common, the higher is taken for the usual one.
        let usual_counts: BTreeMap<_, _> = ranks_by_count
            .into_iter()
            .filter_map(|(operation, ranks)| {
                let (count, _) = ranks.into_iter().max_by_key(|&(_, ranks)| ranks)?;
                Some((operation, count))
            })
            .collect();

        let mut launches = Vec::new();
        for process in &self.ranks {
            for (operation, &count) in &process.collective_counts {
                let usual_count = usual_counts.get(operation).copied().unwrap_or(count);
                if count != usual_count {
                    let news =
                        format!("has launched {count} of {operation}, and most {usual_count}");
                    launches.push(Launches {
                        place: self.place_of(process),
                        count,
                        usual_count,
                        text: self.describe(process, &news),
                    });
                }
            }
        }
        launches
    }

    fn describe(&self, process: &Process, news: &str) -> String {
        let Process { rank, host, .. } = process;
        let size = self.size;
        quotation(&format!(
            "in a communicator of {size}, rank {rank} on {host} {news}"
        ))
    }
}
