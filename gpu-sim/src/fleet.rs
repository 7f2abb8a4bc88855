//! Reads a fleet file.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fleet_proto::{hostlist, ids};
use serde::Deserialize;

use crate::fault::{Fault, Kind};
use crate::model::{DriverVersion, Model};
use crate::node::{CardSpec, NodeSpec};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Each node is a process, and each card two more while it is tested.
const MAX_NODES: usize = 1000;
const MAX_CARDS_A_NODE: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FleetFile {
    #[serde(default)]
    seed: u64,
    scale: Option<u64>,
    #[serde(default)]
    node: Vec<NodeGroup>,
    #[serde(default)]
    fault: Vec<toml::Table>,
    #[serde(rename = "expect")]
    _expect: Option<toml::Table>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeGroup {
    names: String,
    #[serde(default)]
    gpus: Vec<String>,
    driver: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// Each port's rate in Gbit/s, or 0 for one that is down.
    #[serde(default)]
    infiniband: Vec<u32>,
}

pub struct Fleet {
    pub(crate) nodes: Vec<NodeSpec>,
}

impl Fleet {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut text = String::new();
            std::fs::File::open(path)?
                .take(MAX_FILE_BYTES + 1)
                .read_to_string(&mut text)
                .context("save it as UTF-8 text")?;
            ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than 1 MiB");
            Self::parse(&text)
        };
        read().with_context(|| format!("cannot use the fleet file {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let file: FleetFile = toml::from_str(text)?;
        let (scale, mut random) = (file.scale.unwrap_or(4096), fastrand::Rng::with_seed(file.seed));
        ensure!(scale > 0, "`scale` must be at least 1");
        let mut nodes: Vec<NodeSpec> = Vec::new();
        for group in &file.node {
            let models = group.gpus.iter().map(|name| Model::find(name)).collect::<Result<Vec<_>>>()?;
            ensure!(models.len() <= MAX_CARDS_A_NODE, "a node has at most {MAX_CARDS_A_NODE} cards");
            let driver = DriverVersion::parse(group.driver.as_deref().unwrap_or("550.54.15"))?;
            group
                .labels
                .iter()
                .try_for_each(|(key, value)| ids::check_label(key, value))
                .map_err(anyhow::Error::msg)?;
            for name in hostlist::expand(&group.names)? {
                ids::check_node_name(&name).map_err(anyhow::Error::msg)?;
                ensure!(nodes.len() < MAX_NODES, "a fleet has at most {MAX_NODES} nodes");
                ensure!(nodes.iter().all(|node| node.name != name), "the node {name} is defined twice");
                let card = |(index, model): (u32, &Model)| CardSpec {
                    index,
                    model: model.clone(),
                    uuid: random.u128(..).to_be_bytes(),
                    scale,
                    faults: Vec::new(),
                };
                let cards = (0..).zip(&models).map(card).collect();
                nodes.push(NodeSpec {
                    name,
                    labels: group.labels.clone(),
                    driver: driver.clone(),
                    cards,
                    env: group.env.clone(),
                    infiniband: group.infiniband.clone(),
                });
            }
        }
        ensure!(!nodes.is_empty(), "it has no [[node]]");
        for (number, table) in (1..).zip(file.fault) {
            plant(&mut nodes, table).with_context(|| format!("in [[fault]] number {number}"))?;
        }
        Ok(Self { nodes })
    }
}

fn plant(nodes: &mut [NodeSpec], mut table: toml::Table) -> Result<()> {
    let on: String = table.remove("on").context("`on` is missing")?.try_into()?;
    let above_c = table.remove("above_c").map(toml::Value::try_into).transpose()?;
    if let Some(peer) = table.get_mut("peer") {
        let on_same_node = peer
            .as_str()
            .and_then(|id| id.strip_prefix(ids::node_of(&on))?.strip_prefix("/gpu")?.parse::<u32>().ok());
        *peer = on_same_node.context("`peer` must be another card of the same node")?.into();
    }
    let kind: Kind = table.try_into()?;
    for target in hostlist::expand(&on)? {
        let node = nodes.iter_mut().find(|node| node.name == ids::node_of(&target));
        let NodeSpec { name, cards, .. } =
            node.with_context(|| format!("no node is called {:?}", ids::node_of(&target)))?;
        let mut hit = cards
            .iter_mut()
            .filter(|card| target == *name || target == ids::gpu(name, card.index))
            .peekable();
        if hit.peek().is_none() {
            bail!("{target:?} names no card");
        }
        for card in hit {
            kind.check(&card.model)?;
            card.faults.push(Fault { kind, above_c });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: &str = "[[node]]\nnames = 'n[1-2]'\ngpus = ['titan xp', 'NVIDIA H200']\n";

    #[test]
    fn a_fault_lands_on_one_card_or_on_whole_nodes() {
        let faults =
            "[[fault]]\non = 'n1/gpu1,n2'\nkind = 'runs-hot'\nload_c = 85\nabove_c = 40\n[expect]\nx = 1";
        let fleet = Fleet::parse(&format!("\u{feff}{NODES}{faults}").replace('\n', "\r\n")).unwrap();
        let counts: Vec<_> =
            fleet.nodes.iter().flat_map(|node| &node.cards).map(|card| card.faults.len()).collect();
        assert_eq!(counts, [0, 1, 1, 1]);
    }

    #[test]
    fn a_mistake_is_named() {
        for (rest, message) in [
            ("[[fault]]\non = 'n3'\nkind = 'hang'", "no node is called \"n3\""),
            ("[[fault]]\non = 'n1/gpu2'\nkind = 'hang'", "names no card"),
            ("[[fault]]\non = 'n1'\nkind = 'melts'", "unknown variant `melts`"),
            ("[[fault]]\non = 'n1'\nkind = 'hang'\nbit = 3", "unknown field `bit`"),
            ("[[fault]]\non = 'n1'\nkind = 'stuck-bit'\nat = 97\nbit = 1\nvalue = 1", "from 0 to 1"),
            ("[[fault]]\non = 'n1'\nkind = 'bad-sm'\nsm = 30\nunit = 'fp32'\nrate = 1", "SMs 0 to 29"),
            ("[[node]]\nnames = 'n2'", "defined twice"),
            ("[[node]]\nnames = 'm'\ngpus = ['TITAN X']", "the nearest is \"NVIDIA TITAN Xp\""),
            ("[[node]]\nnames = 'm'\ndriver = 'new'", "not a driver version"),
        ] {
            let error = format!("{:#}", Fleet::parse(&format!("{NODES}{rest}")).err().unwrap());
            assert!(error.contains(message), "{error}");
        }
    }
}
