//! Reads a fleet file.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fleet_proto::{hostlist, ids};
use serde::Deserialize;

use crate::fault::{Fault, Kind};
use crate::model::{CublasVersion, DriverVersion, Model};
use crate::node::{CardSpec, NodeSpec};
use crate::profile::Profile;
use crate::recording::{RecordedCard, Recording};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Each node is a process, and each card two more while it is tested.
const MAX_NODES: usize = 1000;
const MAX_CARDS_A_NODE: usize = 16;
const USUAL_DRIVER: &str = "550.54.15";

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
    /// A dump of `nvidia-smi -q` in place of `gpus`, and which of the dumps in that file.
    recording: Option<PathBuf>,
    reading: Option<usize>,
    driver: Option<String>,
    cublas: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// Each port's rate in Gbit/s, or 0 for one that is down.
    #[serde(default)]
    infiniband: Vec<u32>,
}

impl NodeGroup {
    /// The driver, and the cards of the recording if there is one.
    fn driver_and_recorded(&self, folder: &Path) -> Result<(DriverVersion, Vec<RecordedCard>)> {
        let stated = self.driver.as_deref();
        let Some(path) = self.recording.as_ref().map(|path| folder.join(path)) else {
            ensure!(self.reading.is_none(), "`reading` needs a `recording`");
            return Ok((
                DriverVersion::parse(stated.unwrap_or(USUAL_DRIVER))?,
                Vec::new(),
            ));
        };
        ensure!(
            self.gpus.is_empty(),
            "a node has `gpus` or a `recording`, not both"
        );
        let read = || -> Result<_> {
            let recording = Recording::read(&path, self.reading.unwrap_or(1))?;
            let driver = DriverVersion::parse(
                stated
                    .or(recording.driver.as_deref())
                    .unwrap_or(USUAL_DRIVER),
            )?;
            let cards = recording.cards(&driver)?;
            Ok((driver, cards))
        };
        read().with_context(|| format!("cannot use the recording {}", path.display()))
    }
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
            ensure!(
                text.len() as u64 <= MAX_FILE_BYTES,
                "it is larger than 1 MiB"
            );
            Self::parse_in(&text, path.parent().unwrap_or(path))
        };
        read().with_context(|| format!("cannot use the fleet file {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_in(text, Path::new(""))
    }

    /// The paths of recordings count from `folder`.
    fn parse_in(text: &str, folder: &Path) -> Result<Self> {
        let file: FleetFile = toml::from_str(text)?;
        let scale = file.scale.unwrap_or(4096);
        let mut random = fastrand::Rng::with_seed(file.seed);
        ensure!(scale > 0, "`scale` must be at least 1");
        let mut nodes: Vec<NodeSpec> = Vec::new();
        let mut uuids = HashSet::new();
        for group in &file.node {
            let models = group
                .gpus
                .iter()
                .map(|name| Model::find(name))
                .collect::<Result<Vec<_>>>()?;
            let (driver, recorded) = group.driver_and_recorded(folder)?;
            let cublas = group
                .cublas
                .as_deref()
                .map(CublasVersion::parse)
                .transpose()?;
            ensure!(
                models.len() + recorded.len() <= MAX_CARDS_A_NODE,
                "a node has at most {MAX_CARDS_A_NODE} cards"
            );
            group
                .labels
                .iter()
                .try_for_each(|(key, value)| ids::check_label(key, value))
                .map_err(anyhow::Error::msg)?;
            for name in hostlist::expand(&group.names)? {
                ids::check_node_name(&name).map_err(anyhow::Error::msg)?;
                ensure!(
                    nodes.len() < MAX_NODES,
                    "a fleet has at most {MAX_NODES} nodes"
                );
                ensure!(
                    nodes.iter().all(|node| node.name != name),
                    "the node {name} is defined twice"
                );
                let mut cards = Vec::new();
                for (index, model) in (0..).zip(&models) {
                    let uuid = random.u128(..);
                    let profile = Profile::of_model(model, &driver, index, uuid as u64);
                    cards.push(CardSpec::new(index, model.clone(), profile, uuid, scale));
                }
                for (index, card) in (0..).zip(&recorded) {
                    // Several nodes may share a recording, and scrubbed ones share their UUIDs.
                    let uuid = card
                        .uuid
                        .filter(|&uuid| uuids.insert(uuid))
                        .unwrap_or_else(|| random.u128(..));
                    cards.push(CardSpec::new(
                        index,
                        card.model.clone(),
                        card.profile.clone(),
                        uuid,
                        scale,
                    ));
                }
                nodes.push(NodeSpec {
                    name,
                    labels: group.labels.clone(),
                    driver: driver.clone(),
                    cublas,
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
    let above_c = table
        .remove("above_c")
        .map(toml::Value::try_into)
        .transpose()?;
    if let Some(peer) = table.get_mut("peer") {
        let on_same_node = peer.as_str().and_then(|id| {
            id.strip_prefix(ids::node_of(&on))?
                .strip_prefix("/gpu")?
                .parse::<u32>()
                .ok()
        });
        *peer = on_same_node
            .context("`peer` must be another card of the same node")?
            .into();
    }
    let kind: Kind = table.try_into()?;
    for target in hostlist::expand(&on)? {
        let node = nodes
            .iter_mut()
            .find(|node| node.name == ids::node_of(&target));
        let NodeSpec {
            name,
            cards,
            driver,
            ..
        } = node.with_context(|| format!("no node is called {:?}", ids::node_of(&target)))?;
        let mut hit = cards
            .iter_mut()
            .filter(|card| target == *name || target == ids::gpu(name, card.index))
            .peekable();
        if hit.peek().is_none() {
            bail!("{target:?} names no card");
        }
        for card in hit {
            kind.check(&card.model, driver)?;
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
        let faults = "[[fault]]\non = 'n1/gpu1,n2'\nkind = 'runs-hot'\nload_c = 85\nabove_c = 40\n[expect]\nx = 1";
        let fleet =
            Fleet::parse(&format!("\u{feff}{NODES}{faults}").replace('\n', "\r\n")).unwrap();
        let counts: Vec<_> = fleet
            .nodes
            .iter()
            .flat_map(|node| &node.cards)
            .map(|card| card.faults.len())
            .collect();
        assert_eq!(counts, [0, 1, 1, 1]);
    }

    #[test]
    fn a_mistake_is_named() {
        for (rest, message) in [
            (
                "[[fault]]\non = 'n3'\nkind = 'hang'",
                "no node is called \"n3\"",
            ),
            ("[[fault]]\non = 'n1/gpu2'\nkind = 'hang'", "names no card"),
            (
                "[[fault]]\non = 'n1'\nkind = 'melts'",
                "unknown variant `melts`",
            ),
            (
                "[[fault]]\non = 'n1'\nkind = 'hang'\nbit = 3",
                "unknown field `bit`",
            ),
            (
                "[[fault]]\non = 'n1'\nkind = 'stuck-bit'\nat = 97\nbit = 1\nvalue = 1",
                "from 0 to 1",
            ),
            (
                "[[fault]]\non = 'n1'\nkind = 'bad-sm'\nsm = 30\nunit = 'fp32'\nrate = 1",
                "SMs 0 to 29",
            ),
            ("[[node]]\nnames = 'n2'", "defined twice"),
            (
                "[[node]]\nnames = 'm'\ngpus = ['TITAN X']",
                "the nearest is \"NVIDIA TITAN Xp\"",
            ),
            (
                "[[node]]\nnames = 'm'\ndriver = 'new'",
                "not a driver version",
            ),
            (
                "[[node]]\nnames = 'm'\nrecording = 'absent.xml'",
                "cannot use the recording absent.xml",
            ),
            (
                "[[fault]]\non = 'n1/gpu1'\nkind = 'nvlink-down'\nlinks = 19",
                "from 1 to the 18",
            ),
        ] {
            let error = format!(
                "{:#}",
                Fleet::parse(&format!("{NODES}{rest}")).err().unwrap()
            );
            assert!(error.contains(message), "{error}");
        }
    }
}
