//! Turns a job of `sacct --json` into the cells that `sacct --parsable2` would print.
//!
//! Up to Slurm 22.05 its numbers are plain and a state is one word. Later, most numbers are
//! `{"set": true, "number": 7}` and a state is a list.

use serde_json::{Map, Value};

use super::json::as_cell;

/// Slurm's NO_VAL, which stands for a number that is not set.
const NO_VALUE: u64 = 0xffff_fffe;
/// The cells that are only copied, each with where the job has it.
const COPIED: [(&str, &str); 8] = [
    ("JobName", "/name"),
    ("User", "/user"),
    ("Account", "/account"),
    ("Partition", "/partition"),
    ("Cluster", "/cluster"),
    ("Constraints", "/constraints"),
    ("NodeList", "/nodes"),
    ("FailedNode", "/failed_node"),
];

/// Whether an object is one of sacct's jobs.
pub(super) fn is_job(object: &Map<String, Value>) -> bool {
    let state = object.get("state").and_then(|state| state.get("current"));
    object.contains_key("job_id") && state.is_some()
}

/// A job's cells, each with its heading.
pub(super) fn cells(job: &Value) -> Vec<(&'static str, String)> {
    let text = |path| job.pointer(path).map(as_cell).unwrap_or_default();
    let time = |path| number(job, path).map_or(String::new(), |seconds| seconds.to_string());
    let mut cells = vec![
        ("JobID", id(job)),
        ("State", text("/state/current")),
        ("ExitCode", exit_code(job)),
        ("Start", time("/time/start")),
        ("End", time("/time/end")),
        ("AllocTRES", resources(job)),
    ];
    cells.extend(COPIED.map(|(heading, path)| (heading, text(path))));
    cells
}

fn number(job: &Value, path: &str) -> Option<u64> {
    let value = job.pointer(path)?;
    if value.get("set") == Some(&Value::Bool(false)) {
        return None;
    }
    let number = value.get("number").unwrap_or(value).as_u64()?;
    (number != NO_VALUE).then_some(number)
}

fn id(job: &Value) -> String {
    let positive = |path| number(job, path).filter(|&id| id > 0);
    if let (Some(array), Some(task)) = (positive("/array/job_id"), number(job, "/array/task_id")) {
        return format!("{array}_{task}");
    }
    if let (Some(leader), Some(part)) = (positive("/het/job_id"), number(job, "/het/job_offset")) {
        return format!("{leader}+{part}");
    }
    as_cell(&job["job_id"])
}

fn exit_code(job: &Value) -> String {
    let signal = number(job, "/exit_code/signal/id").or(number(job, "/exit_code/signal/signal_id"));
    let status = number(job, "/exit_code/return_code");
    format!("{}:{}", status.unwrap_or(0), signal.unwrap_or(0))
}

fn resources(job: &Value) -> String {
    let allocated = job.pointer("/tres/allocated").and_then(Value::as_array);
    let as_text = |resource: &Value| {
        let [kind, name, count] = ["type", "name", "count"].map(|key| as_cell(&resource[key]));
        format!("{kind}/{name}={count}")
    };
    let resources: Vec<_> = allocated.into_iter().flatten().map(as_text).collect();
    resources.join(",")
}
