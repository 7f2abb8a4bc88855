//! The stories that a history can tell.

use fastrand::Rng;

use super::world::World;
use super::{hardware_stories as hardware, sound_stories as sound};

/// What happens to a cluster, besides its ordinary traffic.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Scenario {
    /// Nothing.
    Plain,
    /// One user's cron job breaks, and is resubmitted hundreds of times onto a few nodes.
    RetryStorm,
    /// Several users share a script or a dataset, which is broken for hours, on their own nodes.
    BrokenGroup,
    /// Jobs fail everywhere for about an hour, and many users' retries meet on one node.
    BadHour,
    /// Most nodes crash at once.
    PowerCut,
    /// A few nodes take only jobs of days, which fail no more often an hour than others.
    LongJobNodes,
    /// A few nodes take everyone's short tests, and a `partition` column says so.
    DebugPartition,
    /// The same, without that column.
    UnnamedDebugPartition,
    /// A user whose jobs mostly fail has a node of their own, and runs nowhere else.
    OwnedNode,
    /// An array of thousands of tasks fails.
    HugeArray,
    /// Jobs of up to hundreds of nodes run, and the widest fail most.
    WideJobs,
    /// A user runs to the time limit every time, on favourite nodes.
    TimeoutUser,
    /// A node failed most runs for the first weeks, was away for days, and has been sound since.
    Repaired,

    /// A card fails 30 to 60% of its runs.
    LemonCard,
    /// A node fails 30 to 60% of its runs.
    LemonNode,
    /// A node has failed most runs for the last week or so.
    NewFault,
    /// For the last day or two, a node has killed every job within seconds.
    BlackHole,
    /// A node crashes on most days.
    CrashingNode,
    /// The same, under jobs of up to hundreds of nodes.
    CrashingUnderWideJobs,
    /// A node hangs 30 to 60% of the jobs that would have finished.
    HangingNode,
    /// Two nodes each fail 30 to 60% of their runs.
    TwoLemons,
    /// A lemon node, a bad hour and a retry storm.
    LemonAmidNoise,
}

impl Scenario {
    /// Those in which no hardware is bad when the table ends.
    pub const SOUND: [Self; 13] = [
        Self::Plain,
        Self::RetryStorm,
        Self::BrokenGroup,
        Self::BadHour,
        Self::PowerCut,
        Self::LongJobNodes,
        Self::DebugPartition,
        Self::UnnamedDebugPartition,
        Self::OwnedNode,
        Self::HugeArray,
        Self::WideJobs,
        Self::TimeoutUser,
        Self::Repaired,
    ];
    /// Those in which some is.
    pub const FAULTY: [Self; 9] = [
        Self::LemonCard,
        Self::LemonNode,
        Self::NewFault,
        Self::BlackHole,
        Self::CrashingNode,
        Self::CrashingUnderWideJobs,
        Self::HangingNode,
        Self::TwoLemons,
        Self::LemonAmidNoise,
    ];

    pub(super) fn has_very_wide_jobs(self) -> bool {
        matches!(self, Self::WideJobs | Self::CrashingUnderWideJobs)
    }

    /// Writes the story into an ordinary world.
    pub(super) fn stage(self, world: &mut World, random: &mut Rng) {
        match self {
            Self::Plain => {}
            Self::RetryStorm => sound::retry_storm(world, random),
            Self::BrokenGroup => sound::broken_group(world, random),
            Self::BadHour => sound::bad_hour(world, random),
            Self::PowerCut => sound::power_cut(world, random),
            Self::LongJobNodes => sound::long_job_nodes(world, random),
            Self::DebugPartition => {
                sound::debug_partition(world, random);
                world.names_partitions = true;
            }
            Self::UnnamedDebugPartition => sound::debug_partition(world, random),
            Self::OwnedNode => sound::owned_node(world, random),
            Self::HugeArray => sound::huge_array(world, random),
            Self::WideJobs => sound::wide_jobs(world, random),
            Self::TimeoutUser => sound::timeout_user(world, random),
            Self::Repaired => hardware::repaired(world, random),
            Self::LemonCard => hardware::lemon_card(world, random),
            Self::LemonNode => hardware::lemon_node(world, random),
            Self::NewFault => hardware::new_fault(world, random),
            Self::BlackHole => hardware::black_hole(world, random),
            Self::CrashingNode => hardware::crashing_node(world, random),
            Self::CrashingUnderWideJobs => {
                sound::wide_jobs(world, random);
                hardware::crashing_under_wide_jobs(world, random);
            }
            Self::HangingNode => hardware::hanging_node(world, random),
            Self::TwoLemons => {
                hardware::lemon_node(world, random);
                hardware::lemon_node(world, random);
            }
            Self::LemonAmidNoise => {
                hardware::lemon_node(world, random);
                sound::bad_hour(world, random);
                sound::retry_storm(world, random);
            }
        }
    }
}
