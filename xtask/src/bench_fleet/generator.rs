//! Many nodes in one process, each with the agent's own link and outbox, and its own key and connection.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fleet_agent::link::{self, Dial, LinkEvent};
use fleet_agent::outbox::Outbox;
use fleet_proto::coordinator_message::Message as Order;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::fake_node;

const LINK_TEST: Duration = Duration::from_secs(1);
/// Nodes are switched on one after the other.
const BOOTING: Duration = Duration::from_millis(8);

async fn serve(number: usize, dial: Dial, mut reconnect: watch::Receiver<()>) -> String {
    let inventory = fake_node::inventory(number, super::CARDS);
    let bad = super::bad_card(number).unwrap_or_default();
    let mut outbox = Outbox::new(format!("{:032x}", fastrand::u128(..)), &[]);
    let mut seen = HashSet::new();
    let mut due = BTreeMap::new();
    loop {
        let (events, mut heard) = mpsc::channel(16);
        let mut stream = None;
        let mut link = Box::pin(link::maintain(dial.clone(), events));
        loop {
            let next = due.first_key_value().map(|((at, _), _)| *at);
            tokio::select! {
                refusal = &mut link => return refusal,
                _ = reconnect.changed() => break,
                Some(event) = heard.recv() => match event {
                    LinkEvent::Opened(opened) => {
                        opened.try_send(outbox.hello(inventory.clone(), Vec::new())).ok();
                        stream = Some(opened);
                    }
                    LinkEvent::Received(order) => match order.message {
                        Some(Order::Acknowledged(sequence)) => outbox.acknowledge(sequence),
                        Some(Order::Start(task)) if seen.insert(task.id.clone()) => {
                            let takes = task.stress().map_or(Duration::ZERO, |it| LINK_TEST.max(Duration::from_millis(it.budget_ms)));
                            let all = fake_node::observations(&inventory, &task, &bad);
                            let now = Instant::now();
                            // A third at a time, as windows end.
                            let at = |index: usize| now + takes * (3 * (index + 1)).div_ceil(all.len()) as u32 / 3;
                            due.extend(all.iter().enumerate().map(|(index, it)| ((at(index), (seen.len(), index)), Box::new(it.clone()))));
                        }
                        _ => {}
                    },
                },
                () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {
                    let now = Instant::now();
                    due.extract_if(.., |(at, _), _| *at <= now).for_each(|(_, it)| outbox.push(&it));
                }
            }
            if let Some(stream) = &stream {
                outbox.pump(|event| stream.try_reserve().map(|room| room.send(event())).is_ok());
            }
        }
    }
}

/// At each line on stdin, every node drops its connection and dials again. It ends with stdin.
pub fn run(first: usize, count: usize, folder: &Path) -> Result<()> {
    let command = std::fs::read_to_string(folder.join("join-command"))?;
    let [token, _, _, _, address, _, pin] = command.split_whitespace().collect::<Vec<_>>()[..]
    else {
        bail!("an unknown join command")
    };
    let invitation = Some((
        token.split_once('=').context("no token")?.1.to_owned(),
        pin.parse().map_err(anyhow::Error::msg)?,
    ));
    let addresses = address
        .parse::<fleet_rpc::Addresses>()
        .map_err(anyhow::Error::msg)?;
    let (order, reconnect) = watch::channel(());
    std::thread::spawn(move || {
        std::io::stdin()
            .lines()
            .for_each(|_| order.send_replace(()));
        std::process::exit(0)
    });
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let mut nodes = JoinSet::new();
            for number in first..first + count {
                let node = fake_node::inventory(number, 0).node;
                let credentials = folder.join(format!("keys/{number}"));
                nodes.spawn(serve(
                    number,
                    Dial {
                        addresses: addresses.clone(),
                        node,
                        credentials,
                        invitation: invitation.clone(),
                    },
                    reconnect.clone(),
                ));
                sleep(BOOTING).await;
            }
            bail!("a node stopped: {:?}", nodes.join_next().await)
        })
}
