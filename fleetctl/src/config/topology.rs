//! Reads which leaf switch each node is on, from Slurm's `topology.conf` or from what
//! `scontrol show topology` prints.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fleet_proto::{Selection, ids};

use super::text_file;

/// The most nodes that a topology may place, counting a node once for each line that names it.
const MAX_PLACES: usize = 200_000;

/// The name of each node's leaf switch, by the node's name.
pub type Leaves = BTreeMap<String, String>;

/// Reads a file, which has to place at least one node.
pub fn read(path: &Path) -> Result<Leaves> {
    let leaves = text_file::read(path).and_then(|text| {
        let leaves = parse(&text)?;
        ensure!(
            !leaves.is_empty(),
            "it has no line such as `SwitchName=s1 Nodes=gpu[01-32]`. For a topology.yaml, save \
             what `scontrol show topology` prints"
        );
        Ok(leaves)
    });
    leaves.with_context(|| format!("cannot use the topology {}", path.display()))
}

/// Reads the text. A node that is on several leaves gets the first.
pub fn parse(text: &str) -> Result<Leaves> {
    let mut leaves = Leaves::new();
    let mut places = 0;
    for (number, line) in logical_lines(text.trim_start_matches('\u{feff}')) {
        let Some((leaf, nodes)) = leaf_in(&line).with_context(|| format!("line {number}"))? else {
            continue;
        };
        let nodes = Selection::parse_names(nodes).with_context(|| format!("line {number}"))?;
        places += nodes.len();
        ensure!(
            places <= MAX_PLACES,
            "it places more than {MAX_PLACES} nodes"
        );
        for node in nodes {
            leaves.entry(node).or_insert_with(|| leaf.into());
        }
    }
    Ok(leaves)
}

/// The lines without their comments, each with its number. One that ends in a backslash goes on.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines: Vec<(usize, String)> = Vec::new();
    let mut goes_on = false;
    for (number, line) in (1..).zip(text.lines()) {
        let content = line.split('#').next().unwrap_or_default().trim_end();
        let own = content.strip_suffix('\\').unwrap_or(content);
        match lines.last_mut() {
            Some((_, begun)) if goes_on => begun.push_str(own),
            _ => lines.push((number, own.into())),
        }
        goes_on = content.ends_with('\\');
    }
    lines
}

/// The name and the hostlist of the leaf that a line defines, if it defines one.
fn leaf_in(line: &str) -> Result<Option<(&str, &str)>> {
    let value_of = |wanted: &str| {
        let mut settings = line
            .split_whitespace()
            .filter_map(|word| word.split_once('='));
        let (_, value) = settings.find(|(key, _)| key.eq_ignore_ascii_case(wanted))?;
        Some(value.trim_matches('"'))
    };
    let first_word = line.split_whitespace().next().unwrap_or_default();
    if first_word.eq_ignore_ascii_case("include") {
        bail!("Include is not followed. Save what `scontrol show topology` prints, and give that");
    }
    // A block is the unit of nodes that share a switch, where Slurm's topology is one of blocks.
    let Some(name) = value_of("SwitchName").or_else(|| value_of("BlockName")) else {
        return Ok(None);
    };
    // scontrol lists the nodes below the higher switches too.
    if value_of("Switches").is_some_and(|below| below != "(null)") {
        return Ok(None);
    }
    ids::check_label("leaf", name).ok().with_context(|| {
        format!("{name:?} cannot name a switch: it is empty, or has a comma or a bracket")
    })?;
    match value_of("Nodes") {
        Some("(null)") => Ok(None),
        Some(nodes) => Ok(Some((name, nodes))),
        None if value_of("BlockName").is_some() => Ok(None),
        None => bail!("the switch {name} has neither Nodes= nor Switches="),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(text: &str) -> String {
        let leaves = parse(text).unwrap();
        let pairs: Vec<_> = leaves
            .iter()
            .map(|(node, leaf)| format!("{node}:{leaf}"))
            .collect();
        pairs.join(" ")
    }

    #[test]
    fn a_file_reads_alike_however_it_was_saved() {
        for text in [
            "SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n3\nSwitchName=top Switches=a,b\n",
            "\u{feff}# Ours\r\n\r\nswitchname=a\tnodes=n1,n2 # old\r\nSWITCHNAME=b NODES=\"n3\" LinkSpeed=1\r\n",
            "SwitchName=a \\\n  Nodes=n1,\\\nn2\nSwitchName=b Nodes=n3,n1\n",
            "SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-3] Switches=a,b\n\
             SwitchName=a Level=0 LinkSpeed=1 Nodes=n[1-2]\nSwitchName=b Level=0 LinkSpeed=1 Nodes=n3",
            "BlockName=a Nodes=n[1-2]\nBlockName=b Nodes=n3\nBlockName=spare\nBlockSizes=2,4\n",
        ] {
            assert_eq!(placed(text), "n1:a n2:a n3:b", "{text:?}");
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        for (text, words) in [
            ("\nSwitchName=a Nodes=n[1-", "line 2"),
            ("SwitchName=a Node=n1", "neither Nodes="),
            ("SwitchName=a,b Nodes=n1", "cannot name a switch"),
            ("Include other.conf", "scontrol show topology"),
        ] {
            let message = format!("{:#}", parse(text).unwrap_err());
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn damaged_files_are_read_or_refused_without_a_panic() {
        let whole =
            "SwitchName=a Nodes=n[01-04],m7 \\\n LinkSpeed=2 # x\nSwitchName=t Switches=a\n";
        let mut random = fastrand::Rng::with_seed(15);
        for _ in 0..2000 {
            let mut letters: Vec<char> = whole.chars().collect();
            for _ in 0..3 {
                let place = random.usize(..letters.len());
                letters[place] = random
                    .choice("=[]-,\\#\n\" 9é".chars().collect::<Vec<_>>())
                    .unwrap();
            }
            let text: String = letters.into_iter().collect();
            for (node, leaf) in parse(&text).unwrap_or_default() {
                assert!(ids::check_node_name(&node).is_ok(), "{text:?}");
                assert!(ids::check_label("leaf", &leaf).is_ok(), "{text:?}");
            }
        }
    }
}
