//! The running jobs, with their groups of stacks.

use fleet_diagnosis::Live;
use fleet_proto::text::printable;
use maud::{Markup, html};

use super::sentence;
use crate::live;

pub(super) fn sections(live: &Live) -> Markup {
    let remarks = live::remarks(live);
    html! {
        @for job in live::jobs(live) {
            section {
                h2 { (printable(&job.title)) }
                @if !job.command.is_empty() { p { code { (job.command) } } }
                p { (sentence(&job.summary)) }
                @for stack in &job.stacks {
                    p { b { (sentence(&stack.title)) } }
                    ul { @for line in &stack.lines { li { code { (line) } } } }
                }
            }
        }
        @if !remarks.is_empty() {
            section {
                h2 { "Not shown" }
                ul { @for remark in &remarks { li { (sentence(remark)) } } }
            }
        }
    }
}
