//! Lock files in a folder that every account of the node shares.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{Access, OFlags, access};

use rustix::process::geteuid;

use crate::permissions::PUBLIC_FILE_MODE;

/// As `/tmp`: anyone may add a file, and only its owner may remove it.
const SHARED_FOLDER_MODE: u32 = 0o1777;

/// Creates the folder if it is missing. It fails if this process cannot add files to it.
pub fn prepare_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(access(folder, Access::WRITE_OK)?);
    }
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(SHARED_FOLDER_MODE))
}

/// Opens a file for [`File::try_lock`], and creates it if it is missing.
///
/// Another account may have made it. So it is only read, which is enough for a lock, and neither
/// a symbolic link nor a FIFO in its place can mislead or block the caller.
pub fn open(path: &Path) -> io::Result<File> {
    if let Ok(created) = File::create_new(path) {
        created.set_permissions(Permissions::from_mode(PUBLIC_FILE_MODE))?;
    }
    open_existing(path)
}

/// Reads the start of a file that only root or this account can have written. Anyone may add a file
/// to the folder, so any other is refused.
pub fn read_trusted(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    const WRITABLE_BY_OTHERS: u32 = 0o022;
    let file = open_existing(path)?;
    let metadata = file.metadata()?;
    let is_ours = [0, geteuid().as_raw()].contains(&metadata.uid());
    if !metadata.is_file() || !is_ours || metadata.mode() & WRITABLE_BY_OTHERS != 0 {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let mut bytes = Vec::new();
    file.take(max_bytes).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn open_existing(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32)
        .open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_or_a_file_that_others_may_write_is_not_trusted() {
        let folder = tempfile::tempdir().unwrap();
        let note = folder.path().join("note");
        crate::write_public(&note, b"word").unwrap();
        assert_eq!(read_trusted(&note, 3).unwrap(), b"wor");

        let link = folder.path().join("link");
        std::os::unix::fs::symlink(&note, &link).unwrap();
        assert!(read_trusted(&link, 3).is_err());
        fs::set_permissions(&note, Permissions::from_mode(0o666)).unwrap();
        assert!(read_trusted(&note, 3).is_err());
    }
}
