//! What `analyze` concludes from runs that ended because a node went down.

use fleet_diagnosis::Cause;

use crate::seeded::blamed;
use crate::steady_fleet::{DAY, DAYS, Fleet, HOUR, NODES, USERS};
use crate::{told, watched};

#[test]
fn a_crash_counts_once_however_many_runs_it_ends() {
    let with_crashes = |days: std::ops::Range<u64>| {
        let mut fleet = Fleet::new();
        for day in days {
            let users = [day % USERS, (day + 1) % USERS];
            for user in users.repeat(20) {
                fleet.add(user, "n3", day * DAY + HOUR, "NODE_FAIL");
            }
        }
        fleet.report()
    };
    let once = with_crashes(29..DAYS);
    assert_eq!(once.cause, Cause::None, "{}", told(&once));
    let often = with_crashes(15..DAYS);
    assert_eq!(told(&often), "crashes-follow-node node n3");
    assert!(often.findings[0].summary.contains("15 crashes"));
}

#[test]
fn a_node_that_crashes_under_wide_jobs_is_told_from_its_neighbours() {
    let mut fleet = Fleet::new();
    for day in 0..DAYS {
        let nodes = ["n[1-5]", "n[5-9]", "n[0-11]"][day as usize % 3];
        fleet.add(day % USERS, nodes, day * DAY + HOUR, "NODE_FAIL");
    }
    assert_eq!(told(&fleet.report()), "crashes-follow-node node n5");
}

#[test]
fn a_busier_node_may_crash_more() {
    let mut fleet = Fleet::new();
    for day in 0..DAYS {
        // Together these keep it busy six times as long as any other.
        let state = if day % 5 == 0 {
            "NODE_FAIL"
        } else {
            "COMPLETED"
        };
        fleet.add(day % USERS, "long", day * DAY, state).length = DAY;
    }
    for node in 0..NODES {
        fleet.add(
            node % USERS,
            &format!("n{node}"),
            2 * node * DAY + HOUR,
            "NODE_FAIL",
        );
    }
    let report = fleet.report();
    assert_eq!(report.cause, Cause::None, "{}", told(&report));
}

#[test]
fn runs_with_only_their_starts_may_have_met_one_crash() {
    let mut fleet = Fleet::new();
    for user in 0..USERS {
        fleet.add(user, "n3", 26 * DAY + 9 * user * HOUR, "NODE_FAIL");
    }
    let report = fleet.report_without_ends();
    assert_eq!(told(&report), "factors-confounded node");
    assert_eq!(watched(&report), ["n3"]);
    assert!(report.findings[0].summary.contains("up to 8 crashes"));
    // The same runs with their ends, half an hour after each start, met eight crashes.
    assert_eq!(blamed(&fleet.report()), ["n3"]);
}

#[test]
fn the_node_that_the_scheduler_names_takes_the_crash_of_a_wide_job() {
    let naming = |failed_node| {
        let mut fleet = Fleet::new();
        for day in 0..DAYS {
            fleet
                .add(day % USERS, "n[0-11]", day * DAY + HOUR, "NODE_FAIL")
                .failed_node = failed_node;
        }
        fleet.report()
    };
    assert_eq!(blamed(&naming("")), [""; 0]);
    assert_eq!(told(&naming("n7")), "crashes-follow-node node n7");
}
