//! The accounts of this node, and the one that this process runs as.

use std::ffi::CString;
use std::io;

use nix::unistd::{self, Uid, initgroups, setgid, setuid};

/// The name of the account that this process runs as, or `uid N` for one that has no name.
pub fn current_name() -> String {
    name_of(Uid::effective().as_raw())
}

/// The name of the account with this id, or `uid N` for one that has no name.
pub fn name_of(id: u32) -> String {
    let uid = Uid::from_raw(id);
    match unistd::User::from_uid(uid) {
        Ok(Some(user)) => user.name,
        _ => format!("uid {uid}"),
    }
}

/// Whether this process runs as root, and so may become any other account.
pub fn is_superuser() -> bool {
    Uid::effective().is_root()
}

/// An account on this node.
pub struct User(unistd::User);

impl User {
    /// Looks an account up by its name.
    pub fn find(name: &str) -> io::Result<Option<Self>> {
        Ok(unistd::User::from_name(name)?.map(Self))
    }

    /// The account's name as the system spells it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Whether this process runs as this account.
    pub fn is_current(&self) -> bool {
        self.0.uid == Uid::effective()
    }

    /// Makes this process run as this account for good, with the account's groups.
    pub fn switch_to(&self) -> io::Result<()> {
        // The groups come first, because only root may change them.
        initgroups(&CString::new(self.name())?, self.0.gid)?;
        setgid(self.0.gid)?;
        Ok(setuid(self.0.uid)?)
    }
}
