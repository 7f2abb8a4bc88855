//! The running jobs, with their groups of stacks.

use fleet_diagnosis::Live;

use crate::layout::Style;
use crate::live::{self, JobView};

/// A section for each job, and one for what could not be gathered.
pub(super) fn sections(live: &Live, style: Style) -> Vec<String> {
    let jobs = live::jobs(live).into_iter();
    let mut sections: Vec<_> = jobs.map(|job| job_section(&job, style)).collect();
    let remarks = live::remarks(live).into_iter();
    sections.push(remarks.map(|line| style.paragraph("", &line)).collect());
    sections
}

fn job_section(job: &JobView, style: Style) -> String {
    let mut out = style.heading("", &job.title);
    if !job.command.is_empty() {
        out += &style.command("  ", &job.command);
    }
    out += &style.paragraph("  ", &job.summary);
    for stack in &job.stacks {
        out += &style.paragraph("  - ", &stack.title);
        for line in &stack.lines {
            out += &format!("      {line}\n");
        }
    }
    out
}
