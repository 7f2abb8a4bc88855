//! Asks a coordinator what its rolling tests have due, and prints that.

use anyhow::{Result, bail};
use fleet_proto::{DueNode, ListDueRequest, RollingPolicy};
use fleet_report::Style;
use fleet_report::lists::due;
use fleet_rpc::control_client::ControlClient;
use tonic::Code;

use super::{admin, replies};
use crate::cli::{Connection, Format};
use crate::output;

/// The queue of a policy. With `None`, it is that of the coordinator's own.
pub async fn list(connection: &Connection, policy: Option<RollingPolicy>) -> Result<Vec<DueNode>> {
    let mut client = ControlClient::new(admin::connect(connection).await?);
    match client.list_due(ListDueRequest { policy }).await {
        Err(status) if status.code() == Code::Unimplemented => {
            bail!("the coordinator that is running is too old for rolling tests. Upgrade it")
        }
        reply => replies::collect(reply?).await,
    }
}

/// Prints a queue as the command's answer.
pub fn print(nodes: &[DueNode], format: Format) -> Result<()> {
    let now_ms = fleet_platform::unix_ms();
    let text = due::text(nodes, now_ms, Style::of_stdout());
    output::answer(format, &text, &due::json(nodes))
}
