//! The tests: their names, and what each applies to.

use std::fmt;
use std::str::FromStr;

use crate::{Gpu, Inventory, Test};

const NAMES: [(Test, &str); 28] = [
    (Test::Heat, "heat"),
    (Test::Copy, "copy"),
    (Test::March, "march"),
    (Test::Patterns, "patterns"),
    (Test::Address, "address"),
    (Test::Walking, "walking"),
    (Test::Random, "random"),
    (Test::Retention, "retention"),
    (Test::Matmul, "matmul"),
    (Test::Vote, "vote"),
    (Test::Int, "int"),
    (Test::Fp64, "fp64"),
    (Test::Fp32Ranges, "fp32-ranges"),
    (Test::Fp64Ranges, "fp64-ranges"),
    (Test::Special, "special"),
    (Test::Shared, "shared"),
    (Test::Atomics, "atomics"),
    (Test::TensorFp16, "tensor-fp16"),
    (Test::TensorBf16, "tensor-bf16"),
    (Test::TensorTf32, "tensor-tf32"),
    (Test::TensorInt8, "tensor-int8"),
    (Test::TensorFp64, "tensor-fp64"),
    (Test::TensorFp8, "tensor-fp8"),
    (Test::TensorEntropy, "tensor-entropy"),
    (Test::TensorRanges, "tensor-ranges"),
    (Test::Cublas, "cublas"),
    (Test::Pulse, "pulse"),
    (Test::Peer, "peer"),
];

impl Test {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        NAMES.into_iter().map(|it| it.0)
    }

    pub fn name(self) -> &'static str {
        NAMES
            .into_iter()
            .find(|it| it.0 == self)
            .map_or("unknown", |it| it.1)
    }

    /// The part of an SM that it tests.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Unspecified | Self::Heat | Self::Matmul | Self::Vote | Self::Fp32Ranges => "fp32",
            Self::Fp64Ranges => "fp64",
            Self::TensorEntropy | Self::TensorRanges | Self::Cublas => "tensor",
            Self::Int => "integer",
            Self::Special => "special-function",
            Self::Shared => "shared-memory",
            Self::Atomics => "atomic",
            other => other.name(),
        }
    }

    pub fn sweeps_memory(self) -> bool {
        matches!(
            self,
            Self::March
                | Self::Patterns
                | Self::Address
                | Self::Walking
                | Self::Random
                | Self::Retention
        )
    }

    /// Every agent has it. The others are sent only to an agent that lists them.
    pub fn is_basic(self) -> bool {
        self <= Self::TensorFp64
    }

    pub fn applies_to_host(self) -> bool {
        (self.sweeps_memory() && self != Self::Retention)
            || matches!(self, Self::Matmul | Self::Vote)
    }

    /// To that card by itself.
    pub fn applies_to(self, gpu: &Gpu) -> bool {
        let target = gpu.target();
        let has_cores = gpu.has_tensor_cores();
        match self {
            Self::Peer => false,
            Self::TensorFp16 | Self::TensorEntropy | Self::TensorRanges => has_cores,
            Self::TensorInt8 => has_cores && target >= 75,
            Self::TensorBf16 | Self::TensorTf32 | Self::Cublas => target >= 80,
            Self::TensorFp8 => target >= 89,
            // Other cards take the instruction, but have no tensor cores for it.
            Self::TensorFp64 => [80, 90, 100].contains(&target),
            _ => true,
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

impl FromStr for Test {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::all().find(|test| test.name().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| format!("the tests are {}", NAMES.map(|it| it.1).join(", ")))
    }
}
