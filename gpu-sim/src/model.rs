//! The card models and driver versions that can be simulated.

use anyhow::{Context, Result};
use fleet_proto::tables::{CARDS, CardModel};
use serde::{Deserialize, Serialize};

/// What a branch of the driver, and each later one up to the next in [`BRANCHES`], supports.
struct Branch {
    number: u32,
    cuda: u32,
    ptx: u32,
}

#[rustfmt::skip]
const BRANCHES: &[Branch] = &[
    Branch { number: 367, cuda: 8000, ptx: 50 },
    Branch { number: 384, cuda: 9000, ptx: 60 },
    Branch { number: 410, cuda: 10000, ptx: 63 },
    Branch { number: 418, cuda: 10010, ptx: 64 },
    Branch { number: 440, cuda: 10020, ptx: 65 },
    Branch { number: 450, cuda: 11000, ptx: 70 },
    Branch { number: 455, cuda: 11010, ptx: 71 },
    Branch { number: 460, cuda: 11020, ptx: 72 },
    Branch { number: 470, cuda: 11040, ptx: 74 },
    Branch { number: 510, cuda: 11060, ptx: 76 },
    Branch { number: 520, cuda: 11080, ptx: 78 },
    Branch { number: 525, cuda: 12000, ptx: 80 },
    Branch { number: 535, cuda: 12020, ptx: 82 },
    Branch { number: 550, cuda: 12040, ptx: 84 },
    Branch { number: 560, cuda: 12060, ptx: 85 },
    Branch { number: 565, cuda: 12070, ptx: 86 },
    Branch { number: 570, cuda: 12080, ptx: 87 },
    Branch { number: 575, cuda: 12090, ptx: 88 },
    Branch { number: 580, cuda: 13000, ptx: 90 },
    Branch { number: 595, cuda: 13020, ptx: 92 },
];

/// A row of the product's table of cards.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Model(CardModel);

impl std::ops::Deref for Model {
    type Target = CardModel;

    fn deref(&self) -> &CardModel {
        &self.0
    }
}

/// A model's name without what a fleet file may leave out or spell differently.
fn plain_name(name: &str) -> String {
    let lowercase = name.trim().to_lowercase();
    lowercase.trim_start_matches("nvidia ").to_owned()
}

impl Model {
    /// The model of that name, in any case, and with or without "NVIDIA".
    pub fn find(name: &str) -> Result<Self> {
        let wanted = plain_name(name);
        let distance = |card: &&CardModel| strsim::levenshtein(&plain_name(&card.model), &wanted);
        let nearest = CARDS.iter().min_by_key(distance);
        let nearest = nearest.context("the table of cards is empty")?;
        anyhow::ensure!(
            plain_name(&nearest.model) == wanted,
            "no card model is called {name:?}; the nearest is {:?}",
            nearest.model
        );
        Ok(Self(nearest.clone()))
    }

    /// The model that is most like a recorded card which the table lacks. The generation counts
    /// first, then the memory, and then the power.
    pub fn nearest(
        architecture: Option<&str>,
        memory_mib: u64,
        watts: Option<u32>,
    ) -> Result<Self> {
        let distance = |card: &&CardModel| {
            let other_generation =
                architecture.is_some_and(|name| !name.starts_with(card.generation()));
            let gib_apart = card.memory_mib.abs_diff(memory_mib) / 1024;
            let watts_apart = watts.map(|watts| card.tdp_w.abs_diff(watts));
            (other_generation, gib_apart, watts_apart)
        };
        let nearest = CARDS.iter().min_by_key(distance);
        let nearest = nearest.context("the table of cards is empty")?;
        Ok(Self(nearest.clone()))
    }

    /// Its name, as NVML gives it.
    pub fn name(&self) -> &str {
        &self.0.model
    }

    /// Whether it is a card for desktops, which has a fan and no ECC.
    pub fn is_consumer(&self) -> bool {
        self.name().contains("GeForce") || self.name().contains("TITAN")
    }

    /// Whether it is the largest chip of its generation, from Ampere on. Those have MIG.
    pub fn has_mig(&self) -> bool {
        [80, 90, 100, 103].contains(&self.target())
    }

    /// Whether it repairs memory by remapping rows. Older data-centre cards retire pages.
    pub fn remaps_rows(&self) -> bool {
        !self.is_consumer() && self.target() >= 80
    }

    /// Whether it registers with an NVSwitch fabric, as modules do from Hopper on.
    pub fn has_fabric(&self) -> bool {
        self.nvlinks() > 0 && self.target() >= 90
    }

    /// How many NVLinks it has.
    pub fn nvlinks(&self) -> u32 {
        self.0.nvlinks.unwrap_or(0)
    }
}

/// The version of a node's cuBLAS.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct CublasVersion {
    /// The part that is in the library's file name.
    pub major: usize,
    minor: usize,
}

impl CublasVersion {
    /// Reads a version such as "12.4".
    pub fn parse(text: &str) -> Result<Self> {
        let read = || {
            let (major, minor) = text.split_once('.')?;
            Some(Self {
                major: major.parse::<u8>().ok()?.into(),
                minor: minor.parse::<u8>().ok()?.into(),
            })
        };
        read().with_context(|| format!("{text:?} is not a cuBLAS version such as 12.4"))
    }

    /// The version as `cublasLtGetVersion` gives it.
    pub fn number(self) -> usize {
        10_000 * self.major + 100 * self.minor
    }
}

/// The version of a node's NCCL.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct NcclVersion {
    minor: u8,
    patch: u8,
}

impl NcclVersion {
    /// Reads a version such as "2.27.5". Those before 2.13 lack a call that the stand-in has.
    pub fn parse(text: &str) -> Result<Self> {
        let read = || {
            let (minor, patch) = text.strip_prefix("2.")?.split_once('.')?;
            Some(Self {
                minor: minor
                    .parse()
                    .ok()
                    .filter(|minor| (13..100).contains(minor))?,
                patch: patch.parse().ok().filter(|&patch| patch < 100)?,
            })
        };
        read().with_context(|| format!("{text:?} is not an NCCL version from 2.13.0 on"))
    }

    /// The version as `ncclGetVersion` gives it.
    pub fn number(self) -> u32 {
        20_000 + 100 * u32::from(self.minor) + u32::from(self.patch)
    }
}

/// The version of a node's driver, with what follows from it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DriverVersion {
    /// The whole version, such as "550.54.15".
    pub text: String,
    /// Its first number.
    pub branch: u32,
    /// The CUDA version that it reports, where 12040 is 12.4.
    pub cuda: u32,
    /// The newest PTX version that it compiles, where 84 is 8.4.
    pub ptx: u32,
}

impl DriverVersion {
    /// Reads a version such as "550.54.15".
    pub fn parse(text: &str) -> Result<Self> {
        let read = || {
            let branch = text.split('.').next()?.parse().ok()?;
            let known = BRANCHES.iter().rfind(|known| known.number <= branch)?;
            Some(Self {
                text: text.into(),
                branch,
                cuda: known.cuda,
                ptx: known.ptx,
            })
        };
        read().with_context(|| format!("{text:?} is not a driver version such as 550.54.15"))
    }
}
