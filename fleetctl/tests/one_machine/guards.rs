//! Each guard of a coordinator, and what it refuses.

use std::fmt::Debug;
use std::fs::File;

use fleet_proto::agent_message::Message as Said;
use fleet_proto::*;
use fleet_rpc::Address;
use fleet_rpc::access_client::AccessClient;
use fleet_rpc::agents_client::AgentsClient;
use fleet_rpc::control_client::ControlClient;
use fleet_rpc::tls::Tls;
use serde_json::Value;
use tokio_stream::StreamExt;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::machine::{ERROR, OK};
use crate::site::{PATIENCE, Site, eventually};

/// The shortest burn-in that a host can have.
const BRIEFLY: &str = "--tests vote --duration 1s";

/// The first message of an agent of version 9.9.
fn hello(node: &str, protocol: u32) -> AgentMessage {
    let inventory = Inventory {
        node: node.into(),
        agent_version: "9.9".into(),
        host: Some(Host::default()),
        ..Inventory::default()
    };
    let hello = Hello {
        protocol,
        start_id: "start".into(),
        capabilities: vec![BURN_IN_CAPABILITY.into()],
        inventory: Some(inventory),
        ..Hello::default()
    };
    AgentMessage {
        message: Some(Said::Hello(hello)),
    }
}

/// An event whose observation is that many bytes of rubbish.
fn event(sequence: u64, bytes: usize) -> AgentMessage {
    let event = Event {
        sequence,
        observation: vec![0xFF; bytes],
        ..Event::default()
    };
    AgentMessage {
        message: Some(Said::Event(event)),
    }
}

/// Opens an agent's stream, sends these messages, and leaves it open.
async fn session(
    channel: &Channel,
    messages: impl IntoIterator<Item = AgentMessage, IntoIter: Send + 'static>,
) -> Result<Streaming<CoordinatorMessage>, Status> {
    let messages = tokio_stream::iter(messages).chain(tokio_stream::pending());
    let response = AgentsClient::new(channel.clone()).session(messages).await?;
    Ok(response.into_inner())
}

/// Makes a call that every user may make.
async fn list_runs(channel: &Channel) -> Result<(), Status> {
    let mut client = ControlClient::new(channel.clone());
    client.list_runs(ListRunsRequest::default()).await?;
    Ok(())
}

#[track_caller]
fn assert_refused<T: Debug>(answer: Result<T, Status>, code: Code) {
    let refusal = answer.unwrap_err();
    assert_eq!(refusal.code(), code, "{refusal}");
}

/// Gets a node its certificate, in `NAME/credentials.pem`, and leaves no agent running.
fn enrol(site: &Site, name: &str) -> Tls {
    site.joined_agent(name).stop();
    site.coordinator.says(&format!("left node=\"{name}\""));
    site.tls(&format!("{name}/credentials.pem"))
}

#[tokio::test]
async fn no_certificate_or_that_of_another_ca_opens_nothing() {
    let site = Site::new();
    site.user("ann", "--role admin");
    let own = site.tls("ann");
    list_runs(&site.channel(&own).await).await.unwrap();

    let anonymous = Tls {
        identity: None,
        ..own.clone()
    };
    let anonymous = site.channel(&anonymous).await;
    assert_refused(list_runs(&anonymous).await, Code::Unauthenticated);
    let as_an_agent = session(&anonymous, [hello("n1", PROTOCOL)]).await;
    assert_refused(as_an_agent, Code::Unauthenticated);
    let mut access = AccessClient::new(anonymous);
    let token = access.create_token(CreateTokenRequest::default()).await;
    assert_refused(token, Code::Unauthenticated);

    let other_site = Site::new();
    other_site.user("ann", "--role admin");
    let foreign = other_site.tls("ann");
    let address = Address::Tls(site.address.clone());
    let foreign_but_trusting = Tls {
        pin: own.pin,
        ..foreign.clone()
    };
    // In TLS 1.3 a client may learn only at its first call that its certificate was refused.
    if let Ok(channel) = address.connect(Some(&foreign_but_trusting)).await {
        list_runs(&channel).await.unwrap_err();
    }
    let distrust = address
        .connect(Some(&foreign))
        .await
        .unwrap_err()
        .to_string();
    assert!(
        distrust.contains("its CA is not the one with the pin"),
        "{distrust}"
    );

    let without_tls = format!("runs --coordinator http://{}", site.address);
    site.machine.expect(&without_tls, ERROR, "fleetctl:");
    let without_login = format!("runs --coordinator {}", site.address);
    let refusal = "there is no certificate for";
    site.machine.expect(&without_login, ERROR, refusal);
}

/// The part of a token, ID.SECRET, that must never be stored or logged.
fn secret_of(token: &Value) -> &str {
    let (_id, secret) = token["token"].as_str().unwrap().split_once('.').unwrap();
    secret
}

#[test]
fn a_token_that_is_wrong_expired_spent_revoked_or_for_another_is_refused() {
    let site = Site::new();
    let for_ann = |ttl: &str| site.token(&format!("--role viewer --name ann --ttl {ttl}"));
    let login_is_refused = |token: &Value, words| site.log_in_with(token, "again", ERROR, words);

    let expired = for_ann("1ms");
    login_is_refused(&expired, "this token has expired");

    let spent = for_ann("1h");
    site.log_in_with(&spent, "ann", OK, "Logged in as the viewer ann");
    login_is_refused(&spent, "this token is spent");

    let revoked = for_ann("1h");
    let revoke = format!("revoke --token {}", revoked["token"].as_str().unwrap());
    site.machine.expect(&revoke, OK, "Revoked 1 token and 0");
    login_is_refused(&revoked, "this token is revoked");

    let mut wrong = for_ann("1h");
    let wrong_secret = "0".repeat(secret_of(&wrong).len());
    wrong["token"] = format!("{}.{wrong_secret}", wrong["id"].as_str().unwrap()).into();
    login_is_refused(&wrong, "this token is not known");

    login_is_refused(&site.token(""), "this token is for the agent of any name");
    site.agent("n1", "n1", &for_ann("1h"))
        .says("this token is for the viewer ann");
    site.agent("n2", "n2", &site.token("--name n1"))
        .says("this token is for the agent n1");

    let audit = site.json("audit");
    let access = site.json("access");
    let on_record = format!("{}{audit}{access}", site.coordinator.log());
    for token in [expired, spent, revoked] {
        assert!(!on_record.contains(secret_of(&token)));
    }
    assert!(!on_record.contains("PRIVATE"));
}

#[tokio::test]
async fn an_agent_speaks_for_its_own_node_alone_and_a_user_for_none() {
    let site = Site::new();
    let agent = site.channel(&enrol(&site, "n1")).await;
    let for_another_node = session(&agent, [hello("n2", PROTOCOL)]).await;
    assert_refused(for_another_node, Code::PermissionDenied);
    assert_refused(list_runs(&agent).await, Code::PermissionDenied);
    let token = format!("token {}", site.as_holder_of("n1/credentials.pem"));
    site.machine.expect(&token, ERROR, "takes the role admin");

    // It is no help to a user to have a node's name.
    site.user("n2", "--role admin");
    let user = site.channel(&site.tls("n2")).await;
    let as_an_agent = session(&user, [hello("n2", PROTOCOL)]).await;
    assert_refused(as_an_agent, Code::PermissionDenied);

    let too_new = session(&agent, [hello("n1", PROTOCOL + 1)]).await;
    let refusal = too_new.unwrap_err().message().to_owned();
    assert!(refusal.starts_with("agent 9.9 speaks"), "{refusal}");
    assert!(refusal.ends_with("upgrade the coordinator"), "{refusal}");
    session(&agent, [hello("n1", PROTOCOL)]).await.unwrap();
}

/// Asks, as that user, for an experiment with a job.
fn start_job_as(site: &Site, user: &str) -> Result<(), Status> {
    let job = Job {
        command: vec!["true".into()],
        directory: "/".into(),
    };
    let experiment = ReproduceSpec {
        nodes: "all".into(),
        job: Some(job),
        gpus: 1,
        max_trials: 1,
        ..ReproduceSpec::default()
    };
    let spec = RunSpec {
        kind: Some(run_spec::Kind::Reproduce(experiment)),
        ..RunSpec::default()
    };
    let request = StartRunRequest {
        spec: Some(spec),
        ..StartRunRequest::default()
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let channel = site.channel(&site.tls(user)).await;
        ControlClient::new(channel).start_run(request).await?;
        Ok(())
    })
}

#[test]
fn each_role_does_its_part_and_no_more_and_every_change_is_on_record() {
    let site = Site::new();
    let _agent = site.joined_agent("n1");
    let viewer = site.user("vi", "--role viewer");
    let operator = site.user("op", "--role operator");
    let job_runner = site.user("jo", "--role operator --jobs");
    let expect = |user: &str, arguments: &str, status, words| {
        let as_user = format!("{arguments} {user}");
        site.machine.expect(&as_user, status, words);
    };

    let burn_in = format!("burn-in --nodes all {BRIEFLY}");
    let dry_run = format!("{burn_in} --dry-run");
    expect(&viewer, &dry_run, OK, "Nothing was started");
    let refusal = "takes the role operator, and this certificate is for the viewer vi";
    expect(&viewer, &burn_in, ERROR, refusal);
    expect(&operator, &burn_in, OK, "No fault found");
    expect(&viewer, "report", OK, "n1 host pass");
    expect(&viewer, "cancel 1", ERROR, "takes the role operator");
    for verb in ["token", "access", "audit", "revoke --user vi", "forget n1"] {
        expect(&job_runner, verb, ERROR, "takes the role admin");
    }

    assert_refused(start_job_as(&site, "op"), Code::PermissionDenied);
    // This user gets as far as learning that the node runs no jobs.
    assert_refused(start_job_as(&site, "jo"), Code::FailedPrecondition);

    let audit = site.json("audit");
    for (actor, action) in [
        ("coordinator", "create-ca"),
        ("n1", "enrol"),
        ("vi", "enrol"),
        ("op", "start-run"),
    ] {
        let mut entries = audit.as_array().unwrap().iter();
        let is_on_record =
            entries.any(|entry| entry["actor"] == actor && entry["action"] == action);
        assert!(is_on_record, "{actor} {action} is not in {audit:#}");
    }
    assert_eq!(site.json(&format!("runs {viewer}"))[0]["started_by"], "op");
}

#[test]
fn revoking_ends_open_streams_and_the_load() {
    let site = Site::new();
    let machine = &site.machine;
    let viewer = site.user("vi", "--role viewer");
    let operator = site.user("op", "--role operator");
    let token = site.token("");
    let mut agent = site.agent("n1", "n1", &token);
    agent.says("joined");
    let long_run = format!("burn-in --nodes all --tests vote --duration 1h --detach {operator}");
    machine.expect(&long_run, OK, "Run 1 started");
    let second_run = format!("burn-in --nodes n1 {operator}");
    machine.expect(&second_run, ERROR, "run 1 has n1");

    let mut watch = machine.command(&format!("watch {viewer}"));
    watch.stderr(File::create(machine.path("progress")).unwrap());
    let mut watcher = watch.spawn().unwrap();
    eventually("the run is watched", || {
        machine.read("progress").contains("running")
    });
    machine.expect("revoke --user vi", OK, "1 certificate");
    assert_eq!(watcher.wait().unwrap().code(), Some(ERROR));
    let progress = machine.read("progress");
    assert!(progress.contains("this certificate is revoked"));

    let token_id = token["id"].as_str().unwrap();
    let revoke = format!("revoke --token {token_id} --with-certificates");
    machine.expect(&revoke, OK, "1 certificate");
    assert_eq!(agent.child.wait().unwrap().code(), Some(ERROR));
    agent
        .says("is revoked")
        .says("n1/host: the agent was stopped");

    // A new token revives neither the node's key nor its name.
    site.agent("n1", "n1", &site.token(""))
        .says("this key is revoked");
    site.agent("n1", "fresh", &site.token(""))
        .says("another agent has joined as n1");
}

#[tokio::test]
async fn an_oversized_message_is_refused() {
    let site = Site::new();
    site.user("op", "--role operator");
    let outcomes = vec![Outcome {
        error: "x".repeat(MAX_MESSAGE_BYTES),
        ..Outcome::default()
    }];
    let mut control = ControlClient::new(site.channel(&site.tls("op")).await);
    let added = control.add_outcomes(AddOutcomesRequest { outcomes }).await;
    assert_refused(added, Code::OutOfRange);

    // Anyone may try to enrol, so the limit on that call is far lower.
    let agent = site.channel(&enrol(&site, "n1")).await;
    let request = EnrolRequest {
        token: "x".repeat(100_000),
        ..EnrolRequest::default()
    };
    let enrolment = AccessClient::new(agent.clone()).enrol(request).await;
    assert_refused(enrolment, Code::OutOfRange);

    let messages = [hello("n1", PROTOCOL), event(1, MAX_MESSAGE_BYTES)];
    let answers = session(&agent, messages).await.unwrap();
    let refusal = answers.filter_map(Result::err).next().await.unwrap();
    assert_eq!(refusal.code(), Code::OutOfRange);
}

#[tokio::test]
async fn an_agent_that_floods_and_never_reads_holds_up_no_one() {
    let site = Site::new();
    let operator = site.user("op", "--role operator");
    let flooder = site.channel(&enrol(&site, "n1")).await;
    let endless_events = (1..).map(|sequence| event(sequence, 200));
    let flood = std::iter::once(hello("n1", PROTOCOL)).chain(endless_events);
    let _unread = session(&flooder, flood).await.unwrap();

    // On another thread, so that this one goes on sending.
    let served = tokio::task::spawn_blocking(move || {
        let _other = site.joined_agent("n2");
        let burn_in = format!("burn-in --nodes n2 {BRIEFLY} {operator}");
        site.machine.expect(&burn_in, OK, "No fault found");
    });
    let in_time = tokio::time::timeout(PATIENCE, served).await;
    in_time.unwrap().unwrap();
}
