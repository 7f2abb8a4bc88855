//! How much memory this process can take without anything being swapped or killed.

use std::fs;
use std::path::{Path, PathBuf};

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
            cgroups,
        }
    }

    /// The host's memory in bytes, if `/proc/meminfo` can be read.
    pub fn total(&self) -> Option<u64> {
        field_in(&self.meminfo, "MemTotal:").map(|kib| kib.saturating_mul(1024))
    }

    /// The bytes that this process can take now, by the tightest of its limits.
    pub fn available(&self) -> Option<u64> {
        let on_host = field_in(&self.meminfo, "MemAvailable:")?.saturating_mul(1024);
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
    fn with_no_cgroup_the_host_decides_and_with_no_figure_nothing_is_taken() {
        assert_eq!(available(&[]), Some(8000 * 1024));
        assert_eq!(available(&[("proc/meminfo", "garbage")]), None);
    }
}
