//! Each guard of a coordinator, and what it refuses.

use std::time::Duration;

use fleet_proto::agent_message::Message as Said;
use fleet_proto::*;
use fleet_rpc::Address;
use fleet_rpc::access_client;
use fleet_rpc::agents_client::AgentsClient;
use fleet_rpc::control_client::ControlClient;
use fleet_rpc::tls::Tls;
use tokio_stream::StreamExt;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::site::*;

fn hello(node: &str, protocol: u32) -> AgentMessage {
    let inventory = Inventory {
        node: node.into(),
        agent_version: "9.9".into(),
        host: Some(Host::default()),
        ..Inventory::default()
    };
    let capabilities = vec![BURN_IN_CAPABILITY.into()];
    let hello = Hello {
        protocol,
        start_id: "start".into(),
        capabilities,
        inventory: Some(inventory),
        ..Hello::default()
    };
    AgentMessage {
        message: Some(Said::Hello(hello)),
    }
}

fn event(sequence: u64, bytes: usize) -> AgentMessage {
    AgentMessage {
        message: Some(Said::Event(Event {
            sequence,
            observation: vec![0xFF; bytes],
            ..Event::default()
        })),
    }
}

async fn session(
    channel: &Channel,
    said: impl IntoIterator<Item = AgentMessage, IntoIter: Send + 'static>,
) -> Result<Streaming<CoordinatorMessage>, Status> {
    let said = tokio_stream::iter(said).chain(tokio_stream::pending());
    AgentsClient::new(channel.clone())
        .session(said)
        .await
        .map(tonic::Response::into_inner)
}

async fn list_runs(channel: Channel) -> Result<(), Status> {
    ControlClient::new(channel)
        .list_runs(ListRunsRequest::default())
        .await
        .map(drop)
}

/// Its certificate is in `NAME/credentials.pem`, and no agent runs.
fn enrol(site: &Site, name: &str) -> Tls {
    let mut agent = site.agent(name, name, &site.token(""));
    agent.says("joined");
    agent.stop();
    site.coordinator.says(&format!("left node=\"{name}\""));
    site.tls(&format!("{name}/credentials.pem"))
}

#[tokio::test]
async fn no_certificate_or_that_of_another_ca_opens_nothing() {
    let site = Site::new();
    let other = Site::new();
    let _ = site.user("ann", "--role admin");
    let _ = other.user("ann", "--role admin");
    let own = site.tls("ann");
    let foreign = other.tls("ann");
    list_runs(site.channel(&own).await).await.unwrap();

    let bare = site
        .channel(&Tls {
            identity: None,
            ..own.clone()
        })
        .await;
    assert_eq!(
        list_runs(bare.clone()).await.unwrap_err().code(),
        Code::Unauthenticated
    );
    assert_eq!(
        session(&bare, [hello("n1", PROTOCOL)])
            .await
            .unwrap_err()
            .code(),
        Code::Unauthenticated
    );
    let tokens = access_client::AccessClient::new(bare)
        .create_token(CreateTokenRequest::default())
        .await;
    assert_eq!(tokens.unwrap_err().code(), Code::Unauthenticated);

    let address = Address::Tls(site.address.clone());
    if let Ok(channel) = address
        .connect(Some(&Tls {
            pin: own.pin,
            ..foreign.clone()
        }))
        .await
    {
        list_runs(channel).await.unwrap_err();
    }
    assert!(
        address
            .connect(Some(&foreign))
            .await
            .unwrap_err()
            .contains("its CA is not the one with the pin")
    );
    site.machine.expect(
        &format!("runs --coordinator http://{}", site.address),
        1,
        "fleetctl:",
    );
    site.machine.expect(
        &format!("runs --coordinator {}", site.address),
        1,
        "there is no certificate for",
    );
}

#[test]
fn a_token_that_is_wrong_expired_spent_revoked_or_for_another_is_refused() {
    let site = Site::new();
    let for_ann = |options: &str| site.token(&format!("--role viewer --name ann --ttl {options}"));
    let brief = for_ann("1ms");
    let spent = for_ann("1h");
    let revoked = for_ann("1h");
    let mut wrong = for_ann("1h");
    site.log_in_with(&brief, "ann", 1, "this token has expired");
    site.log_in_with(&spent, "ann", 0, "Logged in as the viewer ann");
    site.log_in_with(&spent, "again", 1, "this token is spent");
    site.machine.expect(
        &format!("revoke --token {}", revoked["token"].as_str().unwrap()),
        0,
        "Revoked 1 token and 0",
    );
    site.log_in_with(&revoked, "again", 1, "this token is revoked");
    site.agent("n1", "n1", &wrong)
        .says("this token is for the viewer ann");
    wrong["token"] = format!("{}.{}", wrong["id"].as_str().unwrap(), "0".repeat(32)).into();
    site.log_in_with(&wrong, "again", 1, "this token is not known");
    site.log_in_with(
        &site.token(""),
        "again",
        1,
        "this token is for the agent of any name",
    );
    site.agent("n2", "n2", &site.token("--name n1"))
        .says("this token is for the agent n1");

    let said =
        site.coordinator.log() + &site.json("audit").to_string() + &site.json("access").to_string();
    let secret = |token: &serde_json::Value| {
        token["token"]
            .as_str()
            .unwrap()
            .split_once('.')
            .unwrap()
            .1
            .to_owned()
    };
    assert!(
        [brief, spent, revoked]
            .iter()
            .all(|token| !said.contains(&secret(token)))
            && !said.contains("PRIVATE")
    );
}

#[tokio::test]
async fn an_agent_speaks_for_its_own_node_alone_and_a_user_for_none() {
    let site = Site::new();
    let agent = site.channel(&enrol(&site, "n1")).await;
    let _ = site.user("n2", "--role admin");
    assert_eq!(
        session(&agent, [hello("n2", PROTOCOL)])
            .await
            .unwrap_err()
            .code(),
        Code::PermissionDenied
    );
    assert_eq!(
        list_runs(agent.clone()).await.unwrap_err().code(),
        Code::PermissionDenied
    );
    site.machine.expect(
        &format!("token {}", site.as_holder_of("n1/credentials.pem")),
        1,
        "takes the role admin",
    );
    let user = site.channel(&site.tls("n2")).await;
    assert_eq!(
        session(&user, [hello("n2", PROTOCOL)])
            .await
            .unwrap_err()
            .code(),
        Code::PermissionDenied
    );

    let newer = session(&agent, [hello("n1", PROTOCOL + 1)])
        .await
        .unwrap_err();
    assert!(
        newer.message().starts_with("agent 9.9 speaks")
            && newer.message().ends_with("upgrade the coordinator"),
        "{newer}"
    );
    session(&agent, [hello("n1", PROTOCOL)]).await.unwrap();
}

#[test]
fn each_role_does_its_part_and_no_more_and_every_change_is_on_record() {
    let site = Site::new();
    site.agent("n1", "n1", &site.token("")).says("joined").log();
    let viewer = site.user("vi", "--role viewer");
    let operator = site.user("op", "--role operator");
    let (runner, expect) = (
        site.user("jo", "--role operator --jobs"),
        |arguments: String, status, words| site.machine.expect(&arguments, status, words),
    );
    let agent = site.agent("n1", "n1", &site.token(""));
    agent.says("joined");
    let burn_in = "burn-in --nodes all --tests vote --duration 1s";
    expect(
        format!("{burn_in} {viewer} --dry-run"),
        0,
        "Nothing was started",
    );
    expect(
        format!("{burn_in} {viewer}"),
        1,
        "takes the role operator, and this certificate is for the viewer vi",
    );
    expect(format!("{burn_in} {operator}"), 0, "No fault found");
    expect(format!("report {viewer}"), 0, "n1 host pass");
    expect(format!("cancel 1 {viewer}"), 1, "takes the role operator");
    for verb in ["token", "access", "audit", "revoke --user vi", "forget n1"] {
        expect(format!("{verb} {runner}"), 1, "takes the role admin");
    }

    let start_job = |file| {
        let job = Job {
            command: vec!["true".into()],
            directory: "/".into(),
        };
        let spec = ReproduceSpec {
            nodes: "all".into(),
            job: Some(job),
            gpus: 1,
            max_trials: 1,
            ..ReproduceSpec::default()
        };
        let request = StartRunRequest {
            spec: Some(RunSpec {
                kind: Some(run_spec::Kind::Reproduce(spec)),
                ..Default::default()
            }),
            ..Default::default()
        };
        let start = async {
            ControlClient::new(site.channel(&site.tls(file)).await)
                .start_run(request)
                .await
        };
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(start)
            .unwrap_err()
            .code()
    };
    // The second gets as far as learning that the node runs no jobs.
    assert_eq!(
        [start_job("op"), start_job("jo")],
        [Code::PermissionDenied, Code::FailedPrecondition]
    );

    let log = site.json("audit");
    let changes: Vec<_> = log
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}", it["actor"], it["action"]).replace('"', ""))
        .collect();
    assert!(
        [
            "coordinator create-ca",
            "n1 enrol",
            "vi enrol",
            "op start-run"
        ]
        .iter()
        .all(|it| changes.contains(&it.to_string())),
        "{changes:?}"
    );
    assert_eq!(site.json(&format!("runs {viewer}"))[0]["started_by"], "op");
}

#[test]
fn revoking_ends_open_streams_and_the_load() {
    let site = Site::new();
    let token = site.token("");
    let viewer = site.user("vi", "--role viewer");
    let operator = site.user("op", "--role operator");
    let mut agent = site.agent("n1", "n1", &token);
    agent.says("joined");
    site.machine.expect(
        &format!("burn-in --nodes all --tests vote --duration 1h --detach {operator}"),
        0,
        "Run 1 started",
    );
    site.machine
        .expect(&format!("burn-in --nodes n1 {operator}"), 1, "run 1 has n1");
    let log = site.machine.write("watch", "");
    let mut watcher = site
        .machine
        .command(&format!("watch {viewer}"))
        .stderr(std::fs::File::create(&log).unwrap())
        .spawn()
        .unwrap();
    eventually("it is watched", || {
        std::fs::read_to_string(&log).unwrap().contains("running")
    });
    site.machine.expect("revoke --user vi", 0, "1 certificate");
    assert_eq!(watcher.wait().unwrap().code(), Some(1));
    assert!(
        std::fs::read_to_string(&log)
            .unwrap()
            .contains("this certificate is revoked")
    );

    site.machine.expect(
        &format!(
            "revoke --token {} --with-certificates",
            token["id"].as_str().unwrap()
        ),
        0,
        "1 certificate",
    );
    assert_eq!(agent.child.wait().unwrap().code(), Some(1));
    agent
        .says("is revoked")
        .says("n1/host: the agent was stopped");
    site.agent("n1", "n1", &site.token(""))
        .says("this key is revoked");
    site.agent("n1", "fresh", &site.token(""))
        .says("another agent has joined as n1");
}

#[tokio::test]
async fn an_oversized_message_is_refused_and_a_flood_holds_up_no_one() {
    let site = Site::new();
    let agent = site.channel(&enrol(&site, "n1")).await;
    let operator = site.user("op", "--role operator");
    let outcomes = vec![Outcome {
        error: "x".repeat(MAX_MESSAGE_BYTES),
        ..Outcome::default()
    }];
    let added = ControlClient::new(site.channel(&site.tls("op")).await)
        .add_outcomes(AddOutcomesRequest { outcomes })
        .await;
    assert_eq!(added.unwrap_err().code(), Code::OutOfRange);
    let enrolment = access_client::AccessClient::new(agent.clone())
        .enrol(EnrolRequest {
            token: "x".repeat(100_000),
            ..Default::default()
        })
        .await;
    assert_eq!(enrolment.unwrap_err().code(), Code::OutOfRange);
    let orders = session(&agent, [hello("n1", PROTOCOL), event(1, MAX_MESSAGE_BYTES)])
        .await
        .unwrap();
    assert_eq!(
        orders.filter_map(Result::err).next().await.unwrap().code(),
        Code::OutOfRange
    );

    // This one also never reads what it is sent.
    let flood =
        std::iter::once(hello("n1", PROTOCOL)).chain((1..).map(|sequence| event(sequence, 200)));
    let _unread = session(&agent, flood).await.unwrap();
    let served = tokio::task::spawn_blocking(move || {
        let other = site.agent("n2", "n2", &site.token(""));
        other.says("joined");
        site.machine.expect(
            &format!("burn-in --nodes n2 --tests vote --duration 1s {operator}"),
            0,
            "No fault found",
        );
    });
    tokio::time::timeout(Duration::from_secs(120), served)
        .await
        .unwrap()
        .unwrap();
}
