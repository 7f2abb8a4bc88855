//! What operators ask of the executor.

use std::collections::BTreeSet;
use std::time::Instant;

use fleet_diagnosis::{Evidence, NodeEvidence};
use fleet_platform::unix_ms;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::run::State;
use fleet_proto::{Inventory, Node, Run, RunPreview, RunSpec, StartRunRequest, hostlist, text};
use tonic::Status;

use super::{ActiveRun, Executor};
use crate::store::StoredRun;
use crate::{Error, job_scope, scope};

fn folded<'a>(names: impl IntoIterator<Item = &'a String>) -> Option<String> {
    Some(text::shorten(&hostlist::fold(names), 200)).filter(|names| !names.is_empty())
}

impl Executor {
    fn resolve(&self, nodes: &str, expect_nodes: &str) -> Result<Vec<Inventory>, Status> {
        scope::resolve(
            nodes,
            expect_nodes,
            &self
                .registry
                .nodes
                .values()
                .map(|node| &node.inventory)
                .collect::<Vec<_>>(),
        )
    }

    pub(super) fn nodes(&self, selection: &str, now: Instant) -> Result<Vec<Node>, Status> {
        let describe = |inventory: Inventory| {
            let works_on = |active: &&ActiveRun| {
                active
                    .evidence
                    .nodes
                    .get(&inventory.node)
                    .is_some_and(NodeEvidence::is_working)
            };
            let node = self.registry.nodes.get(&inventory.node)?;
            Some(Node {
                online: node.online(),
                last_seen_unix_ms: node.last_seen_ms(unix_ms()),
                runs: self
                    .runs
                    .values()
                    .filter(works_on)
                    .map(|active| active.run.id)
                    .collect(),
                has_twin: node.has_twin(now),
                inventory: Some(inventory),
            })
        };
        Ok(self
            .resolve(selection, "")?
            .into_iter()
            .filter_map(describe)
            .collect())
    }

    /// A node belongs to one run from that run's start to its end: any of its cards may be wanted as a control.
    fn check_free<'a>(
        &self,
        names: impl Iterator<Item = &'a String> + Clone,
    ) -> Result<(), Status> {
        for active in self.runs.values() {
            let in_it = |name: &&String| {
                active
                    .evidence
                    .nodes
                    .get(*name)
                    .is_some_and(|node| !node.never_joined())
            };
            if let Some(taken) = folded(names.clone().filter(in_it)) {
                let id = active.run.id;
                return Err(Status::failed_precondition(format!(
                    "run {id} has {taken}: wait for it with `fleetctl watch {id}`, cancel it, or choose other nodes"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn preview(
        &self,
        spec: Option<&RunSpec>,
    ) -> Result<(RunPreview, Vec<Inventory>), Status> {
        let online = |name: &str| self.registry.online(name);
        if let Some(spec) = spec.and_then(RunSpec::reproduce) {
            let nodes =
                job_scope::check(spec, &[]).and_then(|()| self.some_nodes(&spec.nodes, ""))?;
            return Ok((job_scope::preview(spec, &nodes, online)?, nodes));
        }
        let spec = scope::checked(spec)?;
        let nodes = self.some_nodes(&spec.nodes, &spec.expect_nodes)?;
        Ok((
            scope::preview(spec, &self.settings.limits, &nodes, online)?,
            nodes,
        ))
    }

    fn some_nodes(&self, nodes: &str, expect_nodes: &str) -> Result<Vec<Inventory>, Status> {
        let nodes = self.resolve(nodes, expect_nodes)?;
        match (nodes.is_empty(), self.registry.nodes.is_empty()) {
            (true, true) => Err(Status::not_found(
                "no agent has joined: start `fleetctl agent` on each node",
            )),
            (true, false) => Err(Status::not_found("no node matches all of --nodes")),
            _ => self
                .check_free(nodes.iter().map(|node| &node.node))
                .map(|()| nodes),
        }
    }

    fn check_start(&self, request: &StartRunRequest) -> Result<Vec<Inventory>, Status> {
        request
            .spec
            .as_ref()
            .and_then(RunSpec::reproduce)
            .map_or(Ok(()), |spec| job_scope::check(spec, &request.environment))?;
        let (preview, nodes) = self.preview(request.spec.as_ref())?;
        let shown = request
            .confirmed
            .as_ref()
            .map(|it| it.online_nodes.iter().collect::<BTreeSet<_>>());
        match shown.and_then(|shown| {
            folded(
                preview
                    .online_nodes
                    .iter()
                    .filter(|name| !shown.contains(name)),
            )
        }) {
            Some(unshown) => Err(Status::aborted(format!(
                "{unshown} came online after the plan was shown, so nothing was started; run the command again"
            ))),
            None => Ok(nodes),
        }
    }

    pub(super) async fn start(
        &mut self,
        mut request: StartRunRequest,
        now: Instant,
    ) -> Result<Result<Run, Status>, Error> {
        request.spec.iter_mut().for_each(RunSpec::sort);
        let nodes = match self.check_start(&request) {
            Ok(nodes) => nodes,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let run = Run {
            spec: request.spec,
            state: State::Running.into(),
            started_unix_ms: unix_ms(),
            started_by: request.user,
            nodes: hostlist::fold(nodes.iter().map(|node| &node.node)),
            simulated: nodes.iter().any(Inventory::simulated),
            offline_nodes: hostlist::fold(
                nodes
                    .iter()
                    .map(|node| &node.node)
                    .filter(|name| !self.registry.online(name)),
            ),
            ..Run::default()
        };
        let job = run
            .reproduce()
            .and_then(|spec| spec.job.as_ref())
            .map(|job| format!("the job {:?}", job.command));
        let mut writer = self.store.write().await?;
        let run = writer.create_run(run, &nodes).await?;
        let detail = format!(
            "run {} on {}: {}",
            run.id,
            text::shorten(&run.nodes, 1000),
            job.unwrap_or("a burn-in".into())
        );
        writer.audit(&run.started_by, "start-run", &detail).await?;
        writer.commit().await?;
        tracing::info!(
            run = run.id,
            nodes = run.nodes,
            by = run.started_by,
            "started"
        );
        let stored = StoredRun {
            run: run.clone(),
            evidence: Evidence::new(nodes),
            ..StoredRun::default()
        };
        self.runs
            .entry(run.id)
            .or_insert(ActiveRun::new(stored, now))
            .environment = request.environment;
        Ok(Ok(run))
    }

    pub(super) async fn cancel(
        &mut self,
        id: u64,
        actor: &str,
        now: Instant,
    ) -> Result<Option<Run>, Error> {
        let Some(active) = self.runs.get_mut(&id) else {
            return Ok(None);
        };
        if active.run.state() == State::Running && active.judging.is_none() {
            active.run.set_state(State::Cancelling);
            active.stale = true;
            // The load stops first, so that a store that is in trouble cannot keep it going.
            active.open.iter().for_each(|(id, task)| {
                self.registry
                    .send(&task.node, Order::StopTask(id.clone()), now)
            });
            let mut writer = self.store.write().await?;
            writer.update_run(&active.run).await?;
            writer
                .audit(actor, "cancel-run", &format!("run {id}"))
                .await?;
            writer.commit().await?;
        }
        Ok(Some(active.run.clone()))
    }

    pub(super) fn forget(
        &mut self,
        nodes: &BTreeSet<String>,
        enrolled: &BTreeSet<String>,
    ) -> Result<(), Status> {
        if let Some(unknown) = folded(
            nodes
                .difference(enrolled)
                .filter(|name| !self.registry.nodes.contains_key(*name)),
        ) {
            return Err(Status::not_found(format!(
                "no node is called {unknown}; `fleetctl nodes` lists them"
            )));
        }
        if let Some(online) = folded(nodes.iter().filter(|name| self.registry.online(name))) {
            return Err(Status::failed_precondition(format!(
                "{online} is online: stop its agent, or revoke it, first"
            )));
        }
        self.check_free(nodes.iter())?;
        self.registry.nodes.retain(|name, _| !nodes.contains(name));
        Ok(())
    }
}
