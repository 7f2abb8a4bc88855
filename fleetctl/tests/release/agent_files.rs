//! What a release's agent left in its state folder is taken up whole after an upgrade.

use crate::comparison::assert_prints_the_same;
use crate::harness::{Machine, Release, Store};

/// Splits a spool into its records. After a line of header, each is its length and its checksum, as
/// little-endian 32-bit numbers, and then an event with an observation in it.
fn records(spool: &[u8]) -> Vec<&[u8]> {
    let mut rest = spool.strip_prefix(b"fleetctl spool 1\n").unwrap();
    let mut records = Vec::new();
    while let Some((length, after_length)) = rest.split_first_chunk() {
        let after_checksum = &after_length[size_of::<u32>()..];
        let (record, after_record) = after_checksum.split_at(u32::from_le_bytes(*length) as usize);
        records.push(record);
        rest = after_record;
    }
    records
}

fn contains(whole: &[u8], part: &[u8]) -> bool {
    !part.is_empty() && whole.windows(part.len()).any(|window| window == part)
}

/// How many of the records have their observation in the store.
fn count_stored(records: &[&[u8]], store: &Store) -> usize {
    let observations = store.select("SELECT observation FROM events WHERE node = 'n1'");
    let is_stored = |record: &[u8]| observations.iter().any(|stored| contains(record, stored));
    records.iter().filter(|record| is_stored(record)).count()
}

fn assert_spool_and_load_arrive(release: &Release, machine: &Machine, store: &Store) {
    let spool = release.read("agent/spool");
    let load = release.read("agent/load");
    machine.write("state/spool", &spool);
    machine.write("state/load", &load);
    let records = records(&spool);
    assert!(records.len() > 1);
    assert_eq!(count_stored(&records, store), 0);

    let _coordinator = store.serve(machine);
    let mut agent = machine.start("agent", "--state-dir state");
    agent.wait_until("every event of the spool is stored", || {
        count_stored(&records, store) == records.len()
    });
    // The spool keeps the date on which the release was pinned.
    let triage = machine.run("triage --nodes n1 --since 50years --format json");
    assert!(
        triage.stdout.contains("GPU has fallen off the bus"),
        "{}",
        triage.stdout
    );

    // The load under which a node went down becomes a field of its inventory.
    agent.wait_until("the load is stored", || {
        let inventories = store.select("SELECT inventory FROM nodes WHERE name = 'n1'");
        contains(&inventories[0], &load)
    });
}

#[test]
fn the_spool_and_the_load_reach_a_store_on_sqlite() {
    for release in Release::all() {
        let machine = Machine::new();
        let store = Store::on_sqlite(&release, &machine);
        assert_spool_and_load_arrive(&release, &machine, &store);
    }
}

#[test]
fn the_spool_and_the_load_reach_a_store_on_postgres() {
    for release in Release::all() {
        let Some(store) = Store::on_postgres(&release) else {
            return;
        };
        assert_spool_and_load_arrive(&release, &Machine::new(), &store);
    }
}

/// The pinned verdict is a failure, which holds however old the file is.
#[test]
fn the_status_gives_each_caller_the_same_answer() {
    for release in Release::all() {
        let machine = Machine::new();
        machine.write("status", &release.read("agent/status"));
        for printed in release.printed("agent") {
            assert_prints_the_same(&machine, &printed, &[]);
        }
    }
}
