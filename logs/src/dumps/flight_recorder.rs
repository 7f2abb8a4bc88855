//! Works out from one rank's flight-recorder dump how far it has come in each process group.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::rank_set::Run;
use fleet_proto::{CollectiveCall, RankPosition, RankSet, Ranks};
use serde::Deserialize;

use crate::prefix::numbers_in;
use crate::ranks::watchdog::collective_call;
use crate::recognise::quotation;

/// The Python stack of each collective, which is most of a dump and is not needed.
pub(super) const UNUSED_KEY: &str = "frames";
/// How many collectives are kept on each side of the first that has not finished. A rank in the
/// wrong operation may run on for a few more.
const CALLS_AROUND: usize = 4;

#[derive(Deserialize)]
pub(crate) struct Dump {
    /// By the group's name, which is the same on every rank.
    #[serde(default)]
    pg_config: BTreeMap<String, GroupConfig>,
    /// By this rank's own number for the group.
    #[serde(default)]
    pg_status: BTreeMap<String, GroupStatus>,
    /// Oldest first. A dump may hold only those that have not finished.
    #[serde(default)]
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct GroupConfig {
    ranks: RankList,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum RankList {
    Text(String),
    Numbers(Vec<u32>),
}

#[derive(Deserialize)]
struct GroupStatus {
    last_enqueued_collective: Count,
    last_completed_collective: Count,
}

/// JSON has these as strings. A group that has done nothing yet gives -1.
#[derive(Deserialize)]
#[serde(untagged)]
enum Count {
    Number(i64),
    Text(String),
}

impl Count {
    fn get(&self) -> u64 {
        match self {
            Self::Number(number) => u64::try_from(*number).unwrap_or(0),
            Self::Text(text) => text.parse().unwrap_or(0),
        }
    }
}

#[derive(Deserialize)]
struct Entry {
    /// Counts all of a rank's operations, sends and receives too.
    record_id: Option<u64>,
    pg_id: Option<u64>,
    /// The group's name and its description.
    process_group: (String, String),
    #[serde(alias = "seq_id")]
    collective_seq_id: u64,
    profiling_name: String,
    #[serde(default)]
    input_sizes: Vec<Vec<u64>>,
    #[serde(default)]
    input_dtypes: Vec<String>,
    #[serde(default)]
    state: String,
    #[serde(default)]
    retired: bool,
    #[serde(default)]
    is_p2p: bool,
}

impl Entry {
    fn is_unfinished(&self) -> bool {
        !self.retired && self.state != "completed"
    }

    fn call(&self) -> Option<CollectiveCall> {
        let of_tensor = |shape: &Vec<u64>| shape.iter().copied().fold(1, u64::saturating_mul);
        let elements = self
            .input_sizes
            .iter()
            .map(of_tensor)
            .reduce(u64::saturating_add);
        let mut call = collective_call(self.collective_seq_id, &self.profiling_name, elements)?;
        if let (Some(_), Some(element_type)) = (call.elements, self.input_dtypes.first()) {
            call.element_type = quotation(element_type);
        }
        (!self.is_p2p).then_some(call)
    }

    /// The other rank of a send or a receive, as in `nccl:send 0->1`, counted within the group.
    fn peer(&self) -> Option<u32> {
        let mut ends = self.profiling_name.split(['<', '>']);
        numbers_in(ends.nth(1)?).next()
    }
}

impl Dump {
    /// A number that changes whenever the rank starts an operation. `None` if it records none.
    pub(crate) fn progress(&self) -> Option<u64> {
        let statuses = self.pg_status.values();
        let enqueued = statuses.map(|status| status.last_enqueued_collective.get());
        let newest = self.entries.last();
        let recorded = newest.map(|entry| entry.record_id.unwrap_or(entry.collective_seq_id));
        enqueued.chain(recorded).reduce(u64::wrapping_add)
    }

    pub(crate) fn into_facts(self, rank: u32) -> Ranks {
        let groups: BTreeMap<_, _> = self
            .pg_config
            .iter()
            // gloo gives one nameless group, whichever it has.
            .filter(|(name, _)| !name.is_empty())
            .map(|(name, config)| (quotation(name), config.members(name)))
            .collect();
        let world_size = match groups.get(RankPosition::WORLD) {
            Some(world) => world.runs.iter().map(|run| run.count).sum(),
            None => 0,
        };

        let mut entries_by_group = BTreeMap::<_, Vec<_>>::new();
        for entry in &self.entries {
            let name = entry.process_group.0.as_str();
            entries_by_group.entry(name).or_default().push(entry);
        }
        let status_by_group = self.status_by_group();
        let names = entries_by_group.keys().chain(status_by_group.keys());
        let names: BTreeSet<_> = names.copied().collect();
        let position_in = |name: &str| {
            let entries = entries_by_group.get(name).map_or(&[][..], Vec::as_slice);
            let status = status_by_group.get(name).copied();
            let mut position = position(entries, status, groups.get(name));
            position.rank = rank;
            position.group = quotation(name);
            position
        };
        let mut positions: Vec<_> = names.into_iter().map(position_in).collect();
        if positions.is_empty() {
            // The dump still shows that its rank is there, and waits for nothing.
            positions.push(position_in(RankPosition::SOME_SUBGROUP));
        }
        Ranks {
            positions,
            groups,
            world_size: world_size.min(Ranks::MOST),
            ..Ranks::default()
        }
    }

    /// Joins this rank's own numbers for its groups to their names.
    fn status_by_group(&self) -> BTreeMap<&str, &GroupStatus> {
        let mut name_by_id = BTreeMap::from([(0, RankPosition::WORLD)]);
        for entry in &self.entries {
            name_by_id.extend(entry.pg_id.map(|id| (id, entry.process_group.0.as_str())));
        }
        let ids = self.pg_status.keys().filter_map(|id| id.parse().ok());
        let ids: BTreeSet<u64> = ids.collect();
        let names = self.pg_config.keys();
        let names: BTreeMap<u64, &str> = names
            .filter_map(|name| Some((name.parse().ok()?, name.as_str())))
            .collect();
        // Numbers and names both count up as groups are made, so they pair off in order.
        let in_order = || ids.iter().copied().zip(names.values().copied());
        let agrees = |(id, name)| name_by_id.get(&id).is_none_or(|&known| known == name);
        if ids.len() == names.len() && in_order().all(agrees) {
            name_by_id.extend(in_order());
        }
        let status_of = |(id, name): (u64, _)| Some((name, self.pg_status.get(&id.to_string())?));
        name_by_id.into_iter().filter_map(status_of).collect()
    }
}

impl GroupConfig {
    fn members(&self, name: &str) -> RankSet {
        // Every dump lists every rank of the job, which would make the time grow with the square of
        // their number. That list counts up from 0, so its last number gives it.
        if let (RankPosition::WORLD, RankList::Text(list)) = (name, &self.ranks)
            && let Some(last) = list
                .rsplit(',')
                .next()
                .and_then(|end| numbers_in(end).next())
            && last < Ranks::MOST
        {
            let all = Run {
                first: 0,
                step: 1,
                count: last + 1,
            };
            return RankSet { runs: vec![all] };
        }
        let mut members = RankSet::default();
        let add = |rank| {
            if rank < Ranks::MOST {
                members.push(rank);
            }
        };
        match &self.ranks {
            RankList::Text(list) => numbers_in(list).for_each(add),
            RankList::Numbers(ranks) => ranks.iter().copied().for_each(add),
        }
        members
    }
}

fn position(
    entries: &[&Entry],
    status: Option<&GroupStatus>,
    members: Option<&RankSet>,
) -> RankPosition {
    let mut position = RankPosition::default();
    let mut calls = Vec::new();
    let mut first_unfinished = None;
    let mut peers = BTreeSet::new();
    for entry in entries {
        let Some(call) = entry.call() else {
            let peer = entry.peer().filter(|_| entry.is_unfinished());
            peers.extend(peer.and_then(|peer| members?.get(peer)));
            continue;
        };
        if entry.is_unfinished() && first_unfinished.is_none() {
            first_unfinished = Some(calls.len());
            position.waits_in = Some(call.number);
        }
        calls.push(call);
    }
    position.peers = peers.into_iter().collect();
    position.entered = entries.iter().map(|entry| entry.collective_seq_id).max();

    // The status counts sends and receives too, so it serves only where there are no entries.
    if let Some(status) = status.filter(|_| entries.is_empty()) {
        let entered = status.last_enqueued_collective.get();
        let completed = status.last_completed_collective.get();
        position.entered = Some(entered);
        position.waits_in = (entered > completed).then(|| completed + 1);
    }
    let middle = first_unfinished.unwrap_or(calls.len());
    let around = calls.into_iter().take(middle + CALLS_AROUND);
    position.calls = around.skip(middle.saturating_sub(CALLS_AROUND)).collect();
    position.calls.shrink_to_fit();
    position
}
