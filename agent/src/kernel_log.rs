//! Follows the kernel's log, and picks out the lines that say something about the node.

use std::io;
use std::path::Path;

use fleet_logs::{Scanner, Signatures};
use fleet_platform::kernel_log::{BUFFER_BYTES, Reader};
use fleet_platform::{boot_unix_ms, unix_ms};
use fleet_proto::{Clue, Moment};

/// A flood is taken in over several calls, so that none of them takes long.
const BYTES_A_CALL: usize = 16 << 20;

/// The kernel's log, and how far it has been scanned.
pub(crate) struct KernelLog<'a> {
    reader: Reader,
    scanner: Scanner<'a>,
    caught_up: bool,
}

/// Why the log at this path cannot be read, and the way out. It is `None` if it can be read.
pub(crate) fn problem(path: &Path) -> Option<String> {
    let error = Reader::open(path).err()?;
    Some(explain(path, &error))
}

/// Words an error in opening the log for the operator.
pub(crate) fn explain(path: &Path, error: &io::Error) -> String {
    format!(
        "{} cannot be read: {error}; run as root or with CAP_SYSLOG, \
         or give --kernel-log a copy such as /var/log/kern.log",
        path.display()
    )
}

impl<'a> KernelLog<'a> {
    /// Opens the log at its oldest line.
    pub(crate) fn open(path: &Path, signatures: &'a Signatures) -> io::Result<Self> {
        Ok(Self {
            reader: Reader::open(path)?,
            scanner: Scanner::new(signatures),
            caught_up: false,
        })
    }

    /// Opens the log for what is logged from now on.
    pub(crate) fn open_at_end(path: &Path, signatures: &'a Signatures) -> io::Result<Self> {
        let mut log = Self::open(path, signatures)?;
        log.reader.skip_to_end()?;
        log.caught_up = true;
        Ok(log)
    }

    /// Whether all that was in the log when it was opened has been read.
    pub(crate) fn caught_up(&self) -> bool {
        self.caught_up
    }

    /// The node's own clues since the last call, each dated by the wall clock where it can be.
    pub(crate) fn new_clues(&mut self) -> io::Result<Vec<Clue>> {
        let lines_are_new = self.caught_up;
        let scanned_bytes = self.scan()?;
        self.caught_up |= scanned_bytes < BYTES_A_CALL;
        if scanned_bytes == 0 {
            self.reader.reopen_if_rotated()?;
        }

        let dating = Dating {
            now_unix_ms: unix_ms(),
            lines_are_new,
            boot_unix_ms: self.reader.is_live().then(boot_unix_ms),
        };
        let mut clues = self.scanner.take_clues();
        clues.retain(|clue| clue.about_node && !clue.is_context());
        for clue in &mut clues {
            clue.at = dating.date(clue.at);
            clue.last_at = dating.date(clue.last_at);
        }
        Ok(clues)
    }

    /// Feeds the scanner what is waiting, and says how many bytes that was.
    fn scan(&mut self) -> io::Result<usize> {
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut total = 0;
        while total < BYTES_A_CALL {
            let bytes = self.reader.read(&mut buffer)?;
            if bytes == 0 {
                break;
            }
            self.scanner.feed(&buffer[..bytes]);
            total += bytes;
        }
        Ok(total)
    }
}

/// What is known of when a batch of lines was logged.
struct Dating {
    now_unix_ms: u64,
    /// They have come since the last call, so the present time is better than their own stamps.
    lines_are_new: bool,
    /// Absent for a file, which may hold lines from an earlier boot.
    boot_unix_ms: Option<u64>,
}

impl Dating {
    fn date(&self, stamp: Option<Moment>) -> Option<Moment> {
        let uptime_ms = stamp.and_then(|stamp| stamp.uptime_ms);
        let dated = |unix_ms| Moment {
            uptime_ms,
            ..Moment::utc(unix_ms)
        };
        if self.lines_are_new {
            return Some(dated(self.now_unix_ms));
        }
        let stamp = stamp?;
        if stamp.unix_ms.is_some() {
            return Some(stamp.near(self.now_unix_ms));
        }
        match (self.boot_unix_ms, uptime_ms) {
            (Some(boot), Some(uptime)) => Some(dated(boot.saturating_add_signed(uptime))),
            _ => Some(stamp),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_quoted_without_its_prefix_whatever_fields_that_has() {
        let signatures = Signatures::new(Vec::new()).unwrap();
        let message = "NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.";
        for fields in ["-", "c", "+", "-,caller=T4711", "c,caller=C3,future=1"] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let record = format!("4,358,224254307,{fields};{message}\n SUBSYSTEM=pci\n");
            std::fs::write(&file, record).unwrap();
            let mut log = KernelLog::open(file.path(), &signatures).unwrap();
            let clues = log.new_clues().unwrap();
            assert_eq!(clues[0].text, message);
            assert_eq!(clues[0].at.unwrap().uptime_ms, Some(224_254));
        }
    }

    #[test]
    fn old_lines_keep_their_time_and_a_rotated_file_is_followed() {
        let folder = tempfile::tempdir().unwrap();
        let signatures = Signatures::new(Vec::new()).unwrap();
        let path = folder.path().join("kern.log");
        assert!(problem(&path).unwrap().contains("cannot be read"));
        std::fs::write(
            &path,
            "2021-05-06T07:08:09Z n1 kernel: NVRM: Xid (PCI:0000:01:00): 48, pid=7, x\n",
        )
        .unwrap();
        let mut log = KernelLog::open(&path, &signatures).unwrap();
        assert_eq!(
            log.new_clues().unwrap()[0].at.unwrap().unix_ms,
            Some(1_620_284_889_000)
        );

        std::fs::rename(&path, folder.path().join("kern.log.1")).unwrap();
        std::fs::write(&path, "NVRM: Xid (PCI:0000:01:00): 79, gone\n").unwrap();
        let clues = [
            log.new_clues().unwrap(),
            log.new_clues().unwrap(),
            log.new_clues().unwrap(),
        ]
        .concat();
        assert!(
            clues.len() == 1
                && clues[0].values["number"] == "79"
                && clues[0].at.unwrap().unix_ms > Some(1_700_000_000_000)
        );
    }
}
