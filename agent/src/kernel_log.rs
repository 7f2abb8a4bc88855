//! Follows the kernel's log, or a file that it is copied to.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use fleet_logs::{Scanner, Signatures};
use fleet_proto::{Clue, Moment};
use rustix::time::{ClockId, clock_gettime};

/// A record of `/dev/kmsg` has to fit one read.
const READ_BYTES: usize = 64 << 10;
/// A flood is taken in over several looks.
const BYTES_A_LOOK: usize = 16 << 20;

pub struct KernelLog<'a> {
    path: PathBuf,
    file: File,
    read: u64,
    /// All that was there at the start has been read.
    caught_up: bool,
    scanner: Scanner<'a>,
}

/// The kernel stamps its records by this clock.
pub fn boot_unix_ms() -> u64 {
    let uptime = clock_gettime(ClockId::Monotonic);
    fleet_platform::unix_ms()
        .saturating_sub((uptime.tv_sec * 1000 + uptime.tv_nsec / 1_000_000) as u64)
}

fn open(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(rustix::fs::OFlags::NONBLOCK.bits() as i32)
        .open(path)
}

/// Empty when it can be read.
pub fn problem(path: &Path) -> String {
    let remedy =
        "run as root or with CAP_SYSLOG, or give --kernel-log a copy such as /var/log/kern.log";
    let usable = |file: File| match file.metadata()?.is_dir() {
        true => Err(ErrorKind::IsADirectory.into()),
        false => Ok(()),
    };
    open(path)
        .and_then(usable)
        .err()
        .map(|error: io::Error| format!("{} cannot be read: {error}; {remedy}", path.display()))
        .unwrap_or_default()
}

impl<'a> KernelLog<'a> {
    pub fn open(path: &Path, signatures: &'a Signatures) -> io::Result<Self> {
        Ok(Self {
            path: path.into(),
            file: open(path)?,
            read: 0,
            caught_up: false,
            scanner: Scanner::new(signatures),
        })
    }

    /// For what is logged from now on.
    pub fn open_at_end(path: &Path, signatures: &'a Signatures) -> io::Result<Self> {
        let mut log = Self::open(path, signatures)?;
        log.read = log.file.seek(SeekFrom::End(0))?;
        log.caught_up = true;
        Ok(log)
    }

    pub fn caught_up(&self) -> bool {
        self.caught_up
    }

    /// The node's own clues since the last look, each with a time by the wall clock where one can be had.
    pub fn look(&mut self) -> io::Result<Vec<Clue>> {
        let mut buffer = vec![0; READ_BYTES];
        let mut taken = 0;
        let fresh = self.caught_up;
        while taken < BYTES_A_LOOK {
            match self.file.read(&mut buffer) {
                // Records were overwritten before they were read. The next read gives the oldest that is left.
                Err(error)
                    if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::Interrupted) => {}
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Ok(0) | Err(_) => break,
                Ok(bytes) => {
                    self.scanner.feed(&buffer[..bytes]);
                    taken += bytes;
                }
            }
        }
        self.read += taken as u64;
        self.caught_up |= taken < BYTES_A_LOOK;
        let open_file = self.file.metadata()?;
        let boot_ms = boot_unix_ms();
        let is_live = open_file.file_type().is_char_device();
        let rotated = |now: std::fs::Metadata| {
            now.ino() != open_file.ino() || (now.is_file() && now.len() < self.read)
        };
        if taken == 0 && std::fs::metadata(&self.path).is_ok_and(rotated) {
            self.file = open(&self.path)?;
            self.read = 0;
        }

        let dated = |at: Option<Moment>| {
            let uptime_ms = at.and_then(|at| at.uptime_ms);
            match (at, uptime_ms) {
                _ if fresh => Some(Moment {
                    uptime_ms,
                    ..Moment::utc(fleet_platform::unix_ms())
                }),
                (Some(at), _) if at.unix_ms.is_some() => Some(at.near(fleet_platform::unix_ms())),
                // A file may hold lines from an earlier boot.
                (_, Some(uptime)) if is_live => Some(Moment {
                    uptime_ms,
                    ..Moment::utc(boot_ms + uptime as u64)
                }),
                _ => at,
            }
        };
        let own = self
            .scanner
            .take_clues()
            .into_iter()
            .filter(|clue| clue.about_node);
        Ok(own
            .map(|clue| Clue {
                at: dated(clue.at),
                last_at: dated(clue.last_at),
                ..clue
            })
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_lines_keep_their_time_and_a_rotated_file_is_followed() {
        let folder = tempfile::tempdir().unwrap();
        let signatures = Signatures::new(Vec::new()).unwrap();
        let path = folder.path().join("kern.log");
        assert!(problem(&path).contains("cannot be read"));
        std::fs::write(
            &path,
            "2021-05-06T07:08:09Z n1 kernel: NVRM: Xid (PCI:0000:01:00): 48, pid=7, x\n",
        )
        .unwrap();
        let mut log = KernelLog::open(&path, &signatures).unwrap();
        assert_eq!(
            log.look().unwrap()[0].at.unwrap().unix_ms,
            Some(1_620_284_889_000)
        );

        std::fs::rename(&path, folder.path().join("kern.log.1")).unwrap();
        std::fs::write(&path, "NVRM: Xid (PCI:0000:01:00): 79, gone\n").unwrap();
        let clues = [
            log.look().unwrap(),
            log.look().unwrap(),
            log.look().unwrap(),
        ]
        .concat();
        assert!(
            clues.len() == 1
                && clues[0].values["number"] == "79"
                && clues[0].at.unwrap().unix_ms > Some(1_700_000_000_000)
        );
    }
}
