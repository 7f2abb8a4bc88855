//! Reads what `scontrol --details show job` says of one job.

use fleet_proto::hostlist;

const FIRST_KEY: &str = "JobId=";

/// One GPU of a job.
pub struct Card {
    /// The node that it is in.
    pub node: String,
    /// The GPU's number on its node, as Slurm counts.
    pub index: String,
}

/// The lines about one job. The default says nothing.
#[derive(Default)]
pub struct JobRecord {
    /// All but the first, which ends in a name that the job's user chose.
    lines: Vec<String>,
}

impl JobRecord {
    /// Picks a job out of a listing. An array's last task has the id of the whole array, so asking
    /// for it lists its siblings too.
    pub fn find(listing: &str, id: &str) -> Option<Self> {
        let first_words = format!("{FIRST_KEY}{id} ");
        let mut lines = listing.lines();
        lines.find(|line| line.starts_with(&first_words))?;
        let own_lines = lines.take_while(|line| !line.starts_with(FIRST_KEY));
        Some(Self {
            lines: own_lines.map(String::from).collect(),
        })
    }

    /// The value of a field such as `JobState`. It is empty if there is none.
    pub fn field(&self, key: &str) -> &str {
        let mut words = self.lines.iter().flat_map(|line| line.split_whitespace());
        let value = words.find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
        value.unwrap_or("")
    }

    /// The value of a field that holds a count or a Unix time.
    pub fn number(&self, key: &str) -> Option<u64> {
        self.field(key).parse().ok()
    }

    /// The job's GPUs. Slurm lists them only until the job ends.
    pub fn cards(&self) -> Vec<Card> {
        let of_lines = self.lines.iter().filter_map(|line| cards_on_line(line));
        of_lines.flatten().collect()
    }
}

/// Reads a line such as `     Nodes=a[1-2] CPU_IDs=0 Mem=0 GRES=gpu:h100:3(IDX:0-1,3)`.
fn cards_on_line(line: &str) -> Option<Vec<Card>> {
    let (nodes, rest) = line.strip_prefix("     Nodes=")?.split_once(' ')?;
    let (_, resources) = rest.split_once("GRES=")?;
    let indices: Vec<String> = resources
        .split(')')
        .filter_map(gpu_indices)
        .flatten()
        .collect();
    let mut cards = Vec::new();
    for node in hostlist::expand(nodes).ok()? {
        for index in &indices {
            cards.push(Card {
                node: node.clone(),
                index: index.clone(),
            });
        }
    }
    Some(cards)
}

/// Reads one resource such as `,gpu:h100:3(IDX:0-1,3`. Returns `None` if it is not GPUs.
fn gpu_indices(resource: &str) -> Option<Vec<String>> {
    let after_name = resource.trim_start_matches(',').strip_prefix("gpu")?;
    let (_, ranges) = after_name.split_once("(IDX:")?;
    hostlist::expand(&format!("[{ranges}]")).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards_of(listing: &[&str], id: &str) -> String {
        let cards = JobRecord::find(&listing.join("\n"), id).unwrap().cards();
        let name = |card: Card| format!("{}/{}", card.node, card.index);
        cards.into_iter().map(name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn reads_each_nodes_cards() {
        let listing = [
            "JobId=4 JobName=x",
            "   JobState=COMPLETING Reason=TimeLimit",
            "     Nodes=a[1-2] CPU_IDs=0 Mem=0 GRES=nic:1(IDX:5),gpu:h100:3(IDX:0-1,3)",
            "     Nodes=b CPU_IDs=0 Mem=0 GRES=",
        ];
        assert_eq!(cards_of(&listing, "4"), "a1/0 a1/1 a1/3 a2/0 a2/1 a2/3");
    }

    #[test]
    fn an_arrays_last_task_has_only_its_own_cards() {
        let listing = [
            "JobId=41 ArrayJobId=4 ArrayTaskId=0 JobName=x",
            "     Nodes=a CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)",
            "",
            "JobId=4 ArrayJobId=4 ArrayTaskId=2 JobName=x",
            "     Nodes=a CPU_IDs=1 Mem=0 GRES=gpu:1(IDX:1)",
            "",
            "JobId=42 ArrayJobId=4 ArrayTaskId=1 JobName=x",
            "     Nodes=a CPU_IDs=2 Mem=0 GRES=gpu:1(IDX:2)",
        ];
        assert_eq!(cards_of(&listing, "4"), "a/1");
    }

    #[test]
    fn a_jobs_name_is_not_taken_for_a_field() {
        let listing = "JobId=4 JobName=x JobState=FAILED\n   JobState=COMPLETED Restarts=2";
        let record = JobRecord::find(listing, "4").unwrap();
        assert_eq!(record.field("JobState"), "COMPLETED");
        assert_eq!(record.number("Restarts"), Some(2));
        assert!(JobRecord::find(listing, "5").is_none());
    }
}
