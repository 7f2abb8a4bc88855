//! Reads a fleet file.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fleet_proto::{hostlist, ids};
use serde::Deserialize;

use crate::card::CardSpec;
use crate::fault::{Fault, Kind};
use crate::model::{CublasVersion, DriverVersion, Model, NcclVersion};
use crate::node::NodeSpec;
use crate::profile::Profile;
use crate::recording::{RecordedCard, Recording};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Each node is a process, and each card two more while it is tested.
const MAX_NODES: usize = 1000;
const MAX_CARDS_A_NODE: usize = 16;
const USUAL_SCALE: u64 = 4096;
const USUAL_DRIVER: &str = "550.54.15";

/// The top level of a fleet file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FleetFile {
    #[serde(default)]
    seed: u64,
    scale: Option<u64>,
    #[serde(default)]
    node: Vec<NodeGroup>,
    /// These stay plain tables at first, since `on` and `above_c` belong to no [`Kind`].
    #[serde(default)]
    fault: Vec<toml::Table>,
    /// The right answers of a scored case, which the simulator must not act on.
    #[serde(rename = "expect")]
    _expect: Option<toml::Table>,
}

/// A `[[node]]` table, which describes one node or several that are alike.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeGroup {
    names: String,
    #[serde(default)]
    gpus: Vec<String>,
    /// A dump of `nvidia-smi -q`, in place of `gpus`.
    recording: Option<PathBuf>,
    /// Which of the dumps in that file to take, counted from 1.
    reading: Option<usize>,
    driver: Option<String>,
    cublas: Option<String>,
    nccl: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// Each port's rate in Gbit/s, or 0 for one that is down.
    #[serde(default)]
    infiniband: Vec<u32>,
}

/// The cards that each node of a group has, and the driver that they are under.
struct Hardware {
    driver: DriverVersion,
    /// The cards that are given by their model. A group has these or recorded ones.
    models: Vec<Model>,
    recorded: Vec<RecordedCard>,
}

impl NodeGroup {
    /// The path of a recording counts from `folder`.
    fn hardware(&self, folder: &Path) -> Result<Hardware> {
        let Some(recording) = &self.recording else {
            ensure!(self.reading.is_none(), "`reading` needs a `recording`");
            let models = self.gpus.iter().map(|name| Model::find(name));
            return Ok(Hardware {
                models: models.collect::<Result<_>>()?,
                driver: DriverVersion::parse(self.driver.as_deref().unwrap_or(USUAL_DRIVER))?,
                recorded: Vec::new(),
            });
        };
        ensure!(
            self.gpus.is_empty(),
            "a node has `gpus` or a `recording`, not both"
        );
        let path = folder.join(recording);
        self.recorded_hardware(&path)
            .with_context(|| format!("cannot use the recording {}", path.display()))
    }

    fn recorded_hardware(&self, path: &Path) -> Result<Hardware> {
        let recording = Recording::read(path, self.reading.unwrap_or(1))?;
        let driver = self.driver.as_deref().or(recording.driver.as_deref());
        let driver = DriverVersion::parse(driver.unwrap_or(USUAL_DRIVER))?;
        Ok(Hardware {
            recorded: recording.cards(&driver)?,
            models: Vec::new(),
            driver,
        })
    }
}

/// Makes a fleet's nodes, group by group.
struct Builder {
    nodes: Vec<NodeSpec>,
    scale: u64,
    random: fastrand::Rng,
    /// The UUIDs from recordings that cards have been given so far.
    recorded_uuids: HashSet<u128>,
}

impl Builder {
    fn add_group(&mut self, group: &NodeGroup, folder: &Path) -> Result<()> {
        let hardware = group.hardware(folder)?;
        let cublas = group.cublas.as_deref().map(CublasVersion::parse);
        let cublas = cublas.transpose()?;
        let nccl = group.nccl.as_deref().map(NcclVersion::parse).transpose()?;
        ensure!(
            hardware.models.len() + hardware.recorded.len() <= MAX_CARDS_A_NODE,
            "a node has at most {MAX_CARDS_A_NODE} cards"
        );
        for (key, value) in &group.labels {
            ids::check_label(key, value)?;
        }

        for name in hostlist::expand(&group.names)? {
            ids::check_node_name(&name)?;
            let has_room = self.nodes.len() < MAX_NODES;
            ensure!(has_room, "a fleet has at most {MAX_NODES} nodes");
            let is_new = self.nodes.iter().all(|node| node.name != name);
            ensure!(is_new, "the node {name} is defined twice");
            let cards = self.cards_of_one_node(&hardware);
            self.nodes.push(NodeSpec {
                name,
                labels: group.labels.clone(),
                driver: hardware.driver.clone(),
                cublas,
                nccl,
                cards,
                env: group.env.clone(),
                infiniband: group.infiniband.clone(),
            });
        }
        Ok(())
    }

    fn cards_of_one_node(&mut self, hardware: &Hardware) -> Vec<CardSpec> {
        let scale = self.scale;
        let mut cards = Vec::new();
        for (index, model) in (0..).zip(&hardware.models) {
            let uuid = self.random.u128(..);
            let profile = Profile::of_model(model, &hardware.driver, index, uuid as u64);
            cards.push(CardSpec::new(index, model.clone(), profile, uuid, scale));
        }
        for (index, card) in (0..).zip(&hardware.recorded) {
            // Several nodes may share a recording, and scrubbed recordings share their UUIDs.
            let uuid = match card.uuid {
                Some(uuid) if self.recorded_uuids.insert(uuid) => uuid,
                _ => self.random.u128(..),
            };
            let model = card.model.clone();
            let profile = card.profile.clone();
            cards.push(CardSpec::new(index, model, profile, uuid, scale));
        }
        cards
    }
}

/// The nodes of a fleet file, with their cards and faults. `docs/simulator.md` has the format.
pub struct Fleet {
    pub(crate) nodes: Vec<NodeSpec>,
}

impl Fleet {
    /// Reads a fleet file. The paths of its recordings count from its own folder.
    pub fn read(path: &Path) -> Result<Self> {
        let folder = path.parent().unwrap_or(path);
        let fleet = read_text(path).and_then(|text| Self::parse_in(&text, folder));
        fleet.with_context(|| format!("cannot use the fleet file {}", path.display()))
    }

    /// Reads the text of a fleet file. The paths of its recordings count from the working folder.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_in(text, Path::new(""))
    }

    fn parse_in(text: &str, folder: &Path) -> Result<Self> {
        let file: FleetFile = toml::from_str(text)?;
        let scale = file.scale.unwrap_or(USUAL_SCALE);
        ensure!(scale > 0, "`scale` must be at least 1");
        let mut builder = Builder {
            nodes: Vec::new(),
            scale,
            random: fastrand::Rng::with_seed(file.seed),
            recorded_uuids: HashSet::new(),
        };
        for group in &file.node {
            builder.add_group(group, folder)?;
        }

        let mut nodes = builder.nodes;
        ensure!(!nodes.is_empty(), "it has no [[node]]");
        for (number, table) in (1..).zip(file.fault) {
            plant(&mut nodes, table).with_context(|| format!("in [[fault]] number {number}"))?;
        }
        Ok(Self { nodes })
    }
}

fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    let mut start = std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1);
    let bytes = start.read_to_string(&mut text);
    let bytes = bytes.context("save it as UTF-8 text")?;
    ensure!(bytes as u64 <= MAX_FILE_BYTES, "it is larger than 1 MiB");
    Ok(text)
}

/// Gives the fault of one `[[fault]]` table to every card that the table names.
fn plant(nodes: &mut [NodeSpec], mut table: toml::Table) -> Result<()> {
    let on: String = table.remove("on").context("`on` is missing")?.try_into()?;
    let above_c = table.remove("above_c").map(toml::Value::try_into);
    let above_c = above_c.transpose()?;
    if let Some(peer) = table.get_mut("peer") {
        let index = index_on_node(peer, ids::node_of(&on));
        let index = index.context("`peer` must be another card of the same node")?;
        *peer = index.into();
    }
    let kind: Kind = table.try_into()?;

    for target in hostlist::expand(&on)? {
        let name = ids::node_of(&target);
        let node = nodes.iter_mut().find(|node| node.name == name);
        let node = node.with_context(|| format!("no node is called {name:?}"))?;
        let mut names_a_card = false;
        for card in &mut node.cards {
            if target == name || target == ids::gpu(name, card.index) {
                kind.check(&card.model, &node.driver)?;
                card.faults.push(Fault { kind, above_c });
                names_a_card = true;
            }
        }
        ensure!(names_a_card, "{target:?} names no card");
    }
    Ok(())
}

/// The index of the card with this id, if the id is that of a card of the node.
fn index_on_node(id: &toml::Value, node: &str) -> Option<u32> {
    let index = id.as_str()?.strip_prefix(node)?.strip_prefix("/gpu")?;
    index.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: &str = "[[node]]\nnames = 'n[1-2]'\ngpus = ['titan xp', 'NVIDIA H200']\n";

    #[test]
    fn a_fault_lands_on_one_card_or_on_whole_nodes() {
        let faults = "[[fault]]\non = 'n1/gpu1,n2'\nkind = 'runs-hot'\nload_c = 85\n\
                      above_c = 40\n[expect]\nx = 1";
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
            ("[[node]]\nnames = 'm'\nnccl = '2'", "not an NCCL version"),
            (
                "[[fault]]\non = 'n1'\nkind = 'nccl-error'\ncode = 0",
                "from 1 to 6",
            ),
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
