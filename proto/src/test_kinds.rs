//! The tests: their names, and what each applies to.

use std::fmt;
use std::str::FromStr;

use crate::{Gpu, Test};

const NAMES: [(Test, &str); 21] = [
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
    (Test::Special, "special"),
    (Test::Shared, "shared"),
    (Test::Atomics, "atomics"),
    (Test::TensorFp16, "tensor-fp16"),
    (Test::TensorBf16, "tensor-bf16"),
    (Test::TensorTf32, "tensor-tf32"),
    (Test::TensorInt8, "tensor-int8"),
    (Test::TensorFp64, "tensor-fp64"),
    (Test::Peer, "peer"),
];

impl Test {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        NAMES.into_iter().map(|it| it.0)
    }

    pub fn name(self) -> &'static str {
        NAMES.into_iter().find(|it| it.0 == self).map_or("unknown", |it| it.1)
    }

    /// The part of an SM that it tests.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Unspecified | Self::Heat | Self::Matmul | Self::Vote => "fp32",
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
            Self::March | Self::Patterns | Self::Address | Self::Walking | Self::Random | Self::Retention
        )
    }

    pub fn is_tensor(self) -> bool {
        matches!(
            self,
            Self::TensorFp16 | Self::TensorBf16 | Self::TensorTf32 | Self::TensorInt8 | Self::TensorFp64
        )
    }

    pub fn applies_to_host(self) -> bool {
        (self.sweeps_memory() && self != Self::Retention) || matches!(self, Self::Matmul | Self::Vote)
    }

    /// To that card by itself.
    pub fn applies_to(self, gpu: &Gpu) -> bool {
        let target: u32 = gpu.arch.trim_start_matches("sm_").parse().unwrap_or(0);
        // These are Turing without the tensor cores.
        let has_none =
            ["GTX 16", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000", "MX450", "MX550"];
        let has_cores = !has_none.iter().any(|name| gpu.model.contains(name) && target == 75);
        match self {
            Self::Peer => false,
            Self::TensorFp16 => has_cores && target >= 70,
            Self::TensorInt8 => has_cores && target >= 75,
            Self::TensorBf16 | Self::TensorTf32 => target >= 80,
            // Other cards take the instruction, but have no tensor cores for it.
            Self::TensorFp64 => [80, 90, 100].contains(&target),
            _ => true,
        }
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
