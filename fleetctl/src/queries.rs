//! The verbs that look at nodes and runs, and `cancel`.

use anyhow::Result;
use fleet_proto::CardLifeRequest;
use fleet_proto::run::State;
use fleet_report::{Style, json, lists};

use crate::cli::{Client, Connection, Format, Views};
use crate::outputs::Outputs;
use crate::session::{self, Need, Session};
use crate::{follow, output};

pub fn print(client: &Client, text: String, value: &impl serde::Serialize) -> Result<u8> {
    print_as(client.format, text, value)
}

pub fn print_as(format: Format, text: String, value: &impl serde::Serialize) -> Result<u8> {
    output::print(&if format == Format::Json {
        json(value)?
    } else {
        text
    })
    .map(|()| 0)
}

pub async fn nodes(selection: String, client: &Client) -> Result<u8> {
    Session::with(client, Need::Agent, async |session| {
        let nodes = session.nodes(selection).await?;
        print(
            client,
            lists::nodes_text(&nodes, Style::of_stdout()),
            &lists::nodes_json(&nodes),
        )
    })
    .await
}

pub async fn runs(limit: u32, client: &Client) -> Result<u8> {
    Session::with(client, Need::Store, async |session| {
        let runs = session.runs(limit).await?;
        print(
            client,
            lists::runs_text(&runs, Style::of_stdout()),
            &runs.iter().map(lists::run_json).collect::<Vec<_>>(),
        )
    })
    .await
}

pub async fn watch(run: u64, client: &Connection, views: &Views) -> Result<u8> {
    let outputs = Outputs::open(views)?;
    Session::with(client, Need::Store, async |session| {
        follow::to_report(session, run, outputs, None).await
    })
    .await
}

/// Returns once the load has stopped.
pub async fn cancel(mut id: u64, client: &Client) -> Result<u8> {
    Session::with(client, Need::Store, async |session| {
        let run = follow::until_over(session, &mut id, true, |_| {}).await?;
        let what = if run.state() == State::Cancelled {
            "is cancelled"
        } else {
            "had already finished"
        };
        print(
            client,
            format!("Run {id} {what}. `fleetctl report {id}` gives its results.\n"),
            &lists::run_json(&run),
        )
    })
    .await
}

pub async fn history(card: String, client: &Client) -> Result<u8> {
    Session::with(client, Need::Store, async |session| {
        let (life, value) =
            session::joined(session.client.get_card_life(CardLifeRequest { card }).await).await?;
        print(
            client,
            fleet_report::life_text(&life, Style::of_stdout()),
            &value,
        )
    })
    .await
}
