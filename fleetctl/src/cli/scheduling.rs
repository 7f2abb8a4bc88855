//! The flags that name the site's scheduler, for `coordinator` and `quarantine`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use fleet_scheduler::slurm::Slurm;
use fleet_scheduler::{Kubernetes, Scheduler};

#[derive(Clone, Copy, ValueEnum)]
enum SchedulerKind {
    Slurm,
    #[value(alias = "k8s")]
    Kubernetes,
}

/// The site's scheduler, and how many of its nodes fleetctl may take out of service.
#[derive(Args)]
#[command(next_help_heading = "Scheduler")]
pub struct Scheduling {
    /// Your scheduler. fleetctl keeps jobs off a node with a Slurm drain or a Kubernetes taint
    #[arg(long, env = "FLEETCTL_SCHEDULER", value_enum, ignore_case = true)]
    scheduler: Option<SchedulerKind>,
    /// Stop quarantining if more than this percentage of the nodes would be out of service. Any
    /// percentage but 0 allows one node
    #[arg(
        long,
        env = "FLEETCTL_MAX_QUARANTINED",
        default_value = "10",
        value_parser = percent,
        value_name = "PERCENT"
    )]
    pub max_quarantined: u8,
    /// The folder of a Kubernetes service account, which holds ca.crt and token
    #[arg(
        long,
        env = "FLEETCTL_KUBERNETES_ACCOUNT",
        default_value = "/var/run/secrets/kubernetes.io/serviceaccount",
        value_name = "DIR"
    )]
    pub kubernetes_account: PathBuf,
}

impl Scheduling {
    /// A client for the scheduler, if one was named.
    pub fn scheduler(&self) -> Result<Option<Arc<dyn Scheduler>>> {
        match self.scheduler {
            None => Ok(None),
            Some(SchedulerKind::Slurm) => Ok(Some(Arc::new(Slurm::default()))),
            Some(SchedulerKind::Kubernetes) => {
                let kubernetes = Kubernetes::new(&self.kubernetes_account)?;
                Ok(Some(Arc::new(kubernetes)))
            }
        }
    }
}

fn percent(text: &str) -> Result<u8> {
    match text.trim_end_matches('%').parse() {
        Ok(percent @ 0..=100) => Ok(percent),
        _ => bail!("give a whole percentage, such as 10"),
    }
}
