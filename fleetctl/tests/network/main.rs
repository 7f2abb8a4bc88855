//! The test of the network, with real agents in network namespaces and faults that are real.
#![allow(clippy::unwrap_used, clippy::expect_used)]

/// The lab, or the end of the test where none can be made.
macro_rules! lab {
    ($lab:expr) => {
        match $lab {
            Some(lab) => lab,
            None => return,
        }
    };
}

mod in_namespaces;
mod lab;

const OK: i32 = 0;
const HARDWARE: i32 = 10;
const ENVIRONMENT: i32 = 13;
const UNDETERMINED: i32 = 14;
