//! The common rule that the engine is compared with.

use std::collections::HashMap;

use anyhow::Result;
use fleet_proto::hostlist;

use super::engine::column;

const STRIKES: u32 = 3;
const FAILURES: [&str; 3] = ["fail", "FAILED", "NODE_FAIL"];

/// The cards that had three failures or more.
pub fn three_strikes(text: &str) -> Result<Vec<String>> {
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let header = reader.headers()?;
    let nodes = column(header, "node")?;
    let cards = column(header, "gpu")?;
    let outcome = column(header, "outcome")?;
    let mut failures = HashMap::<_, u32>::new();
    for row in reader.records() {
        let row = row?;
        if !FAILURES.contains(&&row[outcome]) {
            continue;
        }
        for node in hostlist::expand(&row[nodes])? {
            for card in row[cards].split(',') {
                *failures.entry(format!("{node}/gpu{card}")).or_default() += 1;
            }
        }
    }
    failures.retain(|_, count| *count >= STRIKES);
    Ok(failures.into_keys().collect())
}
