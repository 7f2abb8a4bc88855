//! Names the faults: the fewest ports, nodes, switches and settings that explain what went wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::layout::Rail;
use super::trouble::Trouble;
use super::{FlowIndex, NetworkTest, PortIndex, Symptom};
use crate::Code;

/// A switch or a rail is at fault if at least this share of its ports are bad alike.
const MOST_PORTS: f64 = 0.75;
const LEAST_PORTS_OF_A_LEAF: usize = 2;
/// Two bad ports on a rail of two may be one bad port and its only partner.
const LEAST_PORTS_OF_A_RAIL: usize = 3;
/// With no topology, this many bad ports on nodes in a row are taken to share a switch.
const LEAST_PORTS_IN_A_ROW: usize = 4;
const LEAST_PORTS_OF_A_NODE: usize = 2;

/// One fault.
#[derive(Clone, Debug)]
pub struct Conclusion {
    /// The code of its finding, which says what is blamed.
    pub code: Code,
    /// How it shows.
    pub symptom: Symptom,
    /// The ports that do not pass because of it.
    pub ports: Vec<PortIndex>,
    /// The leaves that it names.
    pub leaves: Vec<usize>,
    /// The flows that show it, where those are not simply the flows of `ports`.
    pub flows: Vec<FlowIndex>,
}

impl Conclusion {
    fn of_ports(code: Code, symptom: Symptom, ports: Vec<PortIndex>) -> Self {
        Self {
            code,
            symptom,
            ports,
            leaves: Vec::new(),
            flows: Vec::new(),
        }
    }
}

/// The troubles that no conclusion accounts for yet.
struct Inquiry<'t, 'a> {
    test: &'t NetworkTest<'a>,
    troubles: BTreeMap<PortIndex, Trouble>,
    conclusions: Vec<Conclusion>,
}

impl NetworkTest<'_> {
    /// Every fault that the flows so far show.
    pub fn conclusions(&self) -> Vec<Conclusion> {
        let mut inquiry = Inquiry {
            test: self,
            troubles: BTreeMap::new(),
            conclusions: Vec::new(),
        };
        for rail in &self.layout.rails {
            let settings = self.settings_of(rail);
            let trouble_of = |port| Some((port, self.trouble_of(port, &settings)?));
            inquiry
                .troubles
                .extend(rail.ports.clone().filter_map(trouble_of));
        }
        inquiry.blame_set_up();
        // One shared cause is a better explanation than several bad ports, so those come first.
        for rail in &self.layout.rails {
            inquiry.blame_switches(rail);
        }
        inquiry.blame_nodes();
        inquiry.blame_ports();
        for rail in &self.layout.rails {
            inquiry.leave_unexplained(rail);
            inquiry.blame_the_way_across(rail);
        }
        inquiry.report_stray_damage();
        inquiry.conclusions
    }
}

/// The code for a symptom that no broken part causes.
fn code_of_set_up(symptom: Symptom) -> Option<Code> {
    match symptom {
        Symptom::Blocked => Some(Code::NetworkBlocked),
        Symptom::OnlySmallPackets | Symptom::OddMtu => Some(Code::NetworkMtu),
        Symptom::BadFromGpuMemory => Some(Code::GpuDirectFaulty),
        Symptom::HostBound => Some(Code::NetworkHostBound),
        Symptom::BelowRate => Some(Code::FabricSlow),
        _ => None,
    }
}

fn code_of_port(symptom: Symptom) -> Code {
    match symptom {
        Symptom::WrongData => Code::PortCorruptsData,
        Symptom::Down => Code::PortDown,
        Symptom::NoAnswer => Code::PortUnreachable,
        Symptom::Lossy => Code::PortLosesPackets,
        Symptom::CountsErrors => Code::PortCountsErrors,
        _ => Code::PortSlow,
    }
}

impl Inquiry<'_, '_> {
    fn conclude(&mut self, conclusion: Conclusion) {
        for port in &conclusion.ports {
            self.troubles.remove(port);
        }
        self.conclusions.push(conclusion);
    }

    /// The troubled ports among `ports`, by their symptoms.
    fn by_symptom(&self, ports: Range<PortIndex>) -> BTreeMap<Symptom, Vec<PortIndex>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (&port, trouble) in self.troubles.range(ports) {
            groups.entry(trouble.symptom).or_default().push(port);
        }
        groups
    }

    /// One setting is usually wrong on many nodes, so each kind gets one finding.
    fn blame_set_up(&mut self) {
        let all = 0..self.test.layout.ports.len();
        for (symptom, ports) in self.by_symptom(all) {
            if let Some(code) = code_of_set_up(symptom) {
                self.conclude(Conclusion::of_ports(code, symptom, ports));
            }
        }
    }

    fn blame_switches(&mut self, rail: &Rail) {
        let layout = self.test.layout;
        let leaves = layout.ports_by_leaf(rail);
        self.blame_if_most_are_bad(rail.ports.clone(), LEAST_PORTS_OF_A_RAIL, None);
        for ports in leaves {
            match layout.ports[ports.start].leaf {
                Some(_) if rail.ports.len() < LEAST_PORTS_OF_A_RAIL => {}
                Some(leaf) => self.blame_if_most_are_bad(ports, LEAST_PORTS_OF_A_LEAF, Some(leaf)),
                None => self.blame_rows(ports),
            }
        }
    }

    /// Whether the port has passed, or has a trouble that is not accounted for.
    fn is_known(&self, port: PortIndex) -> bool {
        self.troubles.contains_key(&port) || self.test.standings[port].has_passed
    }

    fn blame_if_most_are_bad(&mut self, all: Range<PortIndex>, least: usize, leaf: Option<usize>) {
        let known = all.clone().filter(|&port| self.is_known(port)).count();
        for (symptom, ports) in self.by_symptom(all) {
            if ports.len() >= least && ports.len() as f64 > MOST_PORTS * known as f64 {
                self.conclude(Conclusion {
                    leaves: leaf.into_iter().collect(),
                    ..Conclusion::of_ports(Code::FabricFaulty, symptom, ports)
                });
            }
        }
    }

    /// A node that was busy or away does not break a row.
    fn blame_rows(&mut self, all: Range<PortIndex>) {
        let mut known: Vec<_> = all.filter(|&port| self.is_known(port)).collect();
        known.sort_by_key(|&port| self.test.layout.ports[port].place_by_name);
        let symptom_of = |port: &PortIndex| Some(self.troubles.get(port)?.symptom);
        let mut faults = Vec::new();
        for row in known.chunk_by(|left, right| symptom_of(left) == symptom_of(right)) {
            if let Some(symptom) = symptom_of(&row[0])
                && row.len() >= LEAST_PORTS_IN_A_ROW
            {
                faults.push(Conclusion::of_ports(
                    Code::FabricFaulty,
                    symptom,
                    row.into(),
                ));
            }
        }
        for fault in faults {
            self.conclude(fault);
        }
    }

    /// Blames a node if most of its RDMA ports, or most of its interfaces, are bad alike.
    fn blame_nodes(&mut self) {
        let ports = &self.test.layout.ports;
        let kind_of = |port: PortIndex| (ports[port].id.node(), ports[port].facts.is_rdma());
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (&port, trouble) in self.troubles.iter().filter(|(_, own)| own.is_its_own) {
            let key = (kind_of(port), trouble.symptom);
            groups.entry(key).or_default().push(port);
        }
        groups.retain(|_, bad| bad.len() >= LEAST_PORTS_OF_A_NODE);

        let mut counts: BTreeMap<_, _> = groups.keys().map(|&(kind, _)| (kind, 0)).collect();
        for port in 0..ports.len() {
            counts.entry(kind_of(port)).and_modify(|count| *count += 1);
        }
        // RDMA comes first, so that its interfaces go with it.
        for ((kind, symptom), mut bad) in groups.into_iter().rev() {
            bad.retain(|port| self.troubles.contains_key(port));
            if bad.len() >= LEAST_PORTS_OF_A_NODE && Some(&(2 * bad.len())) > counts.get(&kind) {
                let ports = self.with_interfaces(bad);
                self.conclude(Conclusion::of_ports(Code::NodePortsFaulty, symptom, ports));
            }
        }
    }

    /// An RDMA port and its interface have one cable, and so one fault.
    fn with_interfaces(&self, mut ports: Vec<PortIndex>) -> Vec<PortIndex> {
        let interface_of = |&port: &PortIndex| self.test.layout.ports[port].interface;
        let mut interfaces: Vec<_> = ports.iter().filter_map(interface_of).collect();
        interfaces.retain(|interface| self.troubles.contains_key(interface));
        interfaces.dedup();
        ports.extend(interfaces);
        ports
    }

    fn blame_ports(&mut self) {
        let troubles: Vec<_> = self.troubles.clone().into_iter().collect();
        for (port, trouble) in troubles {
            if trouble.is_its_own && self.troubles.contains_key(&port) {
                let code = code_of_port(trouble.symptom);
                let ports = self.with_interfaces(vec![port]);
                self.conclude(Conclusion::of_ports(code, trouble.symptom, ports));
            }
        }
    }

    /// What is left never had a sound partner to be held against, as with two lone nodes.
    fn leave_unexplained(&mut self, rail: &Rail) {
        for (symptom, ports) in self.by_symptom(rail.ports.clone()) {
            let has_recurred = |&port: &PortIndex| self.test.standings[port].flows.len() > 1;
            let is_damage = symptom == Symptom::WrongData
                || (symptom == Symptom::Lossy && ports.iter().all(has_recurred));
            let code = if is_damage && ports.len() == 2 {
                Code::NetworkPathFaulty
            } else {
                Code::NetworkPathUnexplained
            };
            self.conclude(Conclusion::of_ports(code, symptom, ports));
        }
    }

    /// The ports of these flows have passed, so none of them is named.
    fn blame_the_way_across(&mut self, rail: &Rail) {
        let test = self.test;
        let across = test.across(rail);
        let uplinks = across.bad_uplinks();
        let mut paths = BTreeMap::<_, Vec<_>>::new();
        for flow in across.bad_paths(&uplinks) {
            let symptom = Symptom::of(test.outcomes[flow]).map(as_seen_across);
            paths.entry(symptom).or_default().push(flow);
        }
        for bad in uplinks {
            let outcomes = bad.flows.iter().map(|&flow| test.outcomes[flow]);
            let symptom = Symptom::of_most(outcomes).map_or(Symptom::Slow, as_seen_across);
            let code = code_of_set_up(symptom).unwrap_or(Code::UplinkFaulty);
            self.conclude(Conclusion {
                leaves: bad.leaves,
                flows: bad.flows,
                ..Conclusion::of_ports(code, symptom, Vec::new())
            });
        }
        for (symptom, flows) in paths {
            let symptom = symptom.unwrap_or(Symptom::Slow);
            let code = match symptom {
                Symptom::WrongData => Code::NetworkPathFaulty,
                other => code_of_set_up(other).unwrap_or(Code::NetworkPathUnexplained),
            };
            self.conclude(Conclusion {
                flows,
                ..Conclusion::of_ports(code, symptom, Vec::new())
            });
        }
    }

    /// Wrong data is never passed over, even if no other flow repeated it.
    fn report_stray_damage(&mut self) {
        let test = self.test;
        let of_damage = self.conclusions.iter();
        let of_damage = of_damage.filter(|named| named.symptom == Symptom::WrongData);
        let named_ports = of_damage.flat_map(|named| &named.ports);
        let mut named: BTreeSet<_> = named_ports.copied().collect();
        let cited = self.conclusions.iter().flat_map(|named| &named.flows);
        let cited: BTreeSet<_> = cited.map(|&flow| test.flows[flow].ports()).collect();
        for port in 0..test.layout.ports.len() {
            for flow in test.unexplained_damage(port) {
                let pair = flow.ports();
                if cited.contains(&pair) || pair.iter().any(|end| named.contains(end)) {
                    continue;
                }
                named.extend(pair);
                let code = Code::NetworkPathFaulty;
                self.conclude(Conclusion::of_ports(code, Symptom::WrongData, pair.into()));
            }
        }
    }
}

/// Across leaves, a link that is full loses packets as well, and GPU memory plays no part.
fn as_seen_across(symptom: Symptom) -> Symptom {
    match symptom {
        Symptom::Lossy | Symptom::BadFromGpuMemory => Symptom::Slow,
        other => other,
    }
}
