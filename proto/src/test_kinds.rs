//! What the planner and the rules know of each test: its name, and the devices that it applies to.
//!
//! How a test runs is in its own file, in `stress-kernels/src/catalogue`.

use std::fmt;
use std::str::FromStr;

use crate::{Gpu, Inventory, Test};

/// The cards that a test applies to. A number is a compute capability, where 86 means 8.6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TestCards {
    /// It applies to every card.
    All,
    /// It applies to cards that have tensor cores, from this compute capability on.
    TensorCoresFrom(u32),
    /// It applies only to cards with one of these compute capabilities.
    Only(&'static [u32]),
    /// It applies to the link between two cards, and never to a card alone.
    Pairs,
}

/// The facts about one test.
#[derive(Clone, Copy)]
struct Facts {
    /// Its public name, in `--tests`, in suites and in reports.
    name: &'static str,
    /// The part of an SM that a finding names when the test gives wrong results.
    unit: &'static str,
    cards: TestCards,
    on_host: bool,
    sweeps_memory: bool,
}

impl Facts {
    /// A test of every card, which names the unit after itself.
    const fn new(name: &'static str) -> Self {
        Self {
            name,
            unit: name,
            cards: TestCards::All,
            on_host: false,
            sweeps_memory: false,
        }
    }

    const fn unit(self, unit: &'static str) -> Self {
        Self { unit, ..self }
    }

    const fn cards(self, cards: TestCards) -> Self {
        Self { cards, ..self }
    }

    const fn tensor_cores_from(self, compute_capability: u32) -> Self {
        self.cards(TestCards::TensorCoresFrom(compute_capability))
    }

    const fn on_host(mut self) -> Self {
        self.on_host = true;
        self
    }

    const fn sweeps_memory(mut self) -> Self {
        self.sweeps_memory = true;
        self
    }
}

/// Makes the list of tests and the match that gives their facts from one table, so that a test
/// that is missing from the table does not compile.
macro_rules! test_table {
    ($($test:ident => $facts:expr,)*) => {
        const ALL: &[Test] = &[$(Test::$test),*];

        const fn facts(test: Test) -> &'static Facts {
            match test {
                // A wrong product that no vote has traced to a unit is put down to fp32.
                Test::Unspecified => &const { Facts::new("unknown").unit("fp32") },
                $(Test::$test => &const { $facts },)*
            }
        }
    };
}

// A device takes its first round of each test in this order, and lists of tests are printed in it.
test_table! {
    Heat => Facts::new("heat").unit("fp32"),
    Copy => Facts::new("copy"),
    March => Facts::new("march").sweeps_memory().on_host(),
    Patterns => Facts::new("patterns").sweeps_memory().on_host(),
    Address => Facts::new("address").sweeps_memory().on_host(),
    Walking => Facts::new("walking").sweeps_memory().on_host(),
    Random => Facts::new("random").sweeps_memory().on_host(),
    Retention => Facts::new("retention").sweeps_memory(),
    Matmul => Facts::new("matmul").unit("fp32").on_host(),
    Vote => Facts::new("vote").unit("fp32").on_host(),
    Int => Facts::new("int").unit("integer"),
    Fp64 => Facts::new("fp64"),
    Fp32Ranges => Facts::new("fp32-ranges").unit("fp32"),
    Fp64Ranges => Facts::new("fp64-ranges").unit("fp64"),
    Special => Facts::new("special").unit("special-function"),
    Shared => Facts::new("shared").unit("shared-memory"),
    Atomics => Facts::new("atomics").unit("atomic"),
    TensorFp16 => Facts::new("tensor-fp16").tensor_cores_from(70),
    TensorBf16 => Facts::new("tensor-bf16").tensor_cores_from(80),
    TensorTf32 => Facts::new("tensor-tf32").tensor_cores_from(80),
    TensorInt8 => Facts::new("tensor-int8").tensor_cores_from(75),
    // Other cards accept the instruction, but have no tensor cores for it.
    TensorFp64 => Facts::new("tensor-fp64").cards(TestCards::Only(&[80, 90, 100])),
    TensorFp8 => Facts::new("tensor-fp8").tensor_cores_from(89),
    TensorEntropy => Facts::new("tensor-entropy").unit("tensor").tensor_cores_from(70),
    TensorRanges => Facts::new("tensor-ranges").unit("tensor").tensor_cores_from(70),
    Cublas => Facts::new("cublas").unit("tensor").tensor_cores_from(80),
    Pulse => Facts::new("pulse"),
    Peer => Facts::new("peer").cards(TestCards::Pairs),
}

impl Test {
    /// Every test, in the order in which a device first runs them.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        ALL.iter().copied()
    }

    /// The name that users see in `--tests`, in suites and in reports.
    pub fn name(self) -> &'static str {
        facts(self).name
    }

    /// The part of an SM that a finding names when this test gives wrong results.
    pub fn unit(self) -> &'static str {
        facts(self).unit
    }

    /// Whether the test writes and checks all of the memory that the worker has taken.
    pub fn sweeps_memory(self) -> bool {
        facts(self).sweeps_memory
    }

    /// Whether every agent has the test. A later one is sent only to an agent that lists it.
    ///
    /// This set never grows: it is what agents had before they began to list their tests.
    pub fn is_basic(self) -> bool {
        self <= Self::TensorFp64
    }

    /// Whether every built-in suite has had the test in every release. This set never grows.
    pub fn is_in_every_suite(self) -> bool {
        self.is_basic() && self != Self::Retention
    }

    /// The cards that the test applies to.
    pub fn cards(self) -> TestCards {
        facts(self).cards
    }

    /// Whether the test is of the link between two cards.
    pub fn needs_two_cards(self) -> bool {
        self.cards() == TestCards::Pairs
    }

    /// Whether the test also runs on a host's memory or cores.
    pub fn applies_to_host(self) -> bool {
        facts(self).on_host
    }

    /// Whether the test runs on this card alone. A test of the link between two cards does not.
    pub fn applies_to(self, gpu: &Gpu) -> bool {
        match self.cards() {
            TestCards::All => true,
            TestCards::TensorCoresFrom(oldest) => gpu.has_tensor_cores() && gpu.target() >= oldest,
            TestCards::Only(targets) => targets.contains(&gpu.target()),
            TestCards::Pairs => false,
        }
    }
}

impl Inventory {
    /// Whether the node's agent is new enough to have this test.
    pub fn can_run(&self, test: Test) -> bool {
        test.is_basic() || self.tests.contains(&test.into())
    }
}

impl fmt::Display for Test {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

/// A name that no test has. Its message lists the names that there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the tests are {}", Test::all().map(Test::name).collect::<Vec<_>>().join(", "))]
pub struct UnknownTest;

impl FromStr for Test {
    type Err = UnknownTest;

    fn from_str(name: &str) -> Result<Self, UnknownTest> {
        Self::all()
            .find(|test| test.name().eq_ignore_ascii_case(name.trim()))
            .ok_or(UnknownTest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_follows_from_the_value_in_the_proto_file_and_parses_back() {
        for test in Test::all() {
            let in_proto = format!("TEST_{}", test.name().to_uppercase().replace('-', "_"));
            assert_eq!(test.as_str_name(), in_proto);
            assert_eq!(test.name().parse(), Ok(test));
        }
        assert_eq!("unknown".parse::<Test>(), Err(UnknownTest));
    }

    #[test]
    fn tensor_tests_apply_by_the_cards_own_tensor_cores() {
        let applies = |test: Test, arch: &str, model: &str| {
            test.applies_to(&Gpu {
                arch: arch.into(),
                model: model.into(),
                ..Gpu::default()
            })
        };
        assert!(applies(Test::TensorFp16, "sm_70", "Tesla V100"));
        assert!(!applies(Test::TensorInt8, "sm_70", "Tesla V100"));
        assert!(applies(Test::TensorInt8, "sm_75", "Tesla T4"));
        assert!(!applies(Test::TensorFp16, "sm_75", "GeForce GTX 1660"));
        assert!(applies(Test::TensorFp64, "sm_90", "H100"));
        assert!(!applies(Test::TensorFp64, "sm_89", "L40S"));
        assert!(!applies(Test::Peer, "sm_90", "H100"));
    }
}
