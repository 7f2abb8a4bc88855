//! Reads what `scontrol show node` says of a node's GPUs.

use fleet_scheduler::slurm;

/// How many GPUs Slurm has on a node. It is `None` if Slurm does not say, or some are MIG instances.
pub fn whole_cards_of_node(name: &str) -> Option<usize> {
    whole_cards(&slurm::command("scontrol", &["show", "node", name]).ok()?)
}

/// Reads a line such as `Gres=gpu:h100:4(S:0,2),nic:1`.
fn whole_cards(record: &str) -> Option<usize> {
    let mut lines = record.lines();
    let resources = lines.find_map(|line| line.trim().strip_prefix("Gres="))?;
    let mut total: usize = 0;
    for resource in resources.split(',') {
        let without_sockets = resource.split('(').next()?;
        let Some(type_and_count) = without_sockets.strip_prefix("gpu:") else {
            continue;
        };
        // NVML's names for MIG profiles are such as 1g.5gb.
        if type_and_count.contains("g.") {
            return None;
        }
        let count = type_and_count.rsplit(':').next()?.parse().ok()?;
        total = total.checked_add(count)?;
    }
    Some(total)
}

#[cfg(test)]
mod tests {
    use super::whole_cards;

    #[test]
    fn cards_of_every_type_count_and_mig_instances_leave_no_count() {
        let count = |resources| whole_cards(&format!("NodeName=a\n   Gres={resources}\n"));
        assert_eq!(count("gpu:2"), Some(2));
        assert_eq!(count("gpu:h100:4(S:0,2),nic:1,gpu:l4:1(S:1)"), Some(5));
        assert_eq!(count("(null)"), Some(0));
        assert_eq!(count("gpu:a100:1(S:0),gpu:a100_1g.5gb:7(S:0)"), None);
    }
}
