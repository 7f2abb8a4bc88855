//! Reads from a process's variables which rank of which job it is.

use std::collections::BTreeMap;

use fleet_proto::{Ranks, text};

/// Names and ids are cut after this many characters.
const MOST_ID_CHARS: usize = 100;

pub(super) const RAS_ADDRESS: &str = "NCCL_RAS_ADDR";
pub(super) const WORKER_SOCKET: &str = "TORCH_WORKER_SERVER_SOCKET";
const SLURM_JOB: &str = "SLURM_JOB_ID";
const SLURM_STEP: &str = "SLURM_STEP_ID";
const TORCHRUN_MARK: &str = "TORCHELASTIC_RUN_ID";
const MASTER_ADDRESS: &str = "MASTER_ADDR";
const MASTER_PORT: &str = "MASTER_PORT";
const MPI_NAMESPACES: [&str; 3] = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID"];

/// The variables in which one kind of launcher numbers its ranks.
struct Numbering {
    rank: &'static str,
    world_size: &'static str,
    local_size: Option<&'static str>,
}

/// The innermost launcher comes first: torchrun's ranks also have those of the srun above it.
const NUMBERINGS: [Numbering; 4] = [
    Numbering {
        rank: "RANK",
        world_size: "WORLD_SIZE",
        local_size: Some("LOCAL_WORLD_SIZE"),
    },
    Numbering {
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: "OMPI_COMM_WORLD_SIZE",
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
    },
    Numbering {
        rank: "PMI_RANK",
        world_size: "PMI_SIZE",
        local_size: Some("MPI_LOCALNRANKS"),
    },
    // A batch script has SLURM_PROCID too, but only a step's tasks have the step's size.
    Numbering {
        rank: "SLURM_PROCID",
        world_size: "SLURM_STEP_NUM_TASKS",
        local_size: None,
    },
];

/// The few variables of a process that matter here. No other is kept, since any may be a secret.
#[derive(Clone, Default)]
pub(super) struct Variables(BTreeMap<String, String>);

/// A process's place in a job of several ranks.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Launch {
    /// What all ranks of the job share. It is empty if the launcher gives nothing of the kind.
    pub id: String,
    pub rank: u32,
    pub world_size: u32,
    /// 0 where the launcher does not say.
    pub local_size: u32,
    pub is_by_torchrun: bool,
}

impl FromIterator<(String, String)> for Variables {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(variables: I) -> Self {
        Self(variables.into_iter().collect())
    }
}

impl Variables {
    pub(super) fn is_wanted(name: &str) -> bool {
        let singles = [
            RAS_ADDRESS,
            WORKER_SOCKET,
            SLURM_JOB,
            SLURM_STEP,
            TORCHRUN_MARK,
            MASTER_ADDRESS,
            MASTER_PORT,
        ];
        let is_of = |numbering: &Numbering| {
            [numbering.rank, numbering.world_size].contains(&name)
                || numbering.local_size == Some(name)
        };
        singles.contains(&name) || MPI_NAMESPACES.contains(&name) || NUMBERINGS.iter().any(is_of)
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        let value = self.0.get(name)?;
        (!value.is_empty()).then_some(value)
    }

    pub(super) fn scheduler_id(&self) -> String {
        as_id(self.get(SLURM_JOB).unwrap_or(""))
    }

    pub(super) fn launch(&self) -> Option<Launch> {
        NUMBERINGS.iter().find_map(|numbering| {
            let rank = self.number(numbering.rank)?;
            let world_size = self.number(numbering.world_size)?;
            let local_size = numbering.local_size.and_then(|name| self.number(name));
            (rank < world_size).then(|| Launch {
                id: as_id(&self.launch_id().unwrap_or_default()),
                rank,
                world_size,
                local_size: local_size.unwrap_or(0),
                is_by_torchrun: self.get(TORCHRUN_MARK).is_some(),
            })
        })
    }

    fn number(&self, name: &str) -> Option<u32> {
        let number = self.get(name)?.parse().ok()?;
        (number <= Ranks::MOST).then_some(number)
    }

    /// The meeting point comes first, since a job may be started with one step for each node.
    fn launch_id(&self) -> Option<String> {
        if let (Some(address), Some(port)) = (self.get(MASTER_ADDRESS), self.get(MASTER_PORT)) {
            return Some(format!("{address}:{port}"));
        }
        match MPI_NAMESPACES.iter().find_map(|name| self.get(name)) {
            Some(namespace) => Some(namespace.into()),
            None => self.get(SLURM_STEP).map(|step| format!("step-{step}")),
        }
    }
}

fn as_id(value: &str) -> String {
    text::printable(&text::shorten(value, MOST_ID_CHARS))
}

#[cfg(test)]
impl Variables {
    /// Reads `NAME=VALUE` with spaces between, and keeps what would be kept of a process's.
    pub(super) fn parse(settings: &str) -> Self {
        let settings = settings.split(' ').filter_map(|word| word.split_once('='));
        let wanted = settings.filter(|(name, _)| Self::is_wanted(name));
        wanted
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(settings: &str) -> Option<String> {
        let launch = Variables::parse(settings).launch()?;
        Some(format!(
            "{} of {} in {}",
            launch.rank, launch.world_size, launch.id
        ))
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let srun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0";
        assert_eq!(place(srun).unwrap(), "1 of 2 in step-0");
        let torchrun = format!("{srun} RANK=9 WORLD_SIZE=16 MASTER_ADDR=n1 MASTER_PORT=29500");
        assert_eq!(place(&torchrun).unwrap(), "9 of 16 in n1:29500");
        let mpirun = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=77";
        assert_eq!(place(mpirun).unwrap(), "3 of 4 in 77");
        assert_eq!(place("PMI_RANK=0 PMI_SIZE=4").unwrap(), "0 of 4 in ");
    }

    #[test]
    fn a_batch_script_and_numbers_that_make_no_sense_give_no_rank() {
        for settings in [
            "SLURM_PROCID=0 SLURM_NTASKS=16",
            "RANK=4 WORLD_SIZE=4",
            "RANK=-1 WORLD_SIZE=4",
            "RANK=0 WORLD_SIZE=4000000000",
            "RANK=captain",
        ] {
            assert_eq!(place(settings), None, "{settings}");
        }
    }

    #[test]
    fn no_other_variable_is_kept() {
        assert_eq!(Variables::parse("HF_TOKEN=secret").get("HF_TOKEN"), None);
    }
}
