//! Where reports go, and the terminal's fittings.

use std::process::Stdio;

use crate::Machine;

const LOST: &str = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n";

#[test]
fn each_file_has_the_format_of_its_prefix_its_extension_or_else_the_flag() {
    let machine = Machine::new();
    machine.write("log", LOST);
    let shown = machine.expect(
        "triage log --format csv -o a.txt -o b.MD -o junit=c.html -o d.json",
        10,
        "Cause: hardware",
    );
    let start =
        |name| std::fs::read_to_string(machine.0.path().join(name)).unwrap()[..4].to_owned();
    assert_eq!(
        ["a.txt", "b.MD", "c.html"].map(start),
        ["node", "## T", "<?xm"]
    );
    assert_eq!(machine.expect("report --from d.json", 10, ""), shown);
    machine.expect("report --from log", 1, "it is no report from --format json");
}

#[test]
fn a_file_that_cannot_be_written_stops_a_run_from_starting_and_later_costs_no_other() {
    let machine = Machine::new();
    machine.expect(
        "burn-in --nodes all -o nowhere/report.html",
        1,
        "cannot write nowhere/report.html",
    );
    machine.expect("runs", 0, "No run yet");
    machine.write("log", LOST);
    assert!(
        machine
            .expect(
                "triage log -o /dev/full -o kept.csv",
                1,
                "cannot write /dev/full"
            )
            .contains("card-lost")
    );
    assert!(machine.0.path().join("kept.csv").exists());
}

#[test]
fn a_closed_pipe_is_no_error() {
    let machine = Machine::new();
    machine.write("log", LOST);
    for (arguments, status) in [
        ("completions bash", 0),
        ("schema", 0),
        ("triage log --format html", 10),
        ("--help", 0),
    ] {
        let closed = std::io::pipe().unwrap().1;
        let output = machine
            .command(arguments)
            .stdout(closed)
            .stderr(Stdio::piped())
            .output()
            .unwrap();
        assert_eq!(
            (output.status.code(), &output.stderr[..]),
            (Some(status), &[][..]),
            "{arguments}"
        );
    }
}

#[test]
fn every_verb_has_a_man_page_with_its_example() {
    let machine = Machine::new();
    machine.expect("man pages", 0, "");
    let page = std::fs::read_to_string(machine.0.path().join("pages/fleetctl-diff.1")).unwrap();
    assert!(page.contains("fleetctl diff 11 12"), "{page}");
}
