//! How much memory this process can take without anything being swapped or killed.

use std::fs;
use std::path::{Path, PathBuf};

use crate::hardware::{read_trimmed, sorted_entries};

/// The files of one cgroup version: its limits, its usage, and the line for cache that is easy to
/// drop.
struct Dialect {
    limits: &'static [&'static str],
    usage: &'static str,
    droppable: &'static str,
}

const V1: Dialect = Dialect {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    droppable: "total_inactive_file",
};
const V2: Dialect = Dialect {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    droppable: "inactive_file",
};

/// The files that limit this process's memory: the host's, and those of its cgroups.
pub struct MemoryLimits {
    meminfo: PathBuf,
    /// The `meminfo` of each NUMA node that may be a GPU's memory.
    of_gpus: Vec<PathBuf>,
    /// This process's cgroup and all above it: any of them may be the tightest.
    cgroups: Vec<Cgroup>,
}

/// The number that is all that this file holds.
fn number_in(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The number that follows `name` at the start of a line of this file.
fn field_in(path: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    for line in text.lines() {
        let mut words = line.split_whitespace();
        if words.next() == Some(name)
            && let Some(value) = words.next()
        {
            return value.parse().ok();
        }
    }
    None
}

/// The same for a NUMA node's file, whose lines are such as `Node 1 MemFree: 9 kB`.
fn node_field_in(path: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    let mut from_name = text.split_whitespace().skip_while(|word| *word != name);
    from_name.nth(1)?.parse().ok()
}

/// On Grace, NVIDIA's driver adds each GPU's memory to the host's, as a NUMA node with no CPU. A test
/// of the host that took it would starve the cards' tests, and blame the host for their faults.
fn gpu_numa_nodes(root: &Path) -> Vec<PathBuf> {
    if !root.join("proc/driver/nvidia").exists() {
        return Vec::new();
    }
    let mut nodes = sorted_entries(&root.join("sys/devices/system/node"));
    nodes.retain(|node| read_trimmed(node.join("cpulist")).is_empty());
    nodes.iter().map(|node| node.join("meminfo")).collect()
}

/// The folder of one cgroup.
struct Cgroup {
    folder: PathBuf,
    dialect: &'static Dialect,
}

impl Cgroup {
    /// The bytes that are left under its limit, if it has one.
    fn available(&self) -> Option<u64> {
        let read = |name: &str| number_in(&self.folder.join(name));
        let limit = self
            .dialect
            .limits
            .iter()
            .filter_map(|name| read(name))
            .min()?;
        let statistics = self.folder.join("memory.stat");
        let droppable = field_in(&statistics, self.dialect.droppable).unwrap_or(0);
        let in_use = read(self.dialect.usage)
            .unwrap_or(0)
            .saturating_sub(droppable);
        Some(limit.saturating_sub(in_use))
    }
}

impl MemoryLimits {
    /// Finds the cgroups of this process.
    pub fn of_this_process() -> Self {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Self {
        let mut cgroups = Vec::new();
        // Each line is `ID:CONTROLLERS:PATH`, and version 2 names no controllers.
        let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        for line in memberships.lines() {
            let (mount, dialect, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", path] => ("sys/fs/cgroup", &V2, path),
                [_, controllers, path] if controllers.split(',').any(|name| name == "memory") => {
                    ("sys/fs/cgroup/memory", &V1, path)
                }
                _ => continue,
            };
            // In a container the path may not exist, and the mount's root is the container's own
            // cgroup.
            for ancestor in Path::new(path.trim_start_matches('/')).ancestors() {
                let folder = root.join(mount).join(ancestor);
                cgroups.push(Cgroup { folder, dialect });
            }
        }
        Self {
            meminfo: root.join("proc/meminfo"),
            of_gpus: gpu_numa_nodes(root),
            cgroups,
        }
    }

    /// A figure of `/proc/meminfo` in bytes, less the figure `of_gpus` of the GPUs' NUMA nodes.
    fn host_bytes(&self, name: &str, of_gpus: &str) -> Option<u64> {
        let mut kib = field_in(&self.meminfo, name)?;
        for meminfo in &self.of_gpus {
            kib = kib.saturating_sub(node_field_in(meminfo, of_gpus).unwrap_or(0));
        }
        Some(kib.saturating_mul(1024))
    }

    /// The host's memory in bytes, if `/proc/meminfo` can be read.
    pub fn total(&self) -> Option<u64> {
        self.host_bytes("MemTotal:", "MemTotal:")
    }

    /// The bytes that this process can take now, by the tightest of its limits.
    pub fn available(&self) -> Option<u64> {
        let on_host = self.host_bytes("MemAvailable:", "MemFree:")?;
        let in_cgroups = self.cgroups.iter().filter_map(Cgroup::available);
        Some(in_cgroups.fold(on_host, u64::min))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let meminfo = (
            "proc/meminfo",
            "MemTotal: 9000 kB\nMemAvailable:   8000 kB\n",
        );
        for (path, text) in [meminfo].iter().chain(files) {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        MemoryLimits::under(root.path()).available()
    }

    #[test]
    fn the_tightest_ancestor_counts() {
        let files = [
            ("proc/self/cgroup", "0::/pods/agent\n"),
            ("sys/fs/cgroup/pods/agent/memory.max", "max\n"),
            ("sys/fs/cgroup/pods/memory.max", "9000\n"),
            ("sys/fs/cgroup/pods/memory.high", "7000\n"),
            ("sys/fs/cgroup/pods/memory.current", "3000\n"),
            (
                "sys/fs/cgroup/pods/memory.stat",
                "active_file 9\ninactive_file 500\n",
            ),
        ];
        assert_eq!(available(&files), Some(4500));
    }

    #[test]
    fn a_container_on_cgroup_v1_finds_its_limit_at_the_root() {
        let files = [
            ("proc/self/cgroup", "5:cpu:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(available(&files), Some(5000));
    }

    #[test]
    fn the_memory_of_gpus_is_not_the_hosts() {
        let files = [
            ("proc/driver/nvidia/version", ""),
            ("sys/devices/system/node/online", "0-1\n"),
            ("sys/devices/system/node/node0/cpulist", "0-71\n"),
            (
                "sys/devices/system/node/node0/meminfo",
                "Node 0 MemFree: 900 kB\n",
            ),
            ("sys/devices/system/node/node1/cpulist", "\n"),
            (
                "sys/devices/system/node/node1/meminfo",
                "Node 1 MemFree:   3000 kB\n",
            ),
        ];
        assert_eq!(available(&files), Some(5000 * 1024));
        assert_eq!(available(&files[1..]), Some(8000 * 1024));
    }

    #[test]
    fn with_no_cgroup_the_host_decides_and_with_no_figure_nothing_is_taken() {
        assert_eq!(available(&[]), Some(8000 * 1024));
        assert_eq!(available(&[("proc/meminfo", "garbage")]), None);
    }
}
