//! What the kernel says of other processes. Nothing here signals, stops or traces one.
//!
//! [`command`] and [`environment`] read the process's own memory, and so wait for as long as a
//! driver that it is stuck in holds that memory's lock.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// The most that is read of one file about a process.
const MOST_BYTES: u64 = 2 << 20;
/// The kernel gives processor time in hundredths of a second, on every architecture that we run on.
const MS_A_TICK: u64 = 10;
/// `PF_KTHREAD` among a process's flags.
const KERNEL_THREAD_FLAG: u64 = 0x0020_0000;

/// What a process's main thread is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    /// It runs, or sleeps until something wakes it.
    Ordinary,
    /// It waits in the kernel, and no signal interrupts it.
    InKernel,
    /// A signal or a debugger has stopped it.
    Stopped,
    /// It has ended, and its parent has not yet taken note.
    Ended,
}

/// The facts about a process that anyone may read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Status {
    /// Its parent's id.
    pub parent: u32,
    /// What it is doing.
    pub activity: Activity,
    /// It is a part of the kernel, and no program.
    pub is_kernel_thread: bool,
    /// The processor time of all its threads so far.
    pub cpu_ms: u64,
    /// When it started, in clock ticks after the boot.
    pub start_ticks: u64,
}

/// Whose a process is, and how it has been scheduled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Accounting {
    /// The id of the account that started it.
    pub user_id: u32,
    /// Its id as it sees it itself, which differs in a container.
    pub own_id: Option<u32>,
    /// How often its main thread has left a processor.
    pub switches: Option<u64>,
}

/// The ids of all processes that can be seen.
pub fn all() -> Vec<u32> {
    let Ok(entries) = fs::read_dir("/proc") else {
        return Vec::new();
    };
    entries
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

/// Gives `None` if there is no such process.
pub fn status(id: u32) -> Option<Status> {
    parse_stat(&read(id, "stat").ok()?)
}

/// Gives `None` if there is no such process.
pub fn accounting(id: u32) -> Option<Accounting> {
    parse_accounting(&String::from_utf8_lossy(&read(id, "status").ok()?))
}

/// The words of its command line.
pub fn command(id: u32) -> io::Result<Vec<String>> {
    Ok(words(&read(id, "cmdline")?).collect())
}

/// The variables that it was started with, of those that `is_wanted` picks by name. Only its own
/// account and root may read them.
pub fn environment(id: u32, is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<(String, String)>> {
    let bytes = read(id, "environ")?;
    let variables = words(&bytes).filter_map(|setting| {
        let (name, value) = setting.split_once('=')?;
        is_wanted(name).then(|| (name.to_owned(), value.to_owned()))
    });
    Ok(variables.collect())
}

/// The file of the program that it runs.
pub fn program(id: u32) -> io::Result<PathBuf> {
    fs::read_link(path(id, "exe"))
}

/// Its working directory.
pub fn directory(id: u32) -> io::Result<PathBuf> {
    fs::read_link(path(id, "cwd"))
}

/// The kernel's function that its main thread sleeps in, if it sleeps and the kernel tells.
pub fn kernel_function(id: u32) -> Option<String> {
    let name = String::from_utf8(read(id, "wchan").ok()?).ok()?;
    (!name.is_empty() && name != "0").then_some(name)
}

/// Whether it is in this process's network namespace.
pub fn shares_network(id: u32) -> io::Result<bool> {
    let own = fs::metadata("/proc/self/ns/net")?;
    Ok(fs::metadata(path(id, "ns/net"))?.ino() == own.ino())
}

pub(crate) fn path(id: u32, file: &str) -> PathBuf {
    format!("/proc/{id}/{file}").into()
}

fn read(id: u32, file: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = File::open(path(id, file))?;
    file.take(MOST_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The words of a list in which each ends in a zero byte.
fn words(bytes: &[u8]) -> impl Iterator<Item = String> {
    let words = bytes.split_inclusive(|&byte| byte == 0);
    words.map(|word| String::from_utf8_lossy(word.strip_suffix(b"\0").unwrap_or(word)).into())
}

/// Reads `ID (NAME) STATE PARENT ...`, in which the name may hold any bytes.
fn parse_stat(stat: &[u8]) -> Option<Status> {
    let name_end = stat.iter().rposition(|&byte| byte == b')')?;
    let after_name = std::str::from_utf8(&stat[name_end + 1..]).ok()?;
    let fields: Vec<_> = after_name.split_whitespace().collect();
    // proc(5) counts the fields from 1, and the state is the third.
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    let activity = match *fields.first()? {
        "D" => Activity::InKernel,
        "T" | "t" => Activity::Stopped,
        "Z" | "X" => Activity::Ended,
        _ => Activity::Ordinary,
    };
    let cpu_ticks = number(14)?.saturating_add(number(15)?);
    Some(Status {
        parent: number(4)?.try_into().ok()?,
        activity,
        is_kernel_thread: number(9)? & KERNEL_THREAD_FLAG != 0,
        cpu_ms: cpu_ticks.saturating_mul(MS_A_TICK),
        start_ticks: number(22)?,
    })
}

fn parse_accounting(status: &str) -> Option<Accounting> {
    let values = |key: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(key));
        line.unwrap_or("").split_whitespace()
    };
    let count = |key: &str| values(key).next()?.parse::<u64>().ok();
    let switches = count("voluntary_ctxt_switches:").zip(count("nonvoluntary_ctxt_switches:"));
    Some(Accounting {
        user_id: values("Uid:").next()?.parse().ok()?,
        own_id: values("NSpid:").last().and_then(|id| id.parse().ok()),
        switches: switches.map(|(voluntary, forced)| voluntary.saturating_add(forced)),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const AFTER_NAME: &str = " D 42 7 7 0 -1 4194304 0 0 0 0 30 5 0 0 20 0 1 0 991 0";

    #[test]
    fn this_process_is_described() {
        let id = std::process::id();
        assert!(all().contains(&id));
        let parent = std::os::unix::process::parent_id();
        assert_eq!(status(id).unwrap().parent, parent);
        assert_eq!(command(id).unwrap(), Vec::from_iter(std::env::args()));
        assert_eq!(program(id).unwrap(), std::env::current_exe().unwrap());
        assert!(shares_network(id).unwrap());
        assert_eq!(status(u32::MAX), None);
    }

    #[test]
    fn a_process_in_a_container_has_an_id_of_its_own() {
        let status = "Name:\tUid: 0\nUid:\t1000\t0\t0\t0\nNSpid:\t9001\t7\n\
                      voluntary_ctxt_switches:\t5\nnonvoluntary_ctxt_switches:\t2\n";
        let expected = Accounting {
            user_id: 1000,
            own_id: Some(7),
            switches: Some(7),
        };
        assert_eq!(parse_accounting(status), Some(expected));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(16),
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_name_can_pass_for_the_fields_after_it(name in any::<Vec<u8>>()) {
            let start = [b"7 (a) S 1 (", &name[..], b")"].concat();
            prop_assert_eq!(parse_stat(&start), None);
            let expected = Status {
                parent: 42,
                activity: Activity::InKernel,
                is_kernel_thread: false,
                cpu_ms: 350,
                start_ticks: 991,
            };
            prop_assert_eq!(parse_stat(&[&start, AFTER_NAME.as_bytes()].concat()), Some(expected));
        }
    }
}
