//! The parts of the report that describe devices and their tests.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DeviceKind, DeviceSignOff, FabricState, Measurements, PortDetails, Role, Verdict};

/// A card, a host or a network port, with its verdict and all that was measured on it.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Device {
    /// `NODE/gpuN`, `NODE/host`, or for a port `NODE/NAME`.
    pub id: String,
    /// The name of its node.
    pub node: String,
    /// Whether it is a card, a host or a port.
    pub kind: DeviceKind,
    /// What its tests say of it.
    pub verdict: Verdict,
    /// Why it did not pass: the code of its first finding.
    pub reason: Option<String>,
    /// The model of the card, of the host's processor or of the port's adapter.
    pub model: Option<String>,
    /// The card's UUID, which follows it from slot to slot.
    pub uuid: Option<String>,
    /// The address of the card or the adapter on the PCI bus.
    pub pci_address: Option<String>,
    /// The serial number on the card's label.
    pub serial: Option<String>,
    /// The name of the card's slot in its chassis.
    pub slot: Option<String>,
    /// The card's architecture, such as `sm_90`.
    pub arch: Option<String>,
    /// The size of its memory.
    pub memory_mib: Option<u64>,
    /// The version of the card's firmware.
    pub vbios: Option<String>,
    /// The power limit that is set on the card.
    pub power_limit_w: Option<u32>,
    /// How much of it the first test covered.
    pub coverage: Option<Coverage>,
    /// The result of each test, retests and controls included.
    pub tests: Vec<TestResult>,
    /// What its sensors read during its first test.
    pub telemetry: Option<Telemetry>,
    /// What it reported of itself during its first test.
    pub health: Option<Health>,
    /// How fast the card was in its first test. In the fleet's state, the latest of each speed.
    pub speeds: Option<Box<Speeds>>,
    /// Some of the wrong values that it gave.
    pub errors: Vec<WrongValue>,
    /// The devices whose retests it was the control of.
    #[serde(default)]
    pub control_for: Vec<String>,
    /// In the fleet's state, the last burn-in that tested it.
    pub tested: Option<Tested>,
    /// In the fleet's state, its passes since its last fault, the newest first. A pass is left out
    /// once a later one has asked at least as much.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub passes: Vec<Tested>,
    /// In the fleet's state, the tests that apply to a tested card or host and that it has not had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub not_tested: Vec<String>,
    /// In the fleet's state, the latest of each figure that a burn-in has measured on a card.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measured: Option<Box<Measurements>>,
    /// How it stands against `--require` and `--max-age`, if they were given and cover it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sign_off: Option<Box<DeviceSignOff>>,
    /// What is particular to a port. Other devices lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<Box<PortDetails>>,
}

impl Device {
    /// How to find the card, as in "slot 3, PCI 0000:65:00.0, serial 1234".
    pub fn whereabouts(&self) -> String {
        let parts = [
            ("slot", &self.slot),
            ("PCI", &self.pci_address),
            ("serial", &self.serial),
        ];
        let known = parts
            .into_iter()
            .filter_map(|(name, value)| Some(format!("{name} {}", value.as_ref()?)));
        known.collect::<Vec<_>>().join(", ")
    }

    /// The power that the card drew while it was heated, as a share of its power limit.
    pub fn heating_power_percent(&self) -> Option<u32> {
        match &self.measured {
            Some(latest) => latest.heating_power_percent,
            None => self.telemetry.as_ref()?.heating_power_percent,
        }
    }

    /// The highest temperature of its first test.
    pub fn peak_c(&self) -> Option<f64> {
        match &self.measured {
            Some(latest) => latest.peak_temperature_c,
            None => Some(self.telemetry.as_ref()?.temperature_c?.max),
        }
    }
}

/// A burn-in that tested a device.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Tested {
    /// The run's number.
    pub run: u64,
    /// When the run ended.
    pub time: String,
    /// The name of its suite.
    pub suite: String,
    /// Whether it had every test of the quick suite.
    pub every_test: bool,
    /// The time that the device was given. A burn-in that an older release stored lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget_seconds: Option<f64>,
    /// How many tests a card or a host was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub test_count: Option<usize>,
    /// Their names, unless `every_test` is true. For a port, the transports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tests: Vec<String>,
}

/// What a device reported of itself during its first test. What it does not report is null.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Health {
    /// How many memory errors ECC corrected during the test.
    pub ecc_corrected: Option<u64>,
    /// How many uncorrectable memory errors it had during the test.
    pub ecc_uncorrected: Option<u64>,
    /// How many packets its PCIe link replayed during the test.
    pub pcie_replays: Option<u64>,
    /// How many errors its NVLinks counted during the test.
    pub nvlink_errors: Option<u64>,
    /// How many pages of memory it has retired in its life.
    pub retired_pages: Option<u64>,
    /// How many rows of memory it has replaced by spares in its life.
    pub remapped_rows: Option<u64>,
    /// Whether it has failed to replace a row.
    pub remap_failed: Option<bool>,
    /// Whether its SRAM is past NVIDIA's threshold of errors. The driver tells only an agent that
    /// runs as root.
    pub sram_threshold_exceeded: Option<bool>,
    /// How many PCIe lanes it had under load.
    pub pcie_width: Option<u32>,
    /// The highest PCIe generation that it reached under load.
    pub pcie_generation: Option<u32>,
    /// How many of its NVLinks are up.
    pub nvlinks_active: Option<u32>,
    /// Whether a memory channel or a TPC waits for a reset to be replaced by a spare.
    pub part_repair_pending: Option<bool>,
    /// Whether the driver calls its memory unrepairable.
    pub unrepairable_memory: Option<bool>,
    /// NVML's number for what the driver asks for: 0 nothing, 1 a reset, 2 a reboot.
    pub recovery_action: Option<u32>,
    /// The state of its NVSwitch fabric.
    pub fabric: Option<FabricState>,
}

/// How fast a card was. A speed that was not measured is null.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Speeds {
    /// Its memory, in the march test.
    pub memory_gb_per_s: Option<Speed>,
    /// Its fp32 arithmetic, in the matmul test.
    pub fp32_gflop_per_s: Option<Speed>,
    /// Its tensor cores in fp16, with fleetctl's own kernel.
    pub tensor_gflop_per_s: Option<Speed>,
    /// Copies with the host, each way.
    pub pcie_gb_per_s: Option<Speed>,
    /// Copies with the card that it reaches fastest, each way.
    pub peer_gb_per_s: Option<Speed>,
}

impl Speeds {
    /// The names of the fields, in the order of [`Self::all`].
    pub const NAMES: [&str; 5] = [
        "memory_gb_per_s",
        "fp32_gflop_per_s",
        "tensor_gflop_per_s",
        "pcie_gb_per_s",
        "peer_gb_per_s",
    ];

    /// Every speed, in the order of the fields.
    pub fn all(&self) -> [Option<Speed>; 5] {
        [
            self.memory_gb_per_s,
            self.fp32_gflop_per_s,
            self.tensor_gflop_per_s,
            self.pcie_gb_per_s,
            self.peer_gb_per_s,
        ]
    }
}

/// One speed, with the figures to compare it with.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Speed {
    /// What the card reached.
    pub measured: f32,
    /// The card's peak, which no real work reaches.
    pub rated: Option<f32>,
    /// The median of the cards of its model, if the run has others.
    pub peers: Option<f32>,
}

/// The result of the copies between two cards.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LinkResult {
    /// The two cards.
    pub devices: Vec<String>,
    /// Whether the copies went from card to card. Otherwise they went through the host.
    pub direct: Option<bool>,
    /// How many words were checked.
    pub checked: u64,
    /// How many of them were wrong.
    pub wrong: u64,
    /// How fast the copies were.
    pub gb_per_s: Option<f64>,
}

/// How much of a device a test covered.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Coverage {
    /// The memory that was tested.
    pub tested_bytes: u64,
    /// The memory that was free before the test.
    pub free_bytes: u64,
    /// All of the device's memory.
    pub total_bytes: u64,
    /// The memory that was left free on purpose, as for a desktop.
    pub headroom_bytes: u64,
    /// How many SMs or cores it has.
    pub units: u32,
    /// The kind of code that ran, such as `ptx` or the host's instruction set.
    pub code_path: String,
}

/// The result of one test on one device.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct TestResult {
    /// The test's name.
    pub name: String,
    /// Why the test was run.
    pub role: Role,
    /// How many rounds it ran.
    pub rounds: u64,
    /// How many rounds gave a wrong value.
    pub failed_rounds: u64,
    /// How many values were checked.
    pub checked: u64,
    /// How many of them were wrong.
    pub wrong: u64,
    /// How many errors were planted, to prove that the check works.
    pub planted: u64,
    /// How many of those the check caught.
    pub planted_caught: u64,
    /// How long it worked, by the device's own timers, which the rates use too.
    pub seconds: f64,
    /// The rate at which it moved data.
    pub gb_per_s: Option<f64>,
    /// The rate at which it computed.
    pub gflop_per_s: Option<f64>,
}

/// The range of a sensor's readings.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Spread {
    /// The lowest reading.
    pub min: f64,
    /// The mean of the readings.
    pub mean: f64,
    /// The highest reading.
    pub max: f64,
}

/// What a card's sensors read during its first test. What the card does not report is null.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Telemetry {
    /// The temperature of its chip.
    pub temperature_c: Option<Spread>,
    /// The power that it drew.
    pub power_w: Option<Spread>,
    /// The clock of its SMs.
    pub sm_clock_mhz: Option<Spread>,
    /// The clock of its memory.
    pub memory_clock_mhz: Option<Spread>,
    /// The speed that its fan was set to, which a jammed fan reports too.
    pub fan_percent: Option<Spread>,
    /// How much of its memory was in use.
    pub used_mib: Option<Spread>,
    /// Every reason that the driver gave for holding its clocks down.
    pub throttle_reasons: Option<Vec<String>>,
    /// The temperature at which heating ended and testing began.
    pub heated_to_c: Option<i32>,
    /// Whether the temperature had stopped rising by then.
    pub levelled: Option<bool>,
    /// The load that drew the most power, and so was used for heating.
    pub heater: Option<String>,
    /// The mean power while heating.
    pub heating_power_w: Option<u32>,
    /// That power as a share of the power limit.
    pub heating_power_percent: Option<u32>,
    /// The highest temperature of its memory.
    pub max_memory_temperature_c: Option<i32>,
    /// The lowest T.Limit: the degrees that were left until the driver throttles.
    pub min_margin_c: Option<i32>,
    /// How far below its top clock the card ran while heat held it back.
    pub clock_lost_to_heat_percent: Option<f64>,
    /// The readings over time.
    #[serde(default)]
    pub series: Series,
}

/// A card's readings over time, in up to 40 steps. The first four lists have one entry for each
/// step.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Series {
    /// When each step ended, counted from the first reading.
    pub seconds: Vec<f32>,
    /// The highest temperature in each step.
    pub temperature_c: Vec<Option<u16>>,
    /// The mean power in each step.
    pub power_w: Vec<Option<u16>>,
    /// The mean clock of the SMs in each step.
    pub sm_clock_mhz: Vec<Option<u16>>,
    /// The seconds at which wrong values, Xids or a bad end came.
    pub errors_at: Vec<f32>,
}

/// One value that a device got wrong.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct WrongValue {
    /// The test that found it.
    pub test: String,
    /// Why that test was run.
    pub role: Role,
    /// The round in which it was found.
    pub round: u64,
    /// For memory, the bytes from the start of the memory under test.
    pub offset: Option<u64>,
    /// The right value, in hexadecimal because JSON numbers lose bits.
    pub expected: String,
    /// The value that the device gave, in hexadecimal.
    pub got: String,
    /// The SM or core that computed or read it.
    pub unit: Option<u32>,
    /// The part of that SM, where a vote named it.
    pub part: Option<String>,
    /// The card's temperature at the time.
    pub temperature_c: Option<i32>,
}
