//! Files and folders that only their owner can read, and files that anyone can.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use tempfile::NamedTempFile;

const PRIVATE_FOLDER_MODE: u32 = 0o700;
const PRIVATE_FILE_MODE: u32 = 0o600;
pub(crate) const PUBLIC_FILE_MODE: u32 = 0o644;

/// Creates a folder and its missing parents, for their owner alone. One that exists is left as is.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(PRIVATE_FOLDER_MODE)
        .create(path)
}

/// Creates a private file and opens it for writing, or fails if it exists. Of many processes that
/// try at once, even on different machines, exactly one succeeds.
pub fn create_new_private(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(PRIVATE_FILE_MODE)
        .open(path)
}

/// Waits until the names in a folder are on disk.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Creates an empty file that only its owner can read. A file that exists keeps its content, and
/// is made private if that is allowed.
pub fn create_private_file(path: &Path) -> io::Result<()> {
    match create_new_private(path) {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // A volume may belong to another account, and be shared by its group.
            restrict_to_owner(path).ok();
            Ok(())
        }
        Err(error) => Err(error),
    }
}

/// Lets only its owner read or write a file, or connect to a socket.
pub fn restrict_to_owner(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(PRIVATE_FILE_MODE))
}

/// Replaces a file as a whole, durably, with one that only its owner can read.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = folder_of(path);
    create_private_folder(folder)?;

    // A temporary file is made with mode 0600, and keeps it when it is renamed.
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_folder(folder)
}

/// Replaces a file as a whole with one that anyone can read. It does not wait for the disk.
pub fn write_public(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(folder_of(path))?;
    file.as_file()
        .set_permissions(Permissions::from_mode(PUBLIC_FILE_MODE))?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mode(path: &Path) -> u32 {
        fs::metadata(path).unwrap().permissions().mode() & 0o777
    }

    #[test]
    fn each_file_gets_the_readers_that_it_is_meant_for() {
        let folder = tempfile::tempdir().unwrap();
        let secret = folder.path().join("keys/secret");
        write_private(&secret, b"key").unwrap();
        assert_eq!(mode(&secret), 0o600);
        assert_eq!(mode(&folder.path().join("keys")), 0o700);

        let status = folder.path().join("status");
        write_public(&status, b"pass").unwrap();
        assert_eq!(mode(&status), 0o644);
        create_private_file(&status).unwrap();
        assert_eq!(mode(&status), 0o600);
        assert_eq!(fs::read(&status).unwrap(), b"pass");
    }
}
