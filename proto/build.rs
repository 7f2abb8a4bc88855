//! Generates the messages' types with protox, so that building needs no protoc.

const FILES: [&str; 9] = [
    "access",
    "facts",
    "live",
    "network",
    "pipe",
    "ranks",
    "recording",
    "rolling",
    "services",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=fleetctl");
    let paths = FILES.map(|name| format!("fleetctl/v1/{name}.proto"));
    let descriptors = protox::compile(paths, ["."])?;
    prost_build::Config::new()
        .btree_map(["."])
        // Only a link's tasks have these, and a coordinator keeps a task for every card.
        .boxed(".fleetctl.v1.Stress.peer")
        .boxed(".fleetctl.v1.Task.member")
        // These are larger than the other kinds of work, of observation and of message.
        .boxed(".fleetctl.v1.Task.work.traffic")
        .boxed(".fleetctl.v1.Observation.fact.flow_result")
        .boxed(".fleetctl.v1.AgentMessage.message.look_answer")
        // Few clues have one, and a clue is the largest kind of observation.
        .boxed(".fleetctl.v1.Clue.traceback")
        // Only the event of a burn-in has one.
        .boxed(".fleetctl.v1.CardEvent.measurement")
        .compile_fds(descriptors)?;
    Ok(())
}
