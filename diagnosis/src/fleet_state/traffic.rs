//! How thorough a test of the network was, and how thorough it has to be to clear a finding.

use std::collections::{BTreeSet, HashMap};

use fleet_proto::hostlist;
use serde::{Deserialize, Serialize};

use crate::rules::median;
use crate::{
    Code, CollectiveOutcome, Device, DeviceKind, Finding, FlowOutcome, FlowStage, FlowSummary,
    PortDetails, PortLink, Property, Report, Verdict,
};

/// The name that stands for the whole fabric, where a finding names no leaf switch.
pub(crate) const WHOLE_FABRIC: &str = "";
const UNCAPPED: u64 = u64::MAX;
/// A port that was too slow has to reach this share of what was then usual among like ports.
const SHARE_OF_USUAL_SPEED: f64 = 0.7;
/// Over TCP, a sound port on a slow host may reach no more than this share...
const HOST_BOUND_SHARE_OF_USUAL: f64 = 0.33;
/// ...which is enough if the port has become this many times as fast.
const CLEAR_GAIN: f64 = 1.25;

/// What a test of the network must be like to clear a finding, or what one that ran was like.
///
/// It is stored as JSON, so a field keeps its name and its meaning.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct TrafficCriteria {
    /// The rate at which a flow may send.
    mbit_per_s: u64,
    /// The speed that the port reaches. A run in which all ports are slow alike passes them all.
    reached_gbit_per_s: f64,
    /// Whether the port itself carries the flows, and not another port on the same cable.
    own_flows: bool,
    /// Whether they are repeated from GPU memory.
    gpu_memory: bool,
    /// The ids of the node's ports that are tested, and the sorts of port among them.
    ports: BTreeSet<String>,
    links: BTreeSet<String>,
    /// Whether the run takes all of the node's ports of those sorts, whatever they are called now.
    pub(super) every_port: bool,
    /// Whether an all-reduce is clean within the node, and one with other nodes.
    all_reduce_within: bool,
    all_reduce_across: bool,
    /// The rails on which flows are clean, and those on which they are clean across leaves.
    rails: BTreeSet<String>,
    rails_across: BTreeSet<String>,
}

impl TrafficCriteria {
    /// Whether a test like this is at least as thorough as `needed` in every respect.
    pub(crate) fn meets(&self, needed: &Self) -> bool {
        self.mbit_per_s >= needed.mbit_per_s
            && self.reached_gbit_per_s >= needed.reached_gbit_per_s
            && (self.own_flows || !needed.own_flows)
            && (self.gpu_memory || !needed.gpu_memory)
            && (self.every_port || self.ports.is_superset(&needed.ports))
            && self.links.is_superset(&needed.links)
            && (self.all_reduce_within || !needed.all_reduce_within)
            && (self.all_reduce_across || !needed.all_reduce_across)
            && self.rails.is_superset(&needed.rails)
            && self.rails_across.is_superset(&needed.rails_across)
    }

    /// Whether any traffic came to a result.
    pub(crate) fn shows_anything(&self) -> bool {
        let has_flows = !self.ports.is_empty() || !self.rails.is_empty();
        has_flows || self.all_reduce_within || self.all_reduce_across
    }

    fn with_ports<'a>(mut self, ports: impl Iterator<Item = &'a Device>) -> Self {
        for port in ports {
            self.ports.insert(port.id.clone());
            let details = port.port.as_ref();
            self.links.extend(details.map(|port| port.link.to_string()));
        }
        self
    }
}

/// The traffic of one node, leaf or fabric that went well, and the traffic that did not.
#[derive(Default)]
struct Results {
    clean: TrafficCriteria,
    troubled: TrafficCriteria,
}

impl Results {
    fn side(&mut self, is_clean: bool) -> &mut TrafficCriteria {
        if is_clean {
            &mut self.clean
        } else {
            &mut self.troubled
        }
    }
}

/// Ports that should be alike: those of one rail, with one rate in Mbit/s.
type Class<'a> = (&'a str, u64);

fn class_of(port: &PortDetails) -> Option<Class<'_>> {
    let mbit_per_s = 1000.0 * port.rate_gbit_per_s.unwrap_or(0.0);
    Some((port.rail.as_deref()?, mbit_per_s.round() as u64))
}

fn passing_speeds(report: &Report) -> HashMap<Class<'_>, f64> {
    let mut speeds = HashMap::<_, Vec<_>>::new();
    let devices = report.devices.iter();
    for device in devices.filter(|device| device.verdict == Verdict::Pass) {
        if let Some(port) = device.port.as_deref()
            && let Some(class) = class_of(port)
        {
            speeds.entry(class).or_default().extend(port.gbit_per_s);
        }
    }
    let medians = speeds.into_iter();
    medians
        .filter_map(|(class, speeds)| Some((class, median(speeds)?)))
        .collect()
}

/// The traffic of one run, by port, node and leaf.
pub(crate) struct RunTraffic<'a> {
    mbit_per_s: u64,
    usual_gbit_per_s_by_rail: HashMap<&'a String, f64>,
    /// The median speed of the ports that passed.
    passing_gbit_per_s: HashMap<Class<'a>, f64>,
    ports_by_node: HashMap<&'a str, Vec<&'a Device>>,
    leaves_by_port: HashMap<&'a str, &'a str>,
    by_node: HashMap<String, Results>,
    by_leaf: HashMap<&'a str, Results>,
}

impl<'a> RunTraffic<'a> {
    pub(crate) fn new(report: &'a Report) -> Self {
        let network = report.network.as_ref();
        let cap = network.and_then(|network| network.max_gbit_per_s);
        let rails = network.iter().flat_map(|network| &network.rails);
        let usual_speeds = rails.filter_map(|rail| Some((&rail.name, rail.usual_gbit_per_s?)));
        let mut traffic = Self {
            usual_gbit_per_s_by_rail: usual_speeds.collect(),
            passing_gbit_per_s: passing_speeds(report),
            mbit_per_s: cap.map_or(UNCAPPED, |gbit| (1000.0 * gbit).round() as u64),
            ports_by_node: HashMap::new(),
            leaves_by_port: HashMap::new(),
            by_node: HashMap::new(),
            by_leaf: HashMap::new(),
        };
        let devices = report.devices.iter();
        for port in devices.filter(|device| device.kind == DeviceKind::Port) {
            let of_node = traffic.ports_by_node.entry(&port.node).or_default();
            of_node.push(port);
            if let Some(leaf) = port.leaf() {
                traffic.leaves_by_port.insert(&port.id, leaf);
            }
        }
        for flow in network.iter().flat_map(|network| &network.flows) {
            traffic.add_flow(flow);
        }
        for collective in network.iter().flat_map(|network| &network.collectives) {
            let nodes = hostlist::expand(&collective.nodes).unwrap_or_default();
            traffic.add_collective(nodes, collective.outcome == CollectiveOutcome::Clean);
        }
        traffic
    }

    fn add_flow(&mut self, flow: &FlowSummary) {
        if flow.outcome == FlowOutcome::NotRun {
            return;
        }
        let is_clean = flow.outcome == FlowOutcome::Clean;
        let is_across = matches!(flow.stage, FlowStage::Across | FlowStage::AcrossAgain);
        let leaf_of = |port: &String| self.leaves_by_port.get(port.as_str()).copied();
        let leaves = flow.ports.each_ref().map(leaf_of);
        let changes_leaf = leaves[0] != leaves[1] || leaves[0].is_none();
        for leaf in leaves.into_iter().flatten().chain([WHOLE_FABRIC]) {
            let side = self.by_leaf.entry(leaf).or_default().side(is_clean);
            side.rails.insert(flow.rail.clone());
            if is_across && changes_leaf {
                side.rails_across.insert(flow.rail.clone());
            }
            // With no leaf to go by, only its ports say where a bad flow went.
            if leaf == WHOLE_FABRIC && (is_clean || is_across) {
                side.ports.extend(flow.ports.iter().cloned());
            }
        }
    }

    fn add_collective(&mut self, nodes: Vec<String>, is_clean: bool) {
        let is_across = nodes.len() > 1;
        let mark = |results: &mut Results| {
            let side = results.side(is_clean);
            side.all_reduce_across |= is_across;
            side.all_reduce_within |= !is_across;
        };
        mark(self.by_leaf.entry(WHOLE_FABRIC).or_default());
        for node in nodes {
            mark(self.by_node.entry(node).or_default());
        }
    }

    /// Whether the flows' rate was capped.
    pub(crate) fn is_capped(&self) -> bool {
        self.mbit_per_s != UNCAPPED
    }

    /// Whether both runs had the same cap, or none.
    pub(crate) fn has_rate_of(&self, other: &Self) -> bool {
        self.mbit_per_s == other.mbit_per_s
    }

    /// The node's ports in the run.
    pub(crate) fn ports_of(&self, node: &str) -> &[&'a Device] {
        self.ports_by_node.get(node).map_or(&[], Vec::as_slice)
    }

    /// The leaves whose ports had flows, and the whole fabric if it had any traffic.
    pub(super) fn leaves(&self) -> impl Iterator<Item = &'a str> {
        self.by_leaf.keys().copied()
    }

    fn tested_ports(&self, node: &str) -> impl Iterator<Item = &'a Device> {
        let ports = self.ports_of(node).iter().copied();
        ports.filter(|port| port.verdict != Verdict::Untested)
    }

    fn given(&self, results: Option<&Results>) -> TrafficCriteria {
        let clean = results.map(|results| results.clean.clone());
        TrafficCriteria {
            mbit_per_s: self.mbit_per_s,
            ..clean.unwrap_or_default()
        }
    }

    fn needed(&self, finding: &Finding) -> TrafficCriteria {
        let is_of_speed = finding.has(Property::NeedsFullRate);
        TrafficCriteria {
            mbit_per_s: if is_of_speed { self.mbit_per_s } else { 0 },
            ..TrafficCriteria::default()
        }
    }

    /// What the run was like for one of its ports.
    pub(crate) fn given_to_port(&self, port: &Device) -> TrafficCriteria {
        let details = port.port.as_ref();
        TrafficCriteria {
            reached_gbit_per_s: details.and_then(|port| port.gbit_per_s).unwrap_or(0.0),
            own_flows: true,
            gpu_memory: details.is_some_and(|port| port.gpu_gbit_per_s.is_some()),
            ..self.given(None)
        }
    }

    /// The speed at which a port that was slow in this run counts as repaired.
    fn least_sound_gbit_per_s(&self, port: &Device) -> Option<f64> {
        let details = port.port.as_ref()?;
        let rail = details.rail.as_ref()?;
        let usual = match self.passing_gbit_per_s.get(&class_of(details)?) {
            Some(&of_like_ports) => of_like_ports,
            None => *self.usual_gbit_per_s_by_rail.get(rail)?,
        };
        let usual = usual.min(details.rate_gbit_per_s.unwrap_or(usual));
        let like_others = SHARE_OF_USUAL_SPEED * usual;
        if details.link != PortLink::Ip {
            return Some(like_others);
        }
        let clearly_faster = CLEAR_GAIN * details.gbit_per_s.unwrap_or(0.0);
        let host_bound = HOST_BOUND_SHARE_OF_USUAL * usual;
        Some(like_others.min(clearly_faster.max(host_bound)))
    }

    /// What it takes to clear a finding of this run from a port.
    pub(crate) fn needed_by_port(&self, finding: &Finding, port: &Device) -> TrafficCriteria {
        let compares_ports = [Code::PortSlow, Code::NodePortsFaulty, Code::FabricFaulty];
        let is_compared = compares_ports.into_iter().any(|code| finding.is(code));
        let least = self.least_sound_gbit_per_s(port).filter(|_| is_compared);
        TrafficCriteria {
            reached_gbit_per_s: least.unwrap_or(0.0),
            own_flows: true,
            gpu_memory: finding.is(Code::GpuDirectFaulty),
            ..self.needed(finding)
        }
    }

    /// What the run was like for one of its nodes.
    pub(crate) fn given_to_node(&self, node: &str) -> TrafficCriteria {
        let results = self.by_node.get(node);
        let mut given = self.given(results);
        // A clean repeat does not make up for an all-reduce that went wrong in the same run.
        if let Some(Results { troubled, .. }) = results {
            given.all_reduce_within &= !troubled.all_reduce_within;
            given.all_reduce_across &= !troubled.all_reduce_across;
        }
        given.with_ports(self.tested_ports(node))
    }

    /// What it takes to clear a finding of this run from a node: the traffic that showed it.
    pub(crate) fn needed_by_node(&self, finding: &Finding, node: &str) -> TrafficCriteria {
        let mut needed = self.needed(finding);
        if !finding.has(Property::NeedsTraffic) {
            return needed;
        }
        let is_its_reason = |port: &&Device| port.reason.as_ref() == Some(&finding.code);
        needed = needed.with_ports(self.ports_of(node).iter().copied().filter(is_its_reason));
        if needed.shows_anything() {
            return needed;
        }
        if let Some(Results { troubled, .. }) = self.by_node.get(node) {
            needed.all_reduce_within = troubled.all_reduce_within;
            needed.all_reduce_across = troubled.all_reduce_across && !troubled.all_reduce_within;
        }
        if needed.shows_anything() {
            return needed;
        }
        needed.with_ports(self.tested_ports(node))
    }

    /// What the run was like for a leaf, or for the whole fabric.
    pub(crate) fn given_to_leaf(&self, leaf: &str) -> TrafficCriteria {
        self.given(self.by_leaf.get(leaf))
    }

    /// What it takes to clear a finding of this run from a leaf, or from the whole fabric.
    pub(crate) fn needed_by_leaf(&self, finding: &Finding, leaf: &str) -> TrafficCriteria {
        let mut needed = self.needed(finding);
        let Some(Results { clean, troubled }) = self.by_leaf.get(leaf) else {
            return needed;
        };
        // Where all traffic is slow alike, none of it stands out.
        let shown_by = if troubled.shows_anything() {
            troubled
        } else {
            clean
        };
        needed.rails_across = shown_by.rails_across.clone();
        if !finding.is(Code::UplinkFaulty) {
            needed.ports = troubled.ports.clone();
            needed.rails = shown_by.rails.clone();
            needed.all_reduce_within = shown_by.all_reduce_within;
            needed.all_reduce_across = shown_by.all_reduce_across;
        }
        needed
    }
}

impl Device {
    /// The leaf switch of a port, if that is known.
    pub(crate) fn leaf(&self) -> Option<&str> {
        self.port.as_ref()?.leaf.as_deref()
    }
}
