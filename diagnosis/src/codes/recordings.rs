//! The codes for what only a recording of a job shows.

area! {
    recordings:

    /// The job printed nothing for longer than `record --stall` allows, and a look at its processes
    /// did not show why.
    JobWentQuiet = entry("job-went-quiet", Cause::Undetermined, Action::Retest)
        .properties(&[ExcludesNoNode]);

    /// A task's recording stops before its job's end. Its node went down or lost the disk, or
    /// `record` was killed there.
    RecordingCutOff = entry("recording-cut-off", Cause::Undetermined, Action::Retest);
}
