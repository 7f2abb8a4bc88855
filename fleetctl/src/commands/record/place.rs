//! This process's place in its job: alone, or one task of a step that `srun` started.

use fleet_diagnosis::timestamp;

/// Slurm allows no step more tasks than this.
const MOST_TASKS: u32 = 1 << 20;

/// Which job this is, and which of its tasks.
#[derive(Debug, PartialEq)]
pub struct Place {
    /// A name that all tasks of the job work out alike. It is safe in a file's name.
    pub job: String,
    /// This task's number, from 0.
    pub task: u32,
    /// How many tasks there are.
    pub tasks: u32,
    /// The hostlist of their nodes.
    pub nodes: String,
}

impl Place {
    /// The place of this process, which runs on `node`.
    pub fn of_this_process(node: &str) -> Self {
        let has_terminal = fleet_platform::this_process::has_terminal();
        let in_step = Self::in_step(|name| std::env::var(name).ok(), has_terminal);
        in_step.unwrap_or_else(|| {
            let time = timestamp(fleet_platform::unix_ms()).replace(['-', ':'], "");
            Self {
                job: format!("{time}-{node}-{}", std::process::id()),
                task: 0,
                tasks: 1,
                nodes: node.into(),
            }
        })
    }

    fn in_step(variable: impl Fn(&str) -> Option<String>, has_terminal: bool) -> Option<Self> {
        let number = |name: &str| variable(name)?.parse::<u32>().ok();
        // `srun --pty` starts a shell in each task, but a command is typed into only one. The tasks
        // of a step that is started from that shell inherit the variable, and have no terminal.
        if has_terminal && variable("SLURM_PTY_PORT").is_some() {
            return None;
        }
        let tasks = number("SLURM_STEP_NUM_TASKS").filter(|&tasks| tasks <= MOST_TASKS)?;
        let task = number("SLURM_PROCID").filter(|&task| task < tasks)?;
        let job = number("SLURM_JOB_ID")?;
        let step = number("SLURM_STEP_ID")?;
        // A requeued job has its old id again, and so may one of another cluster. The port that its
        // srun listens on tells them apart.
        let port = number("SLURM_SRUN_COMM_PORT").unwrap_or(0);
        Some(Self {
            job: format!("{job}.{step}-{port}"),
            task,
            tasks,
            nodes: variable("SLURM_STEP_NODELIST").unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::Place;

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 \
                        SLURM_SRUN_COMM_PORT=4000 SLURM_STEP_NODELIST=n[1-2]";

    /// `settings` are `NAME=VALUE`, with spaces between. The last of a name counts.
    fn place(settings: &str, has_terminal: bool) -> Option<Place> {
        let pairs = settings.split(' ').filter_map(|pair| pair.split_once('='));
        let variables: HashMap<_, _> = pairs.collect();
        Place::in_step(
            |name| variables.get(name).map(ToString::to_string),
            has_terminal,
        )
    }

    #[test]
    fn a_task_of_srun_knows_its_step() {
        let expected = Place {
            job: "7.2-4000".into(),
            task: 3,
            tasks: 4,
            nodes: "n[1-2]".into(),
        };
        assert_eq!(place(STEP, false), Some(expected));
        let from_a_shell = format!("{STEP} SLURM_PTY_PORT=1");
        assert_eq!(place(&from_a_shell, false), place(STEP, false));
    }

    #[test]
    fn a_batch_script_a_terminal_and_nonsense_are_no_step() {
        assert_eq!(
            place("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4", false),
            None
        );
        for change in [
            "SLURM_PTY_PORT=1",
            "SLURM_PROCID=4",
            "SLURM_JOB_ID=../x",
            "SLURM_STEP_NUM_TASKS=4000000000",
        ] {
            assert_eq!(place(&format!("{STEP} {change}"), true), None, "{change}");
        }
    }
}
