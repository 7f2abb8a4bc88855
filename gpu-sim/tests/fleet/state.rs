//! The fleet's state over several runs: its report, `diff`, `ack`, `bundle` and the webhook.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use gpu_sim::Cluster;
use serde_json::Value;

use crate::harness::*;

/// A line of the kernel's log about gpu0, and one about gpu1.
const XID_OF_GPU0: &str = "NVRM: Xid (PCI:0000:1a:00): 48, pid=7, name=train, a double bit error\n";
const XID_OF_GPU1: &str = "NVRM: Xid (PCI:0000:28:00): 48, pid=7, name=train, a double bit error\n";

fn fleet_state(cluster: &Cluster) -> Outcome {
    run(cluster, "report --fleet --format json")
}

#[test]
#[ignore = "slow"]
fn a_finding_stays_open_through_restarts_until_it_is_silenced_or_a_retest_passes() {
    let mut cluster = cluster(&[PAIR, &stuck_bit("n1/gpu0")]);
    let one_failed = ["fail memory-stuck-bit", "pass"];
    fleet_state(&cluster).expect(UNDETERMINED, &["untested never-tested"; 2]);
    burn_in_with(&cluster, "march");
    burn_in(&cluster, "--only n1/gpu1 --duration 1s --tests march");
    fleet_state(&cluster).expect(HARDWARE, &one_failed);
    let to_exclude = run(&cluster, "report --latest --format hostlist");
    assert_eq!(to_exclude.says("SIMULATED").stdout, "n1\n");

    run(&cluster, "ack n1/gpu0 --reason x --until 2020-01-01").says("in the future");
    run(&cluster, "ack n1/gpu1 --reason x --until 1d").says("no open finding fits n1/gpu1");
    run(&cluster, "ack n1/gpu0 --reason ticket --until 1d").says("Silenced until");
    cluster.restart_coordinator().unwrap();
    let silenced = fleet_state(&cluster);
    silenced.expect(OK, &one_failed);
    let open = &silenced.json["acknowledged"][0]["open"];
    assert_eq!(open["acknowledgement"]["reason"], "ticket");

    let id = open["id"].as_str().unwrap();
    run(&cluster, &format!("ack {id} --undo")).says("Open again: n1/gpu0");
    run(&cluster, "audit").says("unacknowledge");

    cluster.world.mend("n1").unwrap();
    let retest = open["retest"].as_str().unwrap();
    run(&cluster, retest.trim_start_matches("fleetctl ")).exits_with(OK);
    fleet_state(&cluster).expect(OK, &["pass", "pass"]);
    run(&cluster, "diff 1 3")
        .exits_with(OK)
        .says("Mended: 1")
        .says("n1/gpu0: was fail, now pass");
    run(&cluster, "diff 3 1")
        .exits_with(HARDWARE)
        .says("Broke: 1");
}

#[test]
#[ignore = "slow"]
fn a_bundle_has_what_a_vendor_asks_for_and_nothing_of_other_cards() {
    let other_node = PAIR.replace("n1", "other");
    let cluster = cluster(&[TWO_NODES, &other_node, &stuck_bit("n1/gpu0")]);
    let folder = cluster.world.folder();
    let bundle = |arguments: &str| {
        let mut command = cluster.fleetctl();
        command.current_dir(folder).arg("bundle");
        Outcome::of(spawn(command, arguments))
    };
    let report = burn_in_with(&cluster, "march").json;
    std::fs::write(cluster.world.kernel_log("n1").unwrap(), XID_OF_GPU0).unwrap();
    eventually("the Xid is on record", || {
        let history = run(&cluster, "history n1/gpu0");
        history.stdout.contains("double bit")
    });
    std::fs::write(folder.join("bug"), "the node's report").unwrap();

    bundle("n1/gpu0 --bug-report bug -o bad.tar.gz")
        .exits_with(OK)
        .says("has the last word");
    let contents = unpacked(&folder.join("bad.tar.gz"), "*");
    for wanted in [
        report["devices"][0]["uuid"].as_str().unwrap(),
        report["devices"][0]["vbios"].as_str().unwrap(),
        report["nodes"][0]["driver"].as_str().unwrap(),
        "| n2/gpu0 | control | march |",
        "| n1/gpu0 | first | march |",
        "Replay:",
        "a double bit error",
        "the node's report",
        "SIMULATED",
    ] {
        assert!(contents.contains(wanted), "{wanted:?} is not in the bundle");
    }
    assert!(!contents.contains("other/gpu"));

    bundle("n1/gpu0 -o bad.tar.gz").says("exists");
    bundle("n2/gpu0 -o sound.tar.gz")
        .says("no finding against this card")
        .says("sudo nvidia-bug-report.sh");
}

/// A stand-in for a chat tool's webhook. It refuses the first message, and takes the rest.
struct ChatTool {
    url: String,
    messages: mpsc::Receiver<Value>,
}

impl ChatTool {
    /// The part of the URL that must never be logged.
    const SECRET: &str = "s3cret";

    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (sender, messages) = mpsc::channel();
        std::thread::spawn(move || {
            for (number, mut stream) in listener.incoming().flatten().enumerate() {
                // A coordinator that is killed may leave half a request.
                let Some(message) = body_of_request(&stream) else {
                    continue;
                };
                let status = if number == 0 { 503 } else { 200 };
                write!(stream, "HTTP/1.1 {status} \r\nContent-Length: 0\r\n\r\n").ok();
                sender.send(message).ok();
            }
        });
        Self {
            url: format!("http://{address}/hooks/{}", Self::SECRET),
            messages,
        }
    }

    fn next_message(&self) -> Value {
        self.messages.recv_timeout(PATIENCE).unwrap()
    }
}

fn body_of_request(stream: &TcpStream) -> Option<Value> {
    let mut reader = BufReader::new(stream);
    let mut length = None;
    for line in reader.by_ref().lines() {
        let header = line.ok()?.to_lowercase();
        if header.is_empty() {
            break;
        }
        if let Some(value) = header.strip_prefix("content-length: ") {
            length = value.parse().ok();
        }
    }
    serde_json::from_reader(reader.take(length?)).ok()
}

#[test]
#[ignore = "slow"]
fn the_webhook_is_told_of_each_finding_once_and_retried_with_one_id() {
    let chat = ChatTool::start();
    let mut world = world(&[PAIR, &stuck_bit("n1/gpu0")]);
    world.set_variable("FLEETCTL_WEBHOOK", &chat.url);
    let mut cluster = Cluster::start(world).unwrap();

    burn_in_with(&cluster, "march");
    let refused = chat.next_message();
    let text = refused["text"].as_str().unwrap();
    assert!(text.contains("n1/gpu0: memory-stuck-bit"), "{text}");
    cluster.restart_coordinator().unwrap();
    assert_eq!(chat.next_message(), refused);

    // A run's message is queued together with its change to the fleet's state, and messages go out
    // in order. So if the same finding were told again, that would come before the Xid.
    burn_in_with(&cluster, "march");
    eventually("the fleet's state has the second run", || {
        fleet_state(&cluster).devices()[0]["tested"]["run"] == 2
    });
    std::fs::write(cluster.world.kernel_log("n1").unwrap(), XID_OF_GPU1).unwrap();
    let mut news = chat.next_message();
    while news["id"] == refused["id"] {
        news = chat.next_message();
    }
    assert_eq!(news["findings"][0]["code"], "ecc-uncorrected");
    assert_eq!(news["findings"][0]["devices"][0], "n1/gpu1");

    let log = std::fs::read_to_string(cluster.world.folder().join("coordinator.log")).unwrap();
    assert!(!log.contains(ChatTool::SECRET));
}
