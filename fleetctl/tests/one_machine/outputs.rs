//! Where reports go, closed pipes, and the man pages.

use std::process::Stdio;

use crate::machine::*;

/// A log whose cause is the hardware.
const CARD_LOST: &str = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n";

#[test]
fn each_file_has_the_format_of_its_prefix_its_extension_or_else_the_flag() {
    let machine = Machine::new();
    machine.write("log", CARD_LOST);
    let shown = machine.expect(
        "triage log --format csv -o a.txt -o b.MD -o junit=c.html -o d.json",
        HARDWARE,
        "Cause: hardware",
    );
    assert!(machine.read("a.txt").starts_with("node"));
    assert!(machine.read("b.MD").starts_with("## T"));
    assert!(machine.read("c.html").starts_with("<?xml"));

    assert_eq!(machine.expect("report --from d.json", HARDWARE, ""), shown);
    let refusal = "it is no report from --format json";
    machine.expect("report --from log", ERROR, refusal);
}

#[test]
fn a_file_that_cannot_be_written_stops_a_run_from_starting_and_later_costs_no_other() {
    let machine = Machine::new();
    machine.expect(
        "burn-in --nodes all -o nowhere/report.html",
        ERROR,
        "cannot write nowhere/report.html",
    );
    machine.expect("runs", OK, "No run yet");

    machine.write("log", CARD_LOST);
    let onto_a_full_disk = "triage log -o /dev/full -o kept.csv";
    let shown = machine.expect(onto_a_full_disk, ERROR, "cannot write /dev/full");
    assert!(shown.contains("card-lost"), "{shown}");
    assert!(machine.path("kept.csv").exists());
}

#[test]
fn a_closed_pipe_is_no_error() {
    let machine = Machine::new();
    machine.write("log", CARD_LOST);
    for (arguments, status) in [
        ("completions bash", OK),
        ("schema", OK),
        ("triage log --format html", HARDWARE),
        ("--help", OK),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = machine.command(arguments);
        command.stdout(writer).stderr(Stdio::piped());
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments}");
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{arguments}");
    }
}

#[test]
fn every_verb_has_a_man_page_with_its_example() {
    let machine = Machine::new();
    machine.expect("man pages", OK, "");
    let page = machine.read("pages/fleetctl-diff.1");
    assert!(page.contains("fleetctl diff 11 12"), "{page}");
}
