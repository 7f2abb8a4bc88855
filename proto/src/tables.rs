//! NVIDIA's Xids and CUDA errors. Names and numbers are fact; causes, actions and notes are judgements.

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

pub static XIDS: LazyLock<Vec<Xid>> = LazyLock::new(|| rows(include_str!("../data/xid.csv")));
pub static CUDA_ERRORS: LazyLock<Vec<CudaError>> =
    LazyLock::new(|| rows(include_str!("../data/cuda-errors.csv")));

fn rows<T: DeserializeOwned>(text: &str) -> Vec<T> {
    csv::Reader::from_reader(text.as_bytes()).deserialize().flatten().collect()
}

pub fn xid(code: u32) -> Option<&'static Xid> {
    XIDS.iter().find(|xid| xid.code == code)
}

pub fn cuda_error(name: &str) -> Option<&'static CudaError> {
    CUDA_ERRORS.iter().find(|error| error.name.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_row_is_read() {
        assert_eq!(super::XIDS.len() + 1, include_str!("../data/xid.csv").lines().count());
        assert_eq!(super::CUDA_ERRORS.len() + 1, include_str!("../data/cuda-errors.csv").lines().count());
    }
}
