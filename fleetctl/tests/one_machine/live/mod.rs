//! `triage --live` on real processes and sockets, and who may ask for it.

pub mod stand_in;

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use fleet_proto::agent_message::Message as Said;
use fleet_proto::{AgentMessage, BURN_IN_CAPABILITY, Hello, Host, Inventory, PROTOCOL};
use fleet_rpc::agents_client::AgentsClient;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::IntervalStream;

use self::stand_in::*;
use crate::machine::*;
use crate::site::*;

pub const RAS_ADDRESS: &str = "NCCL_RAS_ADDR";
const WORKER_SOCKET: &str = "TORCH_WORKER_SERVER_SOCKET";

#[track_caller]
fn report(machine: &Machine, arguments: &str, status: i32) -> Value {
    let json = machine.expect(&format!("{arguments} --format json"), status, "");
    serde_json::from_str(&json).unwrap()
}

/// The first finding's code, ranks and nodes.
fn verdict(report: &Value) -> Value {
    let finding = &report["findings"][0];
    json!([finding["code"], finding["ranks"], finding["nodes"]])
}

/// The nodes that have the gap with this code.
fn nodes_with_gap<'a>(report: &'a Value, code: &str) -> Option<&'a str> {
    let mut gaps = report["live"]["gaps"].as_array().unwrap().iter();
    gaps.find(|gap| gap["code"] == code)?["nodes"].as_str()
}

/// A job whose first rank serves these two statuses of RAS.
fn job_with_ras(machine: &Machine, statuses: [String; 2]) -> StandIn<'_> {
    let (address, listener) = serve_ras(statuses);
    let variables = [(RAS_ADDRESS, &*address)];
    let mut job = StandIn::on(machine);
    job.start_rank(&variables, Some(listener.into()));
    job.start_rank(&variables, None);
    job.start_rank(&variables, None);
    job
}

pub fn ras_json(counts: [u64; 3]) -> String {
    let rank = |(rank, count)| json!({ "rank": rank, "collective_counts": { "AllReduce": count } });
    let ranks: Vec<_> = (0..).zip(counts).map(rank).collect();
    json!({ "communicators": [{ "size": 3, "ranks": ranks }] }).to_string()
}

#[test]
fn the_odd_stack_is_named_and_another_job_and_the_job_itself_are_left_alone() {
    let machine = Machine::new();
    let mut job = StandIn::in_functions(&machine, ["all_reduce", "<load>\x1b[2J", "all_reduce"]);
    let _other = StandIn::in_functions(&machine, ["elsewhere"; 3]);

    let report = report(&machine, &job.look("-o page.html"), UNDETERMINED);
    assert_eq!(verdict(&report), json!(["rank-stands-apart", [1], ["box"]]));
    assert_eq!(
        report["live"]["jobs"][0]["groups"][1]["ranks"],
        json!([0, 2])
    );
    for private in ["elsewhere", "a-secret-of-the-job"] {
        assert!(!report.to_string().contains(private));
    }
    let page = machine.read("page.html");
    assert!(page.contains("<code>&lt;load&gt; [2J (train.py:7)</code>"));

    let words = "on box (suspect) <load> [2J (train.py:7) - Ranks 0, 2 on box all_reduce";
    let text = machine.expect(&job.look("-o ticket.md"), UNDETERMINED, words);
    assert!(text.contains("-- torchrun --nproc-per-node=3 train.py`"));
    assert!(
        machine
            .read("ticket.md")
            .contains("- `<load> [2J (train.py:7)`")
    );
    for rank in &mut job.ranks {
        assert_eq!(rank.try_wait().unwrap(), None);
        wait_for_state(rank.id(), 'S');
    }
}

#[test]
fn without_stacks_the_way_out_is_given_and_a_stopped_rank_is_still_found() {
    let machine = Machine::new();
    let mut job = StandIn::on(&machine);
    for _ in 0..3 {
        job.start_rank(&[], None);
    }
    machine.expect(&job.look(""), UNDETERMINED, "`pip install py-spy`");

    job.install_py_spy();
    kill_process(Pid::from_child(&job.ranks[2]), Signal::STOP).unwrap();
    wait_for_state(job.ranks[2].id(), 'T');
    let report = report(&machine, &job.look(""), UNDETERMINED);
    assert_eq!(nodes_with_gap(&report, "no-right-to-trace"), Some("box"));
    assert_eq!(verdict(&report), json!(["rank-stands-apart", [2], ["box"]]));
}

#[test]
fn ras_is_asked_twice_so_that_a_moving_job_is_not_called_hung() {
    let machine = Machine::new();
    let moving = job_with_ras(&machine, [[9, 8, 9], [20, 19, 20]].map(ras_json));
    machine.expect(&moving.look(""), OK, "every job is moving");
    let hung = job_with_ras(&machine, [[9, 8, 9]; 2].map(ras_json));
    let report = report(&machine, &hung.look(""), UNDETERMINED);
    assert_eq!(verdict(&report), json!(["rank-late", [1], ["box"]]));
}

#[test]
fn an_older_ras_answers_in_text_and_nonsense_is_a_gap() {
    let machine = Machine::new();
    let text = "Communicators... (0.00s)\n\
                0 1 1 3 3 3 RUNNING MISMATCH\n\
                #0-0 (27a079b828ff1a75) MISMATCH\n\
                Communicator ranks have different collective operation counts\n\
                2 ranks have launched up to operation 9\n\
                Rank 2 has launched up to operation 8 -- GPU 2 managed by process 7 on node box\n";
    let older = job_with_ras(&machine, [text; 2].map(String::from));
    let hung = report(&machine, &older.look(""), UNDETERMINED);
    assert_eq!(verdict(&hung), json!(["rank-late", [2], ["box"]]));

    let broken = job_with_ras(&machine, ["{\"communicators\": ["; 2].map(String::from));
    let unread = report(&machine, &broken.look(""), UNDETERMINED);
    assert_eq!(nodes_with_gap(&unread, "ras-failed"), Some("box"));
}

#[test]
fn each_ranks_flight_recorder_is_found_by_the_start_of_its_path() {
    let machine = Machine::new();
    let mut job = StandIn::on(&machine);
    let start = machine.path("w").display().to_string();
    for (rank, number) in [4, 5, 5].into_iter().enumerate() {
        let entry = json!({
            "process_group": ["0", ""], "collective_seq_id": number,
            "profiling_name": "gloo:all_reduce", "retired": number == 4,
        });
        let listener = UnixListener::bind(format!("{start}{rank}")).unwrap();
        serve_flight_recorder(&listener, &json!({ "entries": [entry] }));
        job.start_rank(&[(WORKER_SOCKET, &start)], Some(listener.into()));
    }
    let report = report(&machine, &job.look(""), UNDETERMINED);
    assert_eq!(verdict(&report), json!(["rank-late", [0], ["box"]]));
}

#[test]
fn a_socket_that_the_job_only_names_is_not_dialled() {
    let machine = Machine::new();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = tcp.local_addr().unwrap().to_string();
    let path = machine.path("other").display().to_string();
    let unix = UnixListener::bind(&path).unwrap();
    let mut job = StandIn::on(&machine);
    for _ in 0..3 {
        job.start_rank(&[(RAS_ADDRESS, &address), (WORKER_SOCKET, &path)], None);
    }
    machine.expect(&job.look(""), UNDETERMINED, "job-stands-still");
    tcp.set_nonblocking(true).unwrap();
    unix.set_nonblocking(true).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(unix.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn wrong_flags_are_refused_and_no_job_is_no_finding() {
    let machine = Machine::new();
    machine.expect("triage --job 7 --nodes all", USAGE, "--live");
    machine.expect("triage --live --watch 1h", USAGE, "100ms to 5m");
    let on_a_fleet = "triage --live --coordinator unix:socket";
    machine.expect(on_a_fleet, USAGE, "say with --nodes where the job runs");
    let look = StandIn::on(&machine).look("");
    let output = machine.command(&look).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("No process with a rank or a GPU"), "{text}");
}

fn start_agent(site: &Site, name: &str, options: &str) -> Service {
    let options = format!("--name {name} --state-dir {name} --kernel-log kmsg {options}");
    let agent = site.agent_with(&options, &site.token(""));
    agent.says("joined");
    agent
}

#[test]
fn a_look_takes_the_right_to_run_jobs_is_audited_and_is_not_stored() {
    let site = Site::new();
    let machine = &site.machine;
    let job = StandIn::in_functions(machine, ["all_reduce", "all_reduce", "private_loader"]);
    let user = fleet_platform::users::current_name();
    let allowing = start_agent(&site, "n1", &format!("--allow-jobs --job-user {user}"));
    let refusing = start_agent(&site, "n2", "");
    let look_as = |user: String| job.look(&format!("--nodes all {user}"));

    let viewer = look_as(site.user("vi", "--role viewer"));
    machine.expect(&viewer, ERROR, "that takes the role operator");
    let operator = look_as(site.user("op", "--role operator"));
    machine.expect(&operator, ERROR, "takes a token made with --jobs");
    assert!(!allowing.log().contains("looking at"));

    let allowed = look_as(site.user("ann", "--role operator --jobs"));
    let report = report(machine, &allowed, UNDETERMINED);
    assert_eq!(verdict(&report), json!(["rank-stands-apart", [2], ["n1"]]));
    assert_eq!(nodes_with_gap(&report, "jobs-not-allowed"), Some("n2"));
    assert!(report.to_string().contains("private_loader"));
    assert!(!refusing.log().contains("looking at"));

    let audit = site.json("audit");
    let entries = audit.as_array().unwrap().iter();
    let looks: Vec<_> = entries
        .filter(|entry| entry["action"] == "look-at-jobs")
        .map(|entry| json!([entry["actor"], entry["detail"]]))
        .collect();
    let detail = format!("the job {:?} on n[1-2]", job.name);
    assert_eq!(looks, [json!(["ann", detail])]);

    for folder in [".local/state/fleetctl/coordinator", "n1", "logs"] {
        for file in walkdir::WalkDir::new(machine.path(folder))
            .into_iter()
            .flatten()
        {
            let bytes = fs::read(file.path()).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            assert!(!text.contains("private_loader"), "{file:?}");
        }
    }
}

#[test]
fn no_job_is_shown_without_tls() {
    let machine = Machine::new();
    let coordinator = Service::start(&machine, "coordinator --listen 127.0.0.1:0 --insecure", "");
    let address = coordinator.address();
    let look = format!("triage --live --nodes all --coordinator {address}");
    machine.expect(
        &look,
        ERROR,
        "no running job is shown through an address without TLS",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_is_offline_or_has_a_released_agent_is_named_with_the_way_out() {
    let site = Site::new();
    let job = StandIn::on(&site.machine);
    let user = site.user("ann", "--role operator --jobs");
    let look = job.look(&format!("--nodes n1 {user}"));
    start_agent(&site, "n1", "").stop();
    site.coordinator.says("left");
    let offline = report(&site.machine, &look, UNDETERMINED);
    assert_eq!(nodes_with_gap(&offline, "offline"), Some("n1"));

    let hello = Hello {
        protocol: PROTOCOL,
        start_id: "released".into(),
        capabilities: vec![BURN_IN_CAPABILITY.into()],
        inventory: Some(Inventory {
            node: "n1".into(),
            host: Some(Host::default()),
            job_user: "nobody".into(),
            ..Inventory::default()
        }),
        ..Hello::default()
    };
    let message = Some(Said::Hello(hello));
    let seconds = IntervalStream::new(tokio::time::interval(std::time::Duration::from_secs(1)));
    let heartbeats = seconds.map(|_| AgentMessage::default());
    let messages = tokio_stream::once(AgentMessage { message }).chain(heartbeats);
    let channel = site.channel(&site.tls("n1/credentials.pem")).await;
    let _orders = AgentsClient::new(channel).session(messages).await.unwrap();
    let words = "On n1: Nothing was seen, since the agent is too old to look at jobs. Upgrade it";
    site.machine.expect(&look, UNDETERMINED, words);
}
