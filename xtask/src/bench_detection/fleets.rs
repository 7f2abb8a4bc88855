//! The seeded fleets: four nodes of two cards with one fault each, and a sound node.

use fleet_diagnosis::Cause;

const FAULTS_PER_FLEET: usize = 4;
/// The name of the node that has no fault.
pub const SOUND_NODE: &str = "sound";

/// Which cards of its node a fault affects.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// It affects gpu1 alone, so gpu0 is sound.
    Card,
    /// It takes gpu1 away, which then has no id, so the finding names the node.
    Slot,
    /// It affects both cards.
    BothCards,
}

/// A kind of fault.
pub struct Kind {
    /// Its name in the benchmark's table.
    pub name: &'static str,
    /// Its keys in the simulator's fleet file. A `;` separates two faults, and `AT`, `NEAR`, `FAR`,
    /// `BIT`, `VALUE`, `SM`, `HOT` and `NODE` stand for values that each fleet chooses.
    keys: &'static str,
    /// Which cards it affects.
    pub reach: Reach,
    /// The cause that the finding has to give.
    pub cause: Cause,
}

const fn card(name: &'static str, keys: &'static str) -> Kind {
    Kind {
        name,
        keys,
        reach: Reach::Card,
        cause: Cause::Hardware,
    }
}

const fn driver(name: &'static str, keys: &'static str) -> Kind {
    Kind {
        name,
        keys,
        reach: Reach::BothCards,
        cause: Cause::Environment,
    }
}

/// The faults that are planted.
pub const KINDS: [Kind; 30] = [
    card(
        "stuck bit",
        "kind = 'stuck-bit', at = AT, bit = BIT, value = VALUE",
    ),
    card(
        "stuck bit, only when hot",
        "kind = 'runs-hot', load_c = 85; \
         kind = 'stuck-bit', at = AT, bit = BIT, value = VALUE, above_c = 80",
    ),
    card(
        "coupled bits",
        "kind = 'coupled-bits', at = AT, victim = NEAR, bit = BIT",
    ),
    card(
        "address alias",
        "kind = 'address-alias', at = AT, victim = FAR",
    ),
    card(
        "weak cell",
        "kind = 'weak-cell', at = AT, bit = BIT, hold_ms = 400",
    ),
    card("data line", "kind = 'data-line', bit = BIT, rate = 0.0001"),
    card("ECC, corrected", "kind = 'ecc-corrected', rate = 0.001"),
    card("ECC, uncorrected", "kind = 'ecc-uncorrected', at = AT"),
    card("ECC, failed remap", "kind = 'remap-failed'"),
    card("ECC, SRAM threshold", "kind = 'sram-threshold'"),
    card(
        "bad SM: int",
        "kind = 'bad-sm', sm = SM, unit = 'int', rate = 0.002",
    ),
    card(
        "bad SM: fp32",
        "kind = 'bad-sm', sm = SM, unit = 'fp32', rate = 0.002",
    ),
    card(
        "bad SM: fp64",
        "kind = 'bad-sm', sm = SM, unit = 'fp64', rate = 0.002",
    ),
    card(
        "bad SM: shared memory",
        "kind = 'bad-sm', sm = SM, unit = 'shared', rate = 0.002",
    ),
    card(
        "bad SM: tensor",
        "kind = 'bad-sm', sm = SM, unit = 'tensor', rate = 0.002",
    ),
    card(
        "bad SM: subnormal fp32",
        "kind = 'bad-sm', sm = SM, unit = 'fp32', rate = 0.01, values = 'subnormal'",
    ),
    card("held back by heat", "kind = 'thermal-cap', clock = 0.4"),
    card("throttles", "kind = 'runs-hot', load_c = HOT"),
    card("fan stopped", "kind = 'fan-stopped'"),
    card("slow", "kind = 'slow', speed = 0.75"),
    card("falls off the bus", "kind = 'falls-off-bus', after_s = 1"),
    card("kernels hang", "kind = 'hang'"),
    Kind {
        cause: Cause::Undetermined,
        ..card("NVML hangs", "kind = 'nvml-hang'")
    },
    Kind {
        reach: Reach::Slot,
        ..card("missing", "kind = 'missing'")
    },
    card("narrow link", "kind = 'narrow-link', width = 4"),
    card(
        "damaged host copies",
        "kind = 'copy-corruption', rate = 0.0005",
    ),
    Kind {
        reach: Reach::BothCards,
        ..card(
            "damaged peer copies",
            "kind = 'copy-corruption', rate = 0.0005, peer = 'NODE/gpu0'",
        )
    },
    Kind {
        reach: Reach::BothCards,
        ..card("weak supply", "kind = 'weak-psu', cards = 2")
    },
    driver("driver mismatch", "kind = 'driver-mismatch'"),
    driver("miscompiling driver", "kind = 'miscompile', unit = 'fp32'"),
];

/// A model of card that the simulator has.
struct Model {
    name: &'static str,
    sms: u32,
    /// The temperature at which it slows itself down.
    slowdown_c: u32,
}

const fn model(name: &'static str, sms: u32, slowdown_c: u32) -> Model {
    Model {
        name,
        sms,
        slowdown_c,
    }
}

const WITHOUT_ECC: [Model; 4] = [
    model("GeForce GTX 1080 Ti", 28, 93),
    model("TITAN Xp", 30, 93),
    model("GeForce RTX 2080 Ti", 68, 93),
    model("GeForce RTX 3060", 28, 95),
];
/// The models from this index on have tensor cores.
const FIRST_WITH_TENSOR_CORES: usize = 2;
const WITH_ECC: Model = model("A10", 72, 93);

/// How far a coupled bit lies from the one that disturbs it, as a fraction of the memory.
const NEAR_DISTANCE: f64 = 0.0044;

/// A fault in one fleet.
pub struct Planted {
    /// The node that has it.
    pub node: String,
    /// What it is.
    pub kind: &'static Kind,
}

/// The faults of a fleet. Every kind comes equally often, and in other company each time.
pub fn planted(fleet: usize) -> Vec<Planted> {
    let numbers = fleet * FAULTS_PER_FLEET..(fleet + 1) * FAULTS_PER_FLEET;
    let plant = |number: usize| Planted {
        node: format!("n{number}"),
        kind: &KINDS[number % KINDS.len()],
    };
    numbers.map(plant).collect()
}

/// The simulator's file for a fleet.
pub fn file(fleet: usize) -> String {
    let mut random = fastrand::Rng::with_seed(fleet as u64);
    let faults = planted(fleet);
    let model = choose_model(&faults, &mut random);
    let node = |name: &str, cards: usize| {
        let gpus = vec![model.name; cards];
        format!("[[node]]\nnames = '{name}'\ngpus = {gpus:?}\n")
    };
    let mut text = format!("seed = {fleet}\n{}", node(SOUND_NODE, 3));
    for fault in &faults {
        text += &node(&fault.node, 2);
    }
    for fault in &faults {
        text += &fault_tables(fault, model, &mut random);
    }
    text
}

/// A model that has the parts that these faults are in.
fn choose_model(faults: &[Planted], random: &mut fastrand::Rng) -> &'static Model {
    let has = |part: &str| faults.iter().any(|fault| fault.kind.name.contains(part));
    if has("ECC") {
        &WITH_ECC
    } else if has("tensor") {
        &WITHOUT_ECC[random.usize(FIRST_WITH_TENSOR_CORES..WITHOUT_ECC.len())]
    } else {
        &WITHOUT_ECC[random.usize(..WITHOUT_ECC.len())]
    }
}

/// A place in memory, as a fraction of it, that keeps clear of both ends.
fn random_place(random: &mut fastrand::Rng) -> f64 {
    0.03 + 0.96 * random.f64()
}

/// The `[[fault]]` tables of one fault, with its values chosen.
fn fault_tables(fault: &Planted, model: &Model, random: &mut fastrand::Rng) -> String {
    let at = random_place(random);
    let near = if random.bool() {
        at + NEAR_DISTANCE
    } else {
        at - NEAR_DISTANCE
    };
    let choices = [
        ("NEAR", near),
        ("FAR", random_place(random)),
        ("AT", at),
        ("BIT", random.u32(..64).into()),
        ("VALUE", random.u32(..2).into()),
        ("SM", random.u32(..model.sms).into()),
        ("HOT", (model.slowdown_c + 1).into()),
    ];
    let mut keys = fault.kind.keys.replace("NODE", &fault.node);
    for (placeholder, value) in choices {
        keys = keys.replace(placeholder, &value.to_string());
    }

    // A fault of a link affects both cards, but is planted on one.
    let is_of_whole_node = fault.kind.reach == Reach::BothCards && !keys.contains("peer");
    let on = if is_of_whole_node {
        fault.node.clone()
    } else {
        format!("{}/gpu1", fault.node)
    };
    let mut tables = String::new();
    for keys in keys.split("; ") {
        tables += &format!("[[fault]]\non = '{on}'\n{}\n", keys.replace(", ", "\n"));
    }
    tables
}
