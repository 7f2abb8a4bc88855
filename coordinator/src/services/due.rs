//! Says what a policy for rolling tests makes due.

use fleet_platform::unix_ms;
use fleet_proto::{DueNode, RollingPolicy};
use tonic::Status;

use super::Services;
use crate::Policy;
use crate::executor::{DueQuestion, Request};
use crate::rolling::watch_list;

impl Services {
    /// The queue of the policy that is `proposed`, or else of the coordinator's own.
    pub async fn due_nodes(&self, proposed: Option<RollingPolicy>) -> Result<Vec<DueNode>, Status> {
        let policy = match (proposed, &self.rolling) {
            (Some(proposed), _) => Policy::try_from(proposed).map_err(Status::invalid_argument)?,
            (None, Some(own)) => Policy::clone(own),
            (None, None) => {
                return Err(Status::failed_precondition(
                    "this coordinator runs no rolling tests. Start it with --rolling SUITE",
                ));
            }
        };
        let turn = self.reports.turn().await;
        let watch_list = match self.rolling {
            Some(_) => None,
            None => Some(watch_list::of_store(&self.store, unix_ms()).await?),
        };
        let question = DueQuestion {
            standings: self.fleet.standings(policy.burn_in.clone()).await?,
            watch_list,
            policy,
        };
        drop(turn);
        self.ask(|reply| Request::Due(Box::new(question), reply))
            .await
    }
}
