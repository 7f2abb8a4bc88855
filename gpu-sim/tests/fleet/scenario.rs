//! Tests that run one burn-in and look only at its report.
//!
//! Such a test is a function that takes a [`Scenario`], and [`scenarios!`] makes two tests of it:
//!
//! - `NAME::recorded` judges the observations of an earlier run on the simulator, which are kept in
//!   `tests/recorded/NAME.pb`. It starts no process, and covers the rules.
//! - `NAME::simulated` runs the burn-in. It is slow, and also covers the kernels, the agent, the
//!   planner and the simulator.
//!
//! After adding a scenario, or changing its fleet or what agents observe, record it again:
//!
//! ```sh
//! FLEETCTL_TEST_RECORD=1 cargo test --workspace NAME::recorded
//! ```

use std::path::PathBuf;

use gpu_sim::Cluster;
use prost::Message;

use crate::harness::{self, Outcome};
use crate::stored::StoredRun;

/// With this variable set, a `recorded` test first makes its recording afresh.
const RECORD: &str = "FLEETCTL_TEST_RECORD";

/// Makes a `recorded` and a `simulated` test of each function. After `recorded only:` it leaves out
/// the second, for scenarios whose every path through the simulator another test takes too.
macro_rules! scenarios {
    (recorded only: $($name:ident),+ $(,)?) => {
        $(mod $name {
            scenarios!(@recorded $name);
        })+
    };
    (@recorded $name:ident) => {
        #[test]
        fn recorded() {
            super::$name($crate::scenario::Scenario::recorded(stringify!($name)));
        }
    };
    ($($name:ident),+ $(,)?) => {
        $(mod $name {
            scenarios!(@recorded $name);

            #[test]
            #[ignore = "slow"]
            fn simulated() {
                super::$name($crate::scenario::Scenario::simulated());
            }
        })+
    };
}

/// The contents of a file in `tests/recorded`.
#[derive(Message)]
struct Recording {
    /// The options and the fleet of the run. They show when a recording is out of date.
    #[prost(string, tag = "1")]
    setup: String,
    #[prost(message, required, tag = "2")]
    run: StoredRun,
}

/// One burn-in of every card of a fleet, either simulated now or recorded earlier.
pub struct Scenario {
    /// The file of its recording, or `None` if it is to be simulated.
    recording: Option<PathBuf>,
}

impl Scenario {
    /// A scenario that is judged from the recording of that name.
    pub fn recorded(name: &str) -> Self {
        let file = format!("{}/tests/recorded/{name}.pb", env!("CARGO_MANIFEST_DIR"));
        Self {
            recording: Some(file.into()),
        }
    }

    /// A scenario that runs on the simulator.
    pub fn simulated() -> Self {
        Self { recording: None }
    }

    /// The shortest burn-in with the default tests.
    pub fn burn_in(self, fleet: &[&str]) -> Outcome {
        self.burn_in_as("--duration 1s", fleet)
    }

    /// The shortest burn-in with only these tests.
    pub fn burn_in_with(self, tests: &str, fleet: &[&str]) -> Outcome {
        self.burn_in_as(&format!("--duration 1s --tests {tests}"), fleet)
    }

    /// A burn-in with these options.
    pub fn burn_in_as(self, options: &str, fleet: &[&str]) -> Outcome {
        let Some(file) = &self.recording else {
            let (_cluster, outcome) = simulate(options, fleet);
            return outcome;
        };
        let setup = format!("{options}\n\n{}", fleet.concat());
        if std::env::var_os(RECORD).is_some() {
            let (cluster, _outcome) = simulate(options, fleet);
            let recording = Recording {
                setup: setup.clone(),
                run: StoredRun::newest(&cluster),
            };
            std::fs::write(file, recording.encode_to_vec()).unwrap();
        }

        let bytes = std::fs::read(file).unwrap_or_default();
        let recording = Recording::decode(&*bytes).unwrap();
        assert!(
            recording.setup == setup,
            "{} is missing, or is of another fleet. Run this test once with {RECORD}=1.",
            file.display()
        );
        judged(&recording.run)
    }
}

fn simulate(options: &str, fleet: &[&str]) -> (Cluster, Outcome) {
    let cluster = harness::cluster(fleet);
    let outcome = harness::burn_in(&cluster, &format!("--nodes all {options}"));
    (cluster, outcome)
}

/// What `fleetctl report --format json` would give for the run.
fn judged(run: &StoredRun) -> Outcome {
    let report = run.judge();
    let stdout = serde_json::to_string_pretty(&report).unwrap();
    Outcome {
        status: report.cause.exit_status().into(),
        json: serde_json::from_str(&stdout).unwrap(),
        stdout,
        stderr: String::new(),
    }
}
