//! The parts of the fleet's report that answer `--require` and `--max-age`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Tested;

/// What was required of every device, and whether the fleet meets it.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct SignOff {
    /// The name of the suite that `--require` gave. Null if any pass would do.
    pub suite: Option<String>,
    /// The age that `--max-age` gave. Null if a pass of any age would do.
    pub max_age_seconds: Option<f64>,
    /// Whether every device meets it, and no finding is open that is not silenced.
    pub met: bool,
}

/// How one device stands against what was required.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DeviceSignOff {
    /// Its newest pass of at least the required suite since its last fault, however old.
    pub pass: Option<Tested>,
    /// Why it is not signed off, for a person. Null if it is.
    pub shortfall: Option<String>,
}
