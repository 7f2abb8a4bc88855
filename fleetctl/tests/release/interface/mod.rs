//! Nothing that a release offered has been dropped.
//!
//! Each test asks a binary for a list of one fact a line. Today's list has to hold every line of
//! each release's, and may hold more.

mod commands;
mod grpc;
mod reports;
mod web;

use std::collections::BTreeSet;
use std::{env, fs};

use crate::harness::{Machine, Release};

/// `pin.sh` sets these two, to have a release's lists written and nothing checked.
const RELEASE_TO_PIN: &str = "FLEETCTL_PIN_RELEASE";
const PROGRAM_TO_PIN: &str = "FLEETCTL_PIN_PROGRAM";

type List = BTreeSet<String>;

fn check(name: &str, make_list: fn(&Machine, &Release) -> List) {
    let file = format!("lists/{name}.txt");
    if let Ok(release) = env::var(RELEASE_TO_PIN) {
        let release = Release::named(&release);
        let machine = Machine::with_program(env::var_os(PROGRAM_TO_PIN).unwrap().into());
        let lines = Vec::from_iter(make_list(&machine, &release));
        fs::create_dir_all(release.path("lists")).unwrap();
        fs::write(release.path(&file), lines.join("\n") + "\n").unwrap();
        return;
    }
    for release in Release::all() {
        let path = release.path(&file);
        let pinned = fs::read_to_string(&path).unwrap();
        assert!(!pinned.trim().is_empty(), "{} is empty", path.display());
        let today = make_list(&Machine::new(), &release);
        let dropped: Vec<_> = pinned
            .lines()
            .filter(|line| !today.contains(*line))
            .collect();
        assert!(
            dropped.is_empty(),
            "dropped from {}:\n{}",
            path.display(),
            dropped.join("\n")
        );
    }
}

#[test]
fn commands_and_flags() {
    check("commands", |machine, _| commands::list(machine));
}

#[test]
fn exit_statuses() {
    check("exit-statuses", reports::exit_statuses);
}

#[test]
fn finding_codes() {
    check("finding-codes", |machine, _| {
        reports::finding_codes(machine)
    });
}

#[test]
fn report_fields() {
    check("report-fields", |machine, _| reports::fields(machine));
}

#[test]
fn routes_and_metrics() {
    check("routes-and-metrics", web::list);
}

#[test]
fn grpc_api() {
    check("grpc", grpc::list);
}
