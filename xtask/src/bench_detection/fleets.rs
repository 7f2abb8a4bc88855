//! The seeded fleets: four nodes of two cards with one fault each, and a sound node.

use fleet_diagnosis::Cause;

pub const FAULTS_A_FLEET: usize = 4;
pub const SOUND_NODE: &str = "sound";

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// gpu1 alone, so gpu0 is sound.
    Card,
    /// gpu1, which then has no id: the finding names its node.
    Slot,
    BothCards,
}

pub struct Kind {
    pub name: &'static str,
    /// With `AT`, `NEAR`, `FAR`, `BIT`, `VALUE`, `SM`, `HOT` and `NODE` still to be chosen.
    keys: &'static str,
    pub reach: Reach,
    /// What the finding has to say.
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

/// A `;` parts two faults.
pub const KINDS: [Kind; 30] = [
    card(
        "stuck bit",
        "kind = 'stuck-bit', at = AT, bit = BIT, value = VALUE",
    ),
    card(
        "stuck bit, only when hot",
        "kind = 'runs-hot', load_c = 85; kind = 'stuck-bit', at = AT, bit = BIT, value = VALUE, above_c = 80",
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

/// With their SMs and slowdown temperatures. Those with tensor cores come last, and the very last has ECC.
const MODELS: [(&str, u32, u32); 5] = [
    ("GeForce GTX 1080 Ti", 28, 93),
    ("TITAN Xp", 30, 93),
    ("GeForce RTX 2080 Ti", 68, 93),
    ("GeForce RTX 3060", 28, 95),
    ("A10", 72, 93),
];

/// The nodes with a fault. Every kind comes equally often, and in other company each time.
pub fn planted(fleet: usize) -> Vec<(String, &'static Kind)> {
    let faults = fleet * FAULTS_A_FLEET..(fleet + 1) * FAULTS_A_FLEET;
    faults
        .map(|fault| (format!("n{fault}"), &KINDS[fault % KINDS.len()]))
        .collect()
}

pub fn file(fleet: usize) -> String {
    let mut random = fastrand::Rng::with_seed(fleet as u64);
    let planted = planted(fleet);
    let has = |word: &str| planted.iter().any(|(_, kind)| kind.name.contains(word));
    let (model, sms, slowdown_c) = MODELS[match () {
        () if has("ECC") => 4,
        () if has("tensor") => random.usize(2..4),
        () => random.usize(..4),
    }];
    let node = |name: &str, cards| {
        format!(
            "[[node]]\nnames = '{name}'\ngpus = {:?}\n",
            vec![model; cards]
        )
    };
    let mut text = format!("seed = {fleet}\n{}", node(SOUND_NODE, 3));
    text.extend(planted.iter().map(|(name, _)| node(name, 2)));
    for (name, kind) in &planted {
        let at = 0.03 + 0.96 * random.f64();
        let choices = [
            ("NEAR", at + if random.bool() { 0.0044 } else { -0.0044 }),
            ("FAR", 0.03 + 0.96 * random.f64()),
            ("AT", at),
            ("BIT", random.u32(..64).into()),
            ("VALUE", random.u32(..2).into()),
            ("SM", random.u32(..sms).into()),
            ("HOT", (slowdown_c + 1).into()),
        ];
        let keys = choices
            .iter()
            .fold(kind.keys.replace("NODE", name), |keys, (from, to)| {
                keys.replace(from, &to.to_string())
            });
        let whole_node = kind.reach == Reach::BothCards && !keys.contains("peer");
        let on = if whole_node {
            name.clone()
        } else {
            format!("{name}/gpu1")
        };
        text.extend(
            keys.split("; ")
                .map(|keys| format!("[[fault]]\non = '{on}'\n{}\n", keys.replace(", ", "\n"))),
        );
    }
    text
}
