//! NVIDIA's Xids, CUDA errors and card models. Names and numbers are fact; causes, actions and notes are judgements.

use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize)]
pub struct Xid {
    pub code: u32,
    pub name: String,
    pub usual_cause: String,
    pub component: String,
    pub action: String,
    pub note: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct CudaError {
    /// `runtime-legacy` has the numbers from before CUDA 10.1.
    pub api: String,
    pub code: u32,
    pub name: String,
    pub message: String,
    pub sticky: String,
    pub usual_cause: String,
    pub note: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CardModel {
    pub model: String,
    compute_capability: f32,
    pub sm_count: u32,
    pub memory_mib: u64,
    pub peak_gb_s: u32,
    pub l2_kib: u64,
    pub tdp_w: u32,
    pub slowdown_c: Option<u32>,
    pub shutdown_c: Option<u32>,
    /// Only of modules, whose links need no bridge.
    pub nvlinks: Option<u32>,
}

impl CardModel {
    /// sm_61 is 61.
    pub fn target(&self) -> u32 {
        (self.compute_capability * 10.0).round() as u32
    }

    pub fn arch(&self) -> String {
        format!("sm_{}", self.target())
    }

    pub fn generation(&self) -> &'static str {
        match self.target() {
            ..50 => "Kepler",
            50..60 => "Maxwell",
            60..70 => "Pascal",
            70..75 => "Volta",
            75..80 => "Turing",
            80..89 => "Ampere",
            89 => "Ada",
            90..100 => "Hopper",
            100.. => "Blackwell",
        }
    }
}

pub static CARDS: LazyLock<Vec<CardModel>> =
    LazyLock::new(|| rows(include_str!("../data/cards.csv")));
pub static XIDS: LazyLock<Vec<Xid>> = LazyLock::new(|| rows(include_str!("../data/xid.csv")));
pub static CUDA_ERRORS: LazyLock<Vec<CudaError>> =
    LazyLock::new(|| rows(include_str!("../data/cuda-errors.csv")));

fn rows<T: DeserializeOwned>(text: &str) -> Vec<T> {
    csv::Reader::from_reader(text.as_bytes())
        .deserialize()
        .flatten()
        .collect()
}

pub fn xid(code: u32) -> Option<&'static Xid> {
    XIDS.iter().find(|xid| xid.code == code)
}

pub fn cuda_error(name: &str) -> Option<&'static CudaError> {
    CUDA_ERRORS
        .iter()
        .find(|error| error.name.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_row_is_read() {
        assert_eq!(
            super::CARDS.len() + 1,
            include_str!("../data/cards.csv").lines().count()
        );
        assert_eq!(
            super::XIDS.len() + 1,
            include_str!("../data/xid.csv").lines().count()
        );
        assert_eq!(
            super::CUDA_ERRORS.len() + 1,
            include_str!("../data/cuda-errors.csv").lines().count()
        );
    }
}
