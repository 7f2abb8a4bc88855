//! What operators ask of the executor: to list nodes, to preview, start and cancel runs, and to
//! forget nodes.

use std::collections::BTreeSet;
use std::time::Instant;

use fleet_diagnosis::{Evidence, NodeEvidence};
use fleet_platform::unix_ms;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ids::RunId;
use fleet_proto::run::State;
use fleet_proto::{Inventory, Node, Run, RunPreview, RunSpec, StartRunRequest, hostlist, text};
use tonic::Status;

use super::{ActiveRun, Executor, NodeList};
use crate::store::StoredRun;
use crate::{Error, job_scope, network_scope, scope};

const HOSTLIST_CHARS_IN_A_MESSAGE: usize = 200;
pub(super) const HOSTLIST_CHARS_IN_THE_AUDIT_LOG: usize = 1000;

/// The names as a hostlist for a message, or `None` if there are none.
fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> Option<String> {
    let list = hostlist::fold(names);
    (!list.is_empty()).then(|| text::shorten(&list, HOSTLIST_CHARS_IN_A_MESSAGE))
}

/// A run that has passed every check.
struct Checked {
    preview: RunPreview,
    nodes: Vec<Inventory>,
}

impl Executor {
    fn inventories(&self) -> Vec<&Inventory> {
        let nodes = self.registry.nodes.values();
        nodes.map(|node| &node.inventory).collect()
    }

    pub(super) fn nodes(&self, selection: &str, now: Instant) -> Result<NodeList, Status> {
        let mut listed = NodeList::default();
        for inventory in scope::select(selection, &BTreeSet::new(), &self.inventories())? {
            let name = inventory.node.as_str();
            let Some(node) = self.registry.nodes.get(name) else {
                continue;
            };
            let works_on_it = |active: &&ActiveRun| {
                active
                    .evidence
                    .nodes
                    .get(name)
                    .is_some_and(NodeEvidence::is_working)
            };
            let runs = self
                .runs
                .values()
                .filter(works_on_it)
                .map(|active| active.run.id)
                .collect();
            listed.push(&Node {
                online: node.online(),
                last_seen_unix_ms: node.last_seen_ms(unix_ms()),
                runs,
                has_twin: node.has_twin(now),
                inventory: Some(inventory.clone()),
            });
        }
        Ok(listed)
    }

    /// A node belongs to one run from that run's start to its end, because any of its cards may be
    /// wanted as a control. Only a run that waits for idle nodes lets another take them.
    fn check_free<'a>(
        &self,
        names: impl Iterator<Item = &'a String> + Clone,
    ) -> Result<(), Status> {
        for (id, active) in &self.runs {
            let is_in_run = |name: &&String| active.owns(name);
            if let Some(taken) = listed(names.clone().filter(is_in_run)) {
                return Err(Status::failed_precondition(format!(
                    "run {id} has {taken}: wait for it with `fleetctl watch {id}`, cancel it, \
                     or choose other nodes"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn preview(&self, mut spec: Option<RunSpec>) -> Result<RunPreview, Status> {
        if let Some(spec) = &mut spec {
            spec.sort();
        }
        Ok(self.check_run(spec.as_ref(), &[])?.preview)
    }

    /// `environment` is that of a job's trials.
    fn check_run(
        &self,
        spec: Option<&RunSpec>,
        environment: &[Vec<u8>],
    ) -> Result<Checked, Status> {
        let is_online = |name: &str| self.registry.online(name);
        let waits_for_idle_nodes = spec.map(scope::check_when_idle).transpose()? == Some(true);
        if let Some(spec) = spec.and_then(RunSpec::reproduce) {
            job_scope::check(spec, environment)?;
            let nodes = self.selected_nodes(&spec.nodes, "")?;
            self.check_free(nodes.iter().map(|node| &node.node))?;
            let preview = job_scope::preview(spec, &nodes, is_online)?;
            return Ok(Checked { preview, nodes });
        }
        let spec = scope::checked(spec)?;
        let mut nodes = self.selected_nodes(&spec.nodes, &spec.expect_nodes)?;
        network_scope::keep_partners(spec, &mut nodes, is_online);
        self.check_free(nodes.iter().map(|node| &node.node))?;
        let mut preview = scope::preview(spec, &self.settings.limits, &nodes, is_online)?;
        preview.waits_for_idle_nodes = waits_for_idle_nodes;
        Ok(Checked { preview, nodes })
    }

    /// The selected nodes, if there are any.
    pub(super) fn selected_nodes(
        &self,
        selection: &str,
        expect_nodes: &str,
    ) -> Result<Vec<Inventory>, Status> {
        let nodes = scope::resolve(selection, expect_nodes, &self.inventories())?;
        if nodes.is_empty() && self.registry.nodes.is_empty() {
            return Err(Status::not_found(
                "no agent has joined: start `fleetctl agent` on each node",
            ));
        }
        if nodes.is_empty() {
            return Err(Status::not_found("no node matches all of --nodes"));
        }
        Ok(nodes)
    }

    /// Gives the run's nodes, unless it would load one that the operator was not shown.
    fn check_start(&self, request: &StartRunRequest) -> Result<Vec<Inventory>, Status> {
        let checked = self.check_run(request.spec.as_ref(), &request.environment)?;
        if let Some(confirmed) = &request.confirmed {
            let shown: BTreeSet<_> = confirmed.online_nodes.iter().collect();
            let online = checked.preview.online_nodes.iter();
            if let Some(unshown) = listed(online.filter(|name| !shown.contains(name))) {
                return Err(Status::aborted(format!(
                    "{unshown} came online after the plan was shown, so nothing was started; \
                     run the command again"
                )));
            }
        }
        Ok(checked.nodes)
    }

    /// The outer error is the store's, and stops the coordinator. The inner one is a refusal.
    pub(super) async fn start(
        &mut self,
        mut request: StartRunRequest,
        now: Instant,
    ) -> Result<Result<Run, Status>, Error> {
        if let Some(spec) = &mut request.spec {
            spec.sort();
        }
        let nodes = match self.check_start(&request) {
            Ok(nodes) => nodes,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let names = nodes.iter().map(|node| &node.node);
        let offline = names.clone().filter(|name| !self.registry.online(name));
        let run = Run {
            spec: request.spec,
            state: State::Running.into(),
            started_unix_ms: unix_ms(),
            started_by: request.user,
            nodes: hostlist::fold(names),
            simulated: nodes.iter().any(Inventory::simulated),
            offline_nodes: hostlist::fold(offline),
            ..Run::default()
        };

        let mut writer = self.store.write().await?;
        let run = writer.create_run(run, &nodes).await?;
        writer
            .audit(&run.started_by, "start-run", &audit_detail(&run))
            .await?;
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
        let mut active = ActiveRun::new(stored, now);
        active.environment = request.environment;
        self.runs.insert(active.id(), active);
        Ok(Ok(run))
    }

    /// Gives the run as it is now, or `None` if it is over.
    pub(super) async fn cancel(
        &mut self,
        id: RunId,
        actor: &str,
        now: Instant,
    ) -> Result<Option<Run>, Error> {
        let Some(active) = self.runs.get_mut(&id) else {
            return Ok(None);
        };
        if active.run.state() == State::Running && active.judging.is_none() {
            active.run.set_state(State::Cancelling);
            active.needs_planning = true;
            // The load stops first, so that a store that is in trouble cannot keep it going.
            for (task_id, task) in &active.open {
                self.registry
                    .send(&task.node, Order::StopTask(task_id.to_string()), now);
            }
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
        let has_joined = |name: &str| self.registry.nodes.contains_key(name);
        if let Some(unknown) = listed(nodes.difference(enrolled).filter(|name| !has_joined(name))) {
            return Err(Status::not_found(format!(
                "no node is called {unknown}; `fleetctl nodes` lists them"
            )));
        }
        if let Some(online) = listed(nodes.iter().filter(|name| self.registry.online(name))) {
            return Err(Status::failed_precondition(format!(
                "{online} is online: stop its agent, or revoke it, first"
            )));
        }
        self.check_free(nodes.iter())?;
        self.registry
            .nodes
            .retain(|name, _| !nodes.contains(&**name));
        Ok(())
    }
}

fn audit_detail(run: &Run) -> String {
    let nodes = text::shorten(&run.nodes, HOSTLIST_CHARS_IN_THE_AUDIT_LOG);
    let work = match run.reproduce().and_then(|spec| spec.job.as_ref()) {
        Some(job) => format!("the job {:?}", job.command),
        None => match run.rolling() {
            Some(test) => format!("a rolling test ({})", test.reason().name()),
            None => "a burn-in".into(),
        },
    };
    format!("run {} on {nodes}: {work}", run.id)
}
