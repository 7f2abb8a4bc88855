//! The card models and driver versions that can be simulated.

use anyhow::{Context, Result};
use fleet_proto::tables::{CARDS, CardModel};
use serde::{Deserialize, Serialize};

/// Driver branch, the CUDA version that it reports, and the newest PTX that it compiles.
const BRANCHES: [(u32, u32, u32); 20] = [
    (367, 8000, 50),
    (384, 9000, 60),
    (410, 10000, 63),
    (418, 10010, 64),
    (440, 10020, 65),
    (450, 11000, 70),
    (455, 11010, 71),
    (460, 11020, 72),
    (470, 11040, 74),
    (510, 11060, 76),
    (520, 11080, 78),
    (525, 12000, 80),
    (535, 12020, 82),
    (550, 12040, 84),
    (560, 12060, 85),
    (565, 12070, 86),
    (570, 12080, 87),
    (575, 12090, 88),
    (580, 13000, 90),
    (595, 13020, 92),
];

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Model(CardModel);

impl std::ops::Deref for Model {
    type Target = CardModel;

    fn deref(&self) -> &CardModel {
        &self.0
    }
}

impl Model {
    pub fn find(name: &str) -> Result<Self> {
        let plain = |name: &str| {
            name.trim()
                .to_lowercase()
                .trim_start_matches("nvidia ")
                .to_owned()
        };
        let nearest = CARDS
            .iter()
            .min_by_key(|card| strsim::levenshtein(&plain(&card.model), &plain(name)));
        let nearest = nearest.context("the table of cards is empty")?;
        anyhow::ensure!(
            plain(&nearest.model) == plain(name),
            "no card model is called {name:?}; the nearest is {:?}",
            nearest.model
        );
        Ok(Self(nearest.clone()))
    }

    pub fn name(&self) -> &str {
        &self.0.model
    }

    /// For a recorded card that the table lacks: the model that is most like it.
    pub fn nearest(
        architecture: Option<&str>,
        memory_mib: u64,
        watts: Option<u32>,
    ) -> Result<Self> {
        let distance = |card: &&CardModel| {
            let other_generation =
                architecture.is_some_and(|name| !name.starts_with(card.generation()));
            let memory_gib = card.memory_mib.abs_diff(memory_mib) / 1024;
            (
                other_generation,
                memory_gib,
                watts.map(|watts| card.tdp_w.abs_diff(watts)),
            )
        };
        Ok(Self(
            CARDS
                .iter()
                .min_by_key(distance)
                .context("the table of cards is empty")?
                .clone(),
        ))
    }

    pub fn is_consumer(&self) -> bool {
        self.name().contains("GeForce") || self.name().contains("TITAN")
    }

    pub fn nvlinks(&self) -> u32 {
        self.0.nvlinks.unwrap_or(0)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct CublasVersion {
    pub major: usize,
    minor: usize,
}

impl CublasVersion {
    pub fn parse(text: &str) -> Result<Self> {
        let numbers = text
            .split_once('.')
            .and_then(|(major, minor)| major.parse::<u8>().ok().zip(minor.parse::<u8>().ok()));
        let (major, minor) =
            numbers.with_context(|| format!("{text:?} is not a cuBLAS version such as 12.4"))?;
        Ok(Self {
            major: major.into(),
            minor: minor.into(),
        })
    }

    /// As the library gives it.
    pub fn number(self) -> usize {
        10_000 * self.major + 100 * self.minor
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DriverVersion {
    pub text: String,
    pub branch: u32,
    pub cuda: u32,
    pub ptx: u32,
}

impl DriverVersion {
    pub fn parse(text: &str) -> Result<Self> {
        let branch = text
            .split('.')
            .next()
            .and_then(|branch| branch.parse().ok());
        let known = branch
            .and_then(|branch| Some((branch, BRANCHES.iter().rfind(|known| known.0 <= branch)?)));
        let (branch, &(_, cuda, ptx)) =
            known.with_context(|| format!("{text:?} is not a driver version such as 550.54.15"))?;
        Ok(Self {
            text: text.into(),
            branch,
            cuda,
            ptx,
        })
    }
}
