//! One simulated node, as every process on it finds it in the node's folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::fault::{Fault, Kind};
use crate::model::{CublasVersion, DriverVersion, Model};
use crate::profile::Profile;
use crate::state::CardState;

/// Names the folder of the node that a process is on.
pub const NODE_VARIABLE: &str = "GPU_SIM_NODE";
/// Names the folder of all nodes, for a process that has been given only some cards' UUIDs.
pub const FLEET_VARIABLE: &str = "GPU_SIM_FLEET";
/// Of a card that holds its temperature target: below its boost, and above its base clock.
pub const TARGET_SPEED: f64 = 0.85;
pub const SPEC_FILE: &str = "node.json";

#[derive(Clone, Deserialize, Serialize)]
pub struct NodeSpec {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub driver: DriverVersion,
    pub cublas: Option<CublasVersion>,
    pub cards: Vec<CardSpec>,
    pub env: BTreeMap<String, String>,
    pub infiniband: Vec<u32>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct CardSpec {
    pub index: u32,
    pub model: Model,
    pub profile: Profile,
    pub uuid: [u8; 16],
    pub scale: u64,
    pub faults: Vec<Fault>,
}

impl CardSpec {
    pub fn new(index: u32, model: Model, profile: Profile, uuid: u128, scale: u64) -> Self {
        Self {
            index,
            model,
            profile,
            uuid: uuid.to_be_bytes(),
            scale,
            faults: Vec::new(),
        }
    }

    pub fn uuid_text(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid));
        format!(
            "GPU-{}-{}-{}-{}-{}",
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..]
        )
    }

    pub fn seed(&self) -> u64 {
        u128::from_be_bytes(self.uuid) as u64
    }

    /// The memory that CUDA sees.
    pub fn scaled_bytes(&self) -> u64 {
        (self.profile.memory_mib << 20) / self.scale / 512 * 512
    }

    /// Half of all cards have a gap in their SM ids.
    pub fn sm_id(&self, sm: u32) -> u32 {
        sm + if self.seed() % 2 == 1 && sm >= self.model.sm_count * 3 / 4 {
            2
        } else {
            0
        }
    }

    /// The faults that act at this temperature.
    pub fn acting(&self, temperature_c: f64) -> impl Iterator<Item = Kind> {
        self.faults
            .iter()
            .filter(move |fault| fault.above_c.is_none_or(|above| temperature_c > above))
            .map(|fault| fault.kind)
    }

    pub fn find<T>(&self, pick: impl Fn(Kind) -> Option<T>) -> Option<T> {
        self.faults.iter().find_map(|fault| pick(fault.kind))
    }

    pub fn wired_lanes(&self) -> u32 {
        self.find(|it| {
            if let Kind::WiredLanes { width } = it {
                Some(width)
            } else {
                None
            }
        })
        .unwrap_or(self.profile.wired_lanes)
    }

    /// Under load.
    pub fn lanes(&self) -> u32 {
        self.find(|it| {
            if let Kind::NarrowLink { width } = it {
                Some(width)
            } else {
                None
            }
        })
        .unwrap_or(self.wired_lanes())
    }

    pub fn nvlinks_up(&self) -> u32 {
        let down = self.find(|it| {
            if let Kind::NvlinkDown { links } = it {
                Some(links.unwrap_or(1))
            } else {
                None
            }
        });
        self.model.nvlinks().saturating_sub(down.unwrap_or(0))
    }

    /// As a share of the usual.
    pub fn nvlink_speed(&self) -> f64 {
        self.find(|it| {
            if let Kind::NvlinkSlow { speed } = it {
                Some(speed)
            } else {
                None
            }
        })
        .unwrap_or(1.0)
    }

    /// The share of its clock that heat leaves it, under load.
    pub fn thermal_cap(&self, temperature_c: f64) -> Option<f64> {
        self.acting(temperature_c).find_map(|it| {
            if let Kind::ThermalCap { clock } = it {
                Some(clock)
            } else {
                None
            }
        })
    }

    /// The share of its top clock that a recorded slowdown of the hardware leaves it.
    pub fn recorded_slowdown(&self) -> Option<f64> {
        let Profile {
            idle_sm_mhz,
            max_sm_mhz,
            standing_reasons,
            ..
        } = self.profile;
        let share = f64::from(idle_sm_mhz.clamp(1, max_sm_mhz)) / f64::from(max_sm_mhz);
        (standing_reasons & fleet_proto::HARDWARE_SLOWDOWN != 0).then_some(share)
    }

    pub fn is_partitioned(&self) -> bool {
        self.has(Kind::Mig {}) || self.profile.mig == Some(true)
    }

    pub fn power_limit_w(&self) -> Option<u32> {
        self.find(|it| {
            if let Kind::PowerCap { watts } = it {
                Some(watts)
            } else {
                None
            }
        })
        .or(self.profile.power_limit_w)
    }

    /// As a share of its full speed.
    pub fn speed(&self, temperature_c: f64) -> f64 {
        let share = |kind| match kind {
            Kind::Slow { speed } | Kind::ThermalCap { clock: speed } => speed,
            Kind::PowerCap { watts } => (f64::from(watts) / f64::from(self.model.tdp_w))
                .min(1.0)
                .sqrt(),
            Kind::TemperatureTarget { .. } => TARGET_SPEED,
            _ => 1.0,
        };
        self.acting(temperature_c)
            .map(share)
            .chain(self.recorded_slowdown())
            .product()
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.faults.iter().any(|fault| fault.kind == kind)
    }
}

#[derive(Clone)]
pub struct Node {
    pub folder: PathBuf,
    pub spec: NodeSpec,
}

impl Node {
    pub fn create(folder: PathBuf, spec: NodeSpec) -> io::Result<Self> {
        fs::create_dir_all(folder.join("sys/bus/pci/devices"))?;
        fs::write(folder.join(SPEC_FILE), serde_json::to_vec(&spec)?)?;
        let node = Self { folder, spec };
        fs::write(node.kernel_log(), "")?;
        for card in &node.spec.cards {
            fs::write(
                node.state_file(card),
                serde_json::to_vec(&CardState::idle(card, fleet_platform::unix_ms()))?,
            )?;
            let pci = card.profile.pci;
            let class = if card.model.is_consumer() {
                "0x030000"
            } else {
                "0x030200"
            };
            let port = format!("../../devices/pci0000:00/0000:00:{:02x}.0", card.index + 1);
            node.write_sysfs(
                &port,
                &[("max_link_width", &card.wired_lanes().to_string())],
            )?;
            // Function 1 is the card's audio device, which has the same vendor and is no GPU.
            for (function, class) in [(0, class), (1, "0x040300")] {
                let address = format!("{pci}.{function}");
                node.write_sysfs(
                    &format!("{port}/{address}"),
                    &[("vendor", "0x10de"), ("class", class)],
                )?;
                std::os::unix::fs::symlink(
                    format!("../{port}/{address}"),
                    node.sysfs().join("bus/pci/devices").join(address),
                )?;
            }
            node.write_sysfs(
                &format!("slots/{}", card.index + 1),
                &[("address", &pci.to_string())],
            )?;
            if !card.has(Kind::Missing {}) {
                std::os::unix::fs::symlink(
                    "../../../../bus/pci/drivers/nvidia",
                    node.sysfs().join(format!("bus/pci/devices/{pci}.0/driver")),
                )?;
            }
        }
        for (adapter, &rate) in node.spec.infiniband.iter().enumerate() {
            let port = format!("../../class/infiniband/mlx5_{adapter}/ports/1");
            let state = if rate > 0 { "4: ACTIVE" } else { "1: DOWN" };
            node.write_sysfs(
                &port,
                &[
                    ("state", state),
                    ("rate", &format!("{} Gb/sec (4X)", rate.max(10))),
                    ("link_layer", "InfiniBand"),
                ],
            )?;
            node.write_sysfs(
                &format!("{port}/counters"),
                &[("symbol_error", "3"), ("link_downed", "1")],
            )?;
        }
        Ok(node)
    }

    fn write_sysfs(&self, path: &str, files: &[(&str, &str)]) -> io::Result<()> {
        let folder = self.sysfs().join("bus/pci").join(path);
        fs::create_dir_all(&folder)?;
        files
            .iter()
            .try_for_each(|(name, text)| fs::write(folder.join(name), format!("{text}\n")))
    }

    pub fn of_this_process() -> Option<Self> {
        let read = |folder: PathBuf| {
            Some(Self {
                spec: serde_json::from_slice(&fs::read(folder.join(SPEC_FILE)).ok()?).ok()?,
                folder,
            })
        };
        if let Some(folder) = std::env::var_os(NODE_VARIABLE) {
            return read(folder.into());
        }
        let folders = fs::read_dir(std::env::var_os(FLEET_VARIABLE)?).ok()?;
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok()?;
        folders
            .flatten()
            .filter_map(|entry| read(entry.path()))
            .find(|node| {
                node.spec
                    .cards
                    .iter()
                    .any(|card| visible.contains(&card.uuid_text()))
            })
    }

    pub fn sysfs(&self) -> PathBuf {
        self.folder.join("sys")
    }

    /// The libraries that this node alone has.
    pub fn libraries(&self) -> PathBuf {
        self.folder.join("lib")
    }

    pub fn kernel_log(&self) -> PathBuf {
        self.folder.join("kernel.log")
    }

    fn state_file(&self, card: &CardSpec) -> PathBuf {
        self.folder.join(format!("gpu{}.json", card.index))
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.spec.cards.iter().any(|card| card.has(kind))
    }

    /// The cards that the driver shows, in NVML's order.
    pub fn shown(&self) -> impl DoubleEndedIterator<Item = &CardSpec> {
        self.spec
            .cards
            .iter()
            .filter(|card| !card.has(Kind::Missing {}) && !card.has(Kind::Withheld {}))
    }

    /// Brings a card's state up to now and changes it, under a lock that all processes share.
    pub fn update(
        &self,
        card: &CardSpec,
        change: impl FnOnce(&mut CardState),
    ) -> io::Result<CardState> {
        let file = File::options()
            .read(true)
            .write(true)
            .open(self.state_file(card))?;
        file.lock()?;
        let before = io::read_to_string(&file)?;
        let mut state: CardState = serde_json::from_str(&before)?;
        let was_lost = state.lost;
        let xids_before = state.xids.len();
        state.advance(card, fleet_platform::unix_ms());
        if state.lost && !was_lost {
            state.xids.push((79, "GPU has fallen off the bus.".into()));
        }
        change(&mut state);
        // One write that covers the old text, so that a process killed here leaves a whole state.
        file.write_all_at(
            format!("{:1$}", serde_json::to_string(&state)?, before.len()).as_bytes(),
            0,
        )?;
        for (code, text) in &state.xids[xids_before..] {
            let line = format!("NVRM: Xid (PCI:{}): {code}, {text}\n", card.profile.pci);
            // A test may have taken the log away.
            File::options()
                .append(true)
                .open(self.kernel_log())
                .and_then(|mut log| log.write_all(line.as_bytes()))
                .ok();
        }
        Ok(state)
    }
}
