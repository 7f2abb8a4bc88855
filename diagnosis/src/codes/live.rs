//! The codes for what a look at a running job shows, beside those of `log_ranks`.

area! {
    live:

    /// A rank of a running job is doing something else than the others, which wait. Its data, a
    /// branch that only it takes and its node's hardware can all cause that.
    RankStandsApart = entry("rank-stands-apart", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Symptom,
            "Read that rank's stack. Once the job has ended, run `fleetctl burn-in --nodes NODE \
             --suite standard`.",
        );

    /// A running job did not get on while it was watched, and no rank stands out. It may hang, be
    /// idle, or wait for something that all its ranks share, such as a file server.
    JobStandsStill = entry("job-stands-still", Cause::Undetermined, Action::Diagnose)
        .in_logs(
            Weight::Symptom,
            "Its stacks show what it waits for. To see whether it only pauses, run `fleetctl \
             triage --nodes NODE --live --watch 2m`.",
        );

    /// Too little could be gathered to tell whether a job on these nodes hangs.
    JobsNotSeen = entry("jobs-not-seen", Cause::Undetermined, Action::FixSetup)
        .in_logs(
            Weight::Symptom,
            "Mend what the report lists as not gathered, and run `fleetctl triage --nodes NODE \
             --live` again.",
        );
}
