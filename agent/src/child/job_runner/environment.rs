//! The variables that a trial's job is given.

use std::path::Path;
use std::process::Command;

use fleet_platform::os_text;
use fleet_proto::{Rendezvous, Task, Trial};

/// Gives the job the environment of whoever started the run, and the trial's variables over that.
pub(super) fn set(command: &mut Command, task: &Task, trial: &Trial, folder: &Path, port: u32) {
    command.env_clear();
    for entry in &trial.environment {
        if let Some(equals) = entry.iter().position(|&byte| byte == b'=') {
            let name = os_text::from_bytes(&entry[..equals]);
            let value = os_text::from_bytes(&entry[equals + 1..]);
            command.env(name, value);
        }
    }
    let uuids: Vec<_> = trial.gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
    command
        .envs(&trial.varied)
        .env("CUDA_VISIBLE_DEVICES", uuids.join(","))
        .env("FLEETCTL_DEVICE", task.devices.join(","))
        .env("FLEETCTL_NODES", &task.node)
        .env("FLEETCTL_TRIAL", trial.number.to_string())
        .env("FLEETCTL_TRIAL_DIR", folder)
        .env("MASTER_PORT", port.to_string());
    if let Some(rendezvous) = &trial.rendezvous {
        set_rendezvous(command, task, trial, rendezvous, port);
    }
    if trial.sanitize {
        // PyTorch's pool would hide an overrun from the sanitizer.
        command.env("PYTORCH_NO_CUDA_MEMORY_CACHING", "1");
    }
}

/// Tells the job how to meet its other nodes.
fn set_rendezvous(
    command: &mut Command,
    task: &Task,
    trial: &Trial,
    rendezvous: &Rendezvous,
    port: u32,
) {
    let address = &rendezvous.master_address;
    let node_count = rendezvous.nodes.len().to_string();
    let node_rank = task.member_index().to_string();
    let shared_with_torchrun = [
        ("MASTER_ADDR", address.clone()),
        ("MASTER_PORT", port.to_string()),
        ("NNODES", node_count.clone()),
        ("NODE_RANK", node_rank.clone()),
        ("NPROC_PER_NODE", trial.gpus.len().to_string()),
    ];
    for (name, value) in shared_with_torchrun {
        // torchrun takes the default of each of its flags from the name with this prefix.
        command.env(format!("PET_{name}"), &value).env(name, value);
    }

    let is_ipv6 = address.contains(':');
    let endpoint = if is_ipv6 {
        format!("[{address}]:{port}")
    } else {
        format!("{address}:{port}")
    };
    command
        .env("PET_RDZV_ENDPOINT", endpoint)
        .env("FLEETCTL_NODES", rendezvous.nodes.join(","))
        // These two are for a job with one process a node. A launcher sets them anew for its ranks.
        .env("RANK", node_rank)
        .env("WORLD_SIZE", node_count);
}
