//! The bytes of the kernel's log: `/dev/kmsg`, or a file that it is copied to.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

/// The size of the buffer for [`Reader::read`]. A record of `/dev/kmsg` has to fit one read.
pub const BUFFER_BYTES: usize = 64 << 10;

/// Reads the log without ever waiting for more of it.
pub struct Reader {
    path: PathBuf,
    file: File,
    position: u64,
    is_live: bool,
}

impl Reader {
    /// Opens the log at its oldest line.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .custom_flags(OFlags::NONBLOCK.bits() as i32)
            .open(path)?;
        let file_type = file.metadata()?.file_type();
        if file_type.is_dir() {
            return Err(ErrorKind::IsADirectory.into());
        }
        Ok(Self {
            path: path.into(),
            file,
            position: 0,
            is_live: file_type.is_char_device(),
        })
    }

    /// Passes over all that has been logged so far.
    pub fn skip_to_end(&mut self) -> io::Result<()> {
        self.position = self.file.seek(SeekFrom::End(0))?;
        Ok(())
    }

    /// Whether this is the kernel's own buffer, in which every line is of the present boot.
    pub fn is_live(&self) -> bool {
        self.is_live
    }

    /// Reads the next bytes, and says how many there were. 0 means that there are none for now.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.file.read(buffer) {
                Ok(bytes) => {
                    self.position += bytes as u64;
                    return Ok(bytes);
                }
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return Ok(0),
                    // A broken pipe means that records were overwritten before they were read.
                    // The next read gives the oldest that is left.
                    ErrorKind::BrokenPipe | ErrorKind::Interrupted => {}
                    _ => return Err(error),
                },
            }
        }
    }

    /// Starts on the new file if the log has been replaced or truncated.
    pub fn reopen_if_rotated(&mut self) -> io::Result<()> {
        let Ok(on_disk) = fs::metadata(&self.path) else {
            return Ok(());
        };
        let is_replaced = on_disk.ino() != self.file.metadata()?.ino();
        let is_truncated = on_disk.is_file() && on_disk.len() < self.position;
        if is_replaced || is_truncated {
            *self = Self::open(&self.path)?;
        }
        Ok(())
    }
}
