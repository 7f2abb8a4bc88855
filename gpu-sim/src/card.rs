//! What is fixed about one simulated card: its model, its identity and its planted faults.

use serde::{Deserialize, Serialize};

use crate::fault::{Fault, Kind};
use crate::model::Model;
use crate::profile::Profile;

/// The share of its top clock at which a card holds its temperature target. That is below its
/// boost, and above its base clock.
pub const TARGET_SPEED: f64 = 0.85;
/// CUDA hands memory out in multiples of this many bytes.
pub const ALLOCATION_UNIT: u64 = 512;

/// One card, as the fleet file describes it. What changes about it is in [`crate::CardState`].
#[derive(Clone, Deserialize, Serialize)]
pub struct CardSpec {
    /// Its place in its node, in NVML's order.
    pub index: u32,
    /// The model, which gives its SMs and its speeds.
    pub model: Model,
    /// What NVML says of it at rest.
    pub profile: Profile,
    /// Its UUID, which also seeds its random choices.
    pub uuid: [u8; 16],
    /// CUDA sees its memory and its L2 divided by this, so that interpreted tests end soon.
    pub scale: u64,
    /// What has been planted in it.
    pub faults: Vec<Fault>,
}

impl CardSpec {
    /// A card with no fault yet.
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

    /// Its UUID as nvidia-smi prints it.
    pub fn uuid_text(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid));
        let groups = [
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..],
        ];
        format!("GPU-{}", groups.join("-"))
    }

    /// The seed of its random choices.
    pub fn seed(&self) -> u64 {
        u128::from_be_bytes(self.uuid) as u64
    }

    /// The size of the memory that CUDA sees.
    pub fn scaled_bytes(&self) -> u64 {
        let bytes = (self.profile.memory_mib << 20) / self.scale;
        bytes / ALLOCATION_UNIT * ALLOCATION_UNIT
    }

    /// The id by which a kernel knows the SM with this number. On half of all cards, the last
    /// quarter of the ids come after a gap.
    pub fn sm_id(&self, sm: u32) -> u32 {
        const GAP: u32 = 2;
        let has_gap = self.seed() % 2 == 1;
        let is_past_gap = has_gap && sm >= self.model.sm_count * 3 / 4;
        if is_past_gap { sm + GAP } else { sm }
    }

    /// The faults that act at this temperature.
    pub fn acting(&self, temperature_c: f64) -> impl Iterator<Item = Kind> {
        let acts = move |fault: &&Fault| fault.above_c.is_none_or(|above| temperature_c > above);
        self.faults.iter().filter(acts).map(|fault| fault.kind)
    }

    /// Whether it has this fault, and the fault acts at this temperature.
    pub fn suffers(&self, kind: Kind, temperature_c: f64) -> bool {
        self.acting(temperature_c).any(|fault| fault == kind)
    }

    /// Whether it has this fault, at whatever temperature that acts.
    pub fn has(&self, kind: Kind) -> bool {
        self.faults.iter().any(|fault| fault.kind == kind)
    }

    /// The first value that `pick` takes from one of its faults, at whatever temperature that acts.
    pub fn find<T>(&self, pick: impl Fn(Kind) -> Option<T>) -> Option<T> {
        self.faults.iter().find_map(|fault| pick(fault.kind))
    }

    /// How many PCIe lanes its slot has.
    pub fn wired_lanes(&self) -> u32 {
        let planted = self.find(|fault| match fault {
            Kind::WiredLanes { width } => Some(width),
            _ => None,
        });
        planted.unwrap_or(self.profile.wired_lanes)
    }

    /// How many PCIe lanes it uses under load.
    pub fn lanes(&self) -> u32 {
        let planted = self.find(|fault| match fault {
            Kind::NarrowLink { width } => Some(width),
            _ => None,
        });
        planted.unwrap_or(self.wired_lanes())
    }

    /// How many of its NVLinks work.
    pub fn nvlinks_up(&self) -> u32 {
        let down = self.find(|fault| match fault {
            Kind::NvlinkDown { links } => Some(links.unwrap_or(1)),
            _ => None,
        });
        self.model.nvlinks().saturating_sub(down.unwrap_or(0))
    }

    /// The speed of its NVLinks, as a share of the usual one.
    pub fn nvlink_speed(&self) -> f64 {
        let planted = self.find(|fault| match fault {
            Kind::NvlinkSlow { speed } => Some(speed),
            _ => None,
        });
        planted.unwrap_or(1.0)
    }

    /// The share of its clock that a planted thermal cap leaves it under load.
    pub fn thermal_cap(&self, temperature_c: f64) -> Option<f64> {
        self.acting(temperature_c).find_map(|fault| match fault {
            Kind::ThermalCap { clock } => Some(clock),
            _ => None,
        })
    }

    /// The temperature target that the fleet file has set, if any.
    pub fn planted_target_c(&self) -> Option<f64> {
        self.find(|fault| match fault {
            Kind::TemperatureTarget { celsius } => Some(celsius),
            _ => None,
        })
    }

    /// The share of its top clock that it has left, if its recording shows a hardware slowdown.
    pub fn recorded_slowdown(&self) -> Option<f64> {
        let profile = &self.profile;
        if profile.lasting_throttle_reasons & fleet_proto::HARDWARE_SLOWDOWN == 0 {
            return None;
        }
        let slowed_mhz = profile.idle_sm_mhz.clamp(1, profile.max_sm_mhz);
        Some(f64::from(slowed_mhz) / f64::from(profile.max_sm_mhz))
    }

    /// Whether MIG divides it, which hides the whole card from CUDA.
    pub fn is_partitioned(&self) -> bool {
        self.has(Kind::Mig {}) || self.profile.mig == Some(true)
    }

    /// The power limit in force, if the card reports one.
    pub fn power_limit_w(&self) -> Option<u32> {
        let planted = self.find(|fault| match fault {
            Kind::PowerCap { watts } => Some(watts),
            _ => None,
        });
        planted.or(self.profile.power_limit_w)
    }

    /// Its speed at this temperature, as a share of its full speed.
    pub fn speed(&self, temperature_c: f64) -> f64 {
        let mut speed = 1.0;
        for fault in self.acting(temperature_c) {
            speed *= match fault {
                Kind::Slow { speed } => speed,
                Kind::ThermalCap { clock } => clock,
                Kind::PowerCap { watts } => {
                    let power_share = f64::from(watts) / f64::from(self.model.tdp_w);
                    power_share.min(1.0).sqrt()
                }
                Kind::TemperatureTarget { .. } => TARGET_SPEED,
                _ => 1.0,
            };
        }
        speed * self.recorded_slowdown().unwrap_or(1.0)
    }
}
