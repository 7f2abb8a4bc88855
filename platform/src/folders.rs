//! Temporary files and folders, and checks of what this account may do with a path.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use tempfile::{NamedTempFile, TempDir};

const OWNER_ONLY: u32 = 0o700;

/// The mode that any new file gets, before the umask is applied.
const ORDINARY_FILE: u32 = 0o666;

/// The numbers by which `statfs` names the file systems that several machines share.
const NETWORK_FILE_SYSTEMS: [(u32, &str); 10] = [
    (0x0000_6969, "NFS"),
    (0x0000_517B, "SMB"),
    (0xFF53_4D42, "SMB"),
    (0xFE53_4D42, "SMB"),
    (0x00C3_6400, "CephFS"),
    (0x0BD0_0BD0, "Lustre"),
    (0x4750_4653, "GPFS"),
    (0x1983_0326, "BeeGFS"),
    (0xAAD7_AAEA, "PanFS"),
    (0x5346_414F, "AFS"),
];

/// Makes a temporary folder that only this account can enter. It is removed when it is dropped.
pub fn private_temporary() -> io::Result<TempDir> {
    tempfile::Builder::new()
        .prefix("fleetctl-")
        .permissions(Permissions::from_mode(OWNER_ONLY))
        .tempdir()
}

/// A private folder in the system's temporary folder, which is the same for every process of this
/// account. It is made if it is missing, and refused if someone else made it first.
pub fn own_in_temp_dir(name: &str) -> io::Result<PathBuf> {
    let user_id = rustix::process::geteuid().as_raw();
    let folder = std::env::temp_dir().join(format!("{name}-{user_id}"));
    DirBuilder::new().mode(OWNER_ONLY).create(&folder).ok();
    let found = fs::symlink_metadata(&folder)?;
    if !found.is_dir() || found.uid() != user_id {
        let why = format!("{} is someone else's", folder.display());
        return Err(io::Error::other(why));
    }
    Ok(folder)
}

/// Makes a temporary file in the folder of `path`, to be renamed to `path` once it is complete.
/// Unlike other temporary files it has the permissions of an ordinary new file.
pub fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = std::path::absolute(path)?.with_file_name("");
    let draft = tempfile::Builder::new()
        .permissions(Permissions::from_mode(ORDINARY_FILE))
        .tempfile_in(folder);
    // tempfile's error has the draft's random name in it, which would puzzle the user.
    draft.map_err(|error| error.kind().into())
}

/// Whether this account can write in `folder`, or could make it if it does not exist.
pub fn can_write_or_create(folder: &Path) -> bool {
    let Ok(folder) = std::path::absolute(folder) else {
        return false;
    };
    match folder.ancestors().find(|ancestor| ancestor.exists()) {
        Some(nearest) => nearest.is_dir() && access(nearest, Access::WRITE_OK).is_ok(),
        None => false,
    }
}

/// Whether this account may both read and write a file. It does not open the file.
pub fn can_read_and_write(file: &Path) -> bool {
    access(file, Access::READ_OK | Access::WRITE_OK).is_ok()
}

/// The name of the network file system that holds `path`, if it is on one that we know.
pub fn network_file_system(path: &Path) -> Option<&'static str> {
    let magic = rustix::fs::statfs(path).ok()?.f_type as u32;
    let known = NETWORK_FILE_SYSTEMS
        .iter()
        .find(|(number, _)| *number == magic);
    known.map(|(_, name)| *name)
}
