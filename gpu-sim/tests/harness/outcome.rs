//! What a command printed and how it ended, and the assertions on that.

use std::process::Child;

use serde_json::Value;

/// The exit status when nothing is wrong.
pub const OK: i32 = 0;
/// The exit status when the command itself failed.
pub const ERROR: i32 = 1;
/// The exit status of a mistake in the arguments.
pub const USAGE: i32 = 2;
/// The exit status when the hardware is to blame.
pub const HARDWARE: i32 = 10;
/// The exit status when the user's job is to blame.
pub const CODE: i32 = 11;
/// The exit status when the job needs more than it was given.
pub const CAPACITY: i32 = 12;
/// The exit status when the driver or the node's set-up is to blame.
pub const ENVIRONMENT: i32 = 13;
/// The exit status when the evidence names no cause, as when a card went untested.
pub const UNDETERMINED: i32 = 14;

/// A command that has ended. Its assertions return it, so that they can be chained.
pub struct Outcome {
    /// Its exit status.
    pub status: i32,
    /// What it printed as its result.
    pub stdout: String,
    /// Its progress and its errors.
    pub stderr: String,
    /// Its standard output as JSON, or null if that is not JSON.
    pub json: Value,
}

impl Outcome {
    /// Waits for a command whose output is captured. A panic in it fails the test.
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let stdout = String::from_utf8(output.stdout).unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(!stderr.contains("panicked"), "{stderr}");
        Self {
            status: output.status.code().unwrap(),
            json: serde_json::from_str(&stdout).unwrap_or_default(),
            stdout,
            stderr,
        }
    }

    /// The report's devices.
    #[track_caller]
    pub fn devices(&self) -> &[Value] {
        self.list("devices")
    }

    /// The report's findings, the most important first.
    #[track_caller]
    pub fn findings(&self) -> &[Value] {
        self.list("findings")
    }

    /// One of the report's lists.
    #[track_caller]
    pub fn list(&self, key: &str) -> &[Value] {
        match self.json[key].as_array() {
            Some(list) => list,
            None => panic!("there is no list of {key} in:\n{}", self.output()),
        }
    }

    /// Asserts the exit status and each device's verdict. A verdict is followed by the code of
    /// its finding if it has one, as in "fail memory-stuck-bit".
    #[track_caller]
    pub fn expect(&self, status: i32, verdicts: &[&str]) -> &Self {
        let found: Vec<_> = self.devices().iter().map(verdict_with_reason).collect();
        let findings = &self.json["findings"];
        assert_eq!(found, verdicts, "{}\n{findings:#}", self.stderr);
        self.exits_with(status)
    }

    /// Asserts that the command failed with that status and printed no result.
    #[track_caller]
    pub fn is_refused_with(&self, status: i32) -> &Self {
        assert_eq!(self.stdout, "");
        self.exits_with(status)
    }

    /// Asserts the exit status.
    #[track_caller]
    pub fn exits_with(&self, status: i32) -> &Self {
        assert_eq!(self.status, status, "{}", self.output());
        self
    }

    /// Asserts that the report has devices, and that none of them has failed.
    #[track_caller]
    pub fn fails_no_device(&self) -> &Self {
        assert!(!self.devices().is_empty());
        for device in self.devices() {
            assert_ne!(device["verdict"], "fail", "{device:#}");
        }
        self
    }

    /// Asserts that the command printed these words, on either stream.
    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        let output = self.output();
        assert!(output.contains(words), "{words:?} is not in:\n{output}");
        self
    }

    fn output(&self) -> String {
        format!("{}{}", self.stderr, self.stdout)
    }
}

fn verdict_with_reason(device: &Value) -> String {
    let verdict = device["verdict"].as_str().unwrap();
    match device["reason"].as_str() {
        Some(reason) => format!("{verdict} {reason}"),
        None => verdict.to_owned(),
    }
}

/// The names of the tests that ran on a device of a report.
pub fn tests_of(device: &Value) -> Vec<&str> {
    let tests = device["tests"].as_array().unwrap();
    let names = tests.iter().map(|test| test["name"].as_str().unwrap());
    names.collect()
}
