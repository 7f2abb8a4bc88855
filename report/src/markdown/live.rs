//! The running jobs, with their groups of stacks.

use fleet_diagnosis::Live;

use super::{code, plain, sentence};
use crate::live;

pub(super) fn section(live: &Live) -> String {
    let mut out = String::new();
    for job in live::jobs(live) {
        out += &format!("\n### {}\n\n", plain(&job.title));
        if !job.command.is_empty() {
            out += &format!("Command: {}\n\n", code(&job.command));
        }
        out += &format!("{}\n\n", sentence(&job.summary));
        for stack in &job.stacks {
            out += &format!("- {}\n", sentence(&stack.title));
            for line in &stack.lines {
                out += &format!("  - {}\n", code(line));
            }
        }
    }
    let remarks = live::remarks(live);
    if !remarks.is_empty() {
        out += "\n### Not shown\n\n";
    }
    for remark in remarks {
        out += &format!("- {}\n", sentence(&remark));
    }
    out
}
