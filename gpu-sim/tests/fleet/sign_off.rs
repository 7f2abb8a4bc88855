//! `report --fleet --require SUITE --max-age AGE`, and the figures that the fleet's state keeps.

use crate::harness::*;

const SUITE: &str =
    "duration = '2s'\ntests = ['heat', 'march', 'copy', 'peer']\ndevices = ['gpu']\n";

#[test]
#[ignore = "slow"]
fn a_sign_off_needs_the_suite_and_outlasts_a_lesser_test_and_a_restart() {
    let mut cluster = cluster(&[&nodes("n1", &["A100-PCIE-40GB"; 2])]);
    let folder = tempfile::tempdir().unwrap();
    let suite = folder.path().join("delivery.toml");
    std::fs::write(&suite, SUITE).unwrap();
    let suite = suite.display();
    let sign_off = format!("report --latest --require {suite}");

    burn_in_with(&cluster, "copy");
    run(&cluster, "report --latest")
        .exits_with(OK)
        .says("quick (copy), 1s")
        .says("the host memory and cores of n1");
    run(&cluster, &sign_off)
        .exits_with(UNDETERMINED)
        .says("it lacked heat, march, peer")
        .says(&format!("fleetctl burn-in --nodes n1 --suite {suite}"));

    run(&cluster, &format!("burn-in --nodes n1 --suite {suite}")).exits_with(OK);
    burn_in_with(&cluster, "copy");
    cluster.kill_agent("n1").unwrap();
    cluster.kill_coordinator().unwrap();
    cluster.start_coordinator().unwrap();
    eventually("the coordinator answers", || {
        run(&cluster, "nodes").status == OK
    });

    let signed = run(&cluster, &format!("{sign_off} --max-age 1d --format json"));
    signed.expect(OK, &["pass", "pass"]);
    assert_eq!(signed.json["nodes"][0]["online"], false);
    assert_eq!(signed.devices()[0]["tested"]["run"], 3);
    assert_eq!(signed.devices()[0]["sign_off"]["pass"]["run"], 2);
    run(&cluster, &format!("{sign_off} --max-age 1ms --format json"))
        .expect(UNDETERMINED, &["untested pass-too-old"; 2]);
    run(&cluster, "report --latest --require standard --format json").expect(
        UNDETERMINED,
        &[
            "untested suite-not-passed",
            "untested suite-not-passed",
            "untested never-tested",
        ],
    );

    let metrics = run(&cluster, "report --fleet --format prometheus");
    for name in [
        "speed_bytes_per_second",
        "peak_temperature_celsius",
        "heating_power_watts",
        "ecc_corrected_errors",
        "ecc_uncorrected_errors",
        "remapped_rows",
        "pcie_replays",
        "wrong_values",
    ] {
        metrics.says(&format!("fleetctl_gpu_{name}{{Hostname=\"n1\""));
    }
    metrics.says("test=\"march\"").says("test=\"peer\"");

    run(&cluster, "report --require standard").is_refused_with(USAGE);
    run(&cluster, "report --fleet --require standrad").says("the nearest of");
}
