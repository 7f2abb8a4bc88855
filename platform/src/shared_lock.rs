//! Lock files in a folder that every account of the node shares.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{Access, OFlags, access};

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
    File::options()
        .read(true)
        .custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32)
        .open(path)
}
