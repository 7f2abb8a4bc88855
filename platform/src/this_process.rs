//! What a command or a daemon asks about its own process, or changes in it.

use std::io;

use rustix::process::{Resource, getrlimit, setrlimit};

/// The name of the host, as this process sees it. A container has a name of its own.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The bytes of the running program, even if its file has since been replaced or deleted.
pub fn read_executable() -> io::Result<Vec<u8>> {
    std::fs::read("/proc/self/exe")
}

/// Whether this process belongs to a terminal, wherever its streams lead.
pub fn has_terminal() -> bool {
    std::fs::File::open("/dev/tty").is_ok()
}

/// Detaches this process from its terminal, so that it outlives the shell that started it.
pub fn leave_terminal() -> io::Result<()> {
    rustix::process::setsid()?;
    Ok(())
}

/// Lets this process open as many files as the system allows it. If that fails, the limit stays.
pub fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).ok();
}
