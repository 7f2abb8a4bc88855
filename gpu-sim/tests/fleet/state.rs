//! The fleet's state over several runs: `report --latest`, `diff`, `ack`, `bundle` and the webhook.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use gpu_sim::Cluster;
use serde_json::Value;

use crate::harness::*;

const XID: &str = "NVRM: Xid (PCI:0000:1a:00): 48, pid=7, name=train, a double bit error\n";

fn with_a_stuck_bit() -> Cluster {
    cluster(&[
        PAIR,
        &fault("n1/gpu0", "stuck-bit", "at = 0.5, bit = 3, value = 1"),
    ])
}

#[test]
fn a_finding_stays_open_through_restarts_until_it_is_silenced_or_a_retest_passes() {
    let mut cluster = with_a_stuck_bit();
    let latest = |cluster: &Cluster| run(cluster, "report --latest --format json");
    latest(&cluster).expect(14, &["untested never-tested"; 2]);
    burn_in_with(&cluster, "march");
    Outcome::of(start_burn_in(
        &cluster,
        "--only n1/gpu1 --duration 1s --tests march",
    ));
    latest(&cluster).expect(10, &["fail memory-stuck-bit", "pass"]);
    assert_eq!(
        run(&cluster, "report --latest --format hostlist")
            .says("SIMULATED")
            .stdout,
        "n1\n"
    );

    run(&cluster, "ack n1/gpu0 --reason x --until 2020-01-01").says("in the future");
    run(&cluster, "ack n1/gpu1 --reason x --until 1d").says("no open finding fits n1/gpu1");
    run(&cluster, "ack n1/gpu0 --reason ticket --until 1d").says("Silenced until");
    cluster
        .kill(None)
        .and_then(|()| cluster.start_coordinator())
        .and_then(|()| cluster.wait_for_agents())
        .unwrap();
    let silenced = latest(&cluster);
    let open =
        &silenced.expect(0, &["fail memory-stuck-bit", "pass"]).json["acknowledged"][0]["open"];
    assert_eq!(open["acknowledgement"]["reason"], "ticket");
    run(
        &cluster,
        &format!("ack {} --undo", open["id"].as_str().unwrap()),
    )
    .says("Open again: n1/gpu0");
    run(&cluster, "audit").says("unacknowledge");

    cluster.world.mend("n1").unwrap();
    assert_eq!(
        run(
            &cluster,
            open["retest"]
                .as_str()
                .unwrap()
                .trim_start_matches("fleetctl ")
        )
        .status,
        0
    );
    latest(&cluster).expect(0, &["pass", "pass"]);
    assert_eq!(
        run(&cluster, "diff 1 3")
            .says("Mended: 1")
            .says("n1/gpu0: fail, now pass")
            .status,
        0
    );
    assert_eq!(run(&cluster, "diff 3 1").says("Broke: 1").status, 10);
}

#[test]
fn a_bundle_has_what_a_vendor_asks_for_and_nothing_of_other_cards() {
    let cluster = cluster(&[
        TWO_NODES,
        &PAIR.replace("n1", "other"),
        &fault("n1/gpu0", "stuck-bit", "at = 0.5, bit = 3, value = 1"),
    ]);
    let folder = cluster.world.folder();
    let report = burn_in_with(&cluster, "march").json;
    std::fs::write(cluster.world.kernel_log("n1").unwrap(), XID).unwrap();
    eventually("the Xid is on record", || {
        run(&cluster, "history n1/gpu0")
            .stdout
            .contains("double bit")
    });
    std::fs::write(folder.join("bug"), "the node's report").unwrap();
    let bundle = |card: &str, options: &str| {
        let mut command = cluster.fleetctl();
        command.current_dir(folder);
        Outcome::of(spawn(command, &format!("bundle {card} {options}")))
    };
    assert_eq!(
        bundle("n1/gpu0", "--bug-report bug -o bad.tar.gz")
            .says("has the last word")
            .status,
        0
    );
    let all = Command::new("tar")
        .arg("-xzOf")
        .arg(folder.join("bad.tar.gz"))
        .output()
        .unwrap()
        .stdout;
    let all = String::from_utf8(all).unwrap();
    let card = &report["devices"][0];
    let facts = [&card["uuid"], &card["vbios"], &report["nodes"][0]["driver"]]
        .map(|it| it.as_str().unwrap());
    let words = [
        "| n2/gpu0 | control | march |",
        "| n1/gpu0 | first | march |",
        "Replay:",
        "a double bit error",
        "the node's report",
        "SIMULATED",
    ];
    assert_eq!(
        facts
            .into_iter()
            .chain(words)
            .find(|word| !all.contains(word)),
        None
    );
    assert!(!all.contains("other/gpu"));
    bundle("n1/gpu0", "-o bad.tar.gz").says("exists");
    bundle("n2/gpu0", "-o sound.tar.gz")
        .says("no finding against this card")
        .says("sudo nvidia-bug-report.sh");
}

/// Gives each request's body, and answers the first with a failure.
fn chat_tool() -> (String, mpsc::Receiver<Value>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (bodies, received) = mpsc::channel();
    let url = format!("http://{}/hooks/s3cret", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (number, stream) in listener.incoming().flatten().enumerate() {
            let mut reader = BufReader::new(&stream);
            let head: Vec<_> = reader
                .by_ref()
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let length = head.iter().find_map(|line| {
                line.to_lowercase()
                    .strip_prefix("content-length: ")?
                    .parse()
                    .ok()
            });
            let body = serde_json::from_reader(reader.take(length.unwrap())).unwrap();
            write!(
                &stream,
                "HTTP/1.1 {} \r\nContent-Length: 0\r\n\r\n",
                if number == 0 { 503 } else { 200 }
            )
            .ok();
            bodies.send(body).ok();
        }
    });
    (url, received)
}

#[test]
fn the_webhook_is_told_of_each_finding_once_and_retried_with_one_id() {
    let mut cluster = with_a_stuck_bit();
    let (url, received) = chat_tool();
    let restart = |cluster: &mut Cluster| {
        cluster
            .kill(None)
            .and_then(|()| cluster.start_coordinator())
            .and_then(|()| cluster.wait_for_agents())
            .unwrap()
    };
    cluster
        .coordinator_environment
        .push(("FLEETCTL_WEBHOOK", url));
    restart(&mut cluster);
    let next = || received.recv_timeout(Duration::from_secs(90)).unwrap();
    burn_in_with(&cluster, "march");
    let refused = next();
    restart(&mut cluster);
    assert_eq!(next(), refused);
    assert!(
        refused["text"]
            .as_str()
            .unwrap()
            .contains("n1/gpu0: memory-stuck-bit")
    );

    burn_in_with(&cluster, "march");
    std::thread::sleep(Duration::from_secs(2));
    std::fs::write(
        cluster.world.kernel_log("n1").unwrap(),
        XID.replace("1a", "28"),
    )
    .unwrap();
    let news = std::iter::repeat_with(next)
        .find(|it| it["id"] != refused["id"])
        .unwrap();
    assert_eq!(
        [
            &news["findings"][0]["code"],
            &news["findings"][0]["devices"][0]
        ],
        ["ecc-uncorrected", "n1/gpu1"]
    );
    assert!(
        !std::fs::read_to_string(cluster.world.folder().join("coordinator.log"))
            .unwrap()
            .contains("s3cret")
    );
}
