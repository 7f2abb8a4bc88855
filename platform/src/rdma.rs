//! What a process needs of the system to use an RDMA adapter.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};
use socket2::{Domain, Socket, Type};

use crate::hardware::read_trimmed;
use crate::host::allowed_cores;

/// How many bytes of memory this process may lock, if there is a limit.
pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// Lets this process lock as much memory as the system allows it. If that fails, the limit stays.
pub fn raise_locked_memory_limit() {
    let mut limit = getrlimit(Resource::Memlock);
    limit.current = limit.maximum;
    setrlimit(Resource::Memlock, limit).ok();
}

/// Whether this process can open an adapter, or what stands in its way.
#[derive(Debug, PartialEq, Eq)]
pub enum Access {
    /// Its device file can be opened.
    Granted,
    /// The kernel shows no adapter of that name.
    NoAdapter,
    /// The kernel has the adapter, but offers it to no program.
    NoVerbs,
    /// This device file should exist.
    Missing(PathBuf),
    /// This device file cannot be opened.
    Denied(PathBuf),
}

/// Tries to open the device file of the adapter with that name.
pub fn access(adapter: &str) -> Access {
    access_under(Path::new("/"), adapter)
}

fn access_under(root: &Path, adapter: &str) -> Access {
    if !root.join("sys/class/infiniband").join(adapter).exists() {
        return Access::NoAdapter;
    }
    let offered = fs::read_dir(root.join("sys/class/infiniband_verbs"));
    let mut offered = offered.into_iter().flatten().flatten();
    let is_of_adapter = |entry: &fs::DirEntry| read_trimmed(entry.path().join("ibdev")) == adapter;
    let Some(entry) = offered.find(is_of_adapter) else {
        return Access::NoVerbs;
    };
    let file = root.join("dev/infiniband").join(entry.file_name());
    match fs::File::options().read(true).write(true).open(&file) {
        Ok(_) => Access::Granted,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Access::Missing(file),
        Err(_) => Access::Denied(file),
    }
}

/// One of the addresses of an RDMA port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the port's table.
    pub index: u8,
    /// On RoCE v2 it is an IP address, and one of IPv4 is mapped.
    pub address: Ipv6Addr,
    /// Its packets are UDP, and can be routed.
    pub is_roce_v2: bool,
    /// The interface that has the address. It is empty on InfiniBand.
    pub interface: String,
}

/// The GIDs of one port of the adapter that has this folder in sysfs, by rising index.
pub fn gids(adapter: &Path, port: u8) -> Vec<Gid> {
    let port = adapter.join(format!("ports/{port}"));
    let gid_at = |index: u8| {
        let read = |table: &str| read_trimmed(port.join(format!("{table}/{index}")));
        let address: Ipv6Addr = read("gids").parse().ok()?;
        // An empty entry is all zeros, or has only the subnet's prefix.
        let is_empty = address.is_unspecified() || address.to_bits() == 0xfe80 << 112;
        (!is_empty).then(|| Gid {
            index,
            address,
            is_roce_v2: read("gid_attrs/types") == "RoCE v2",
            interface: read("gid_attrs/ndevs"),
        })
    };
    (0..=u8::MAX).filter_map(gid_at).collect()
}

/// A UDP socket that never blocks, and sends only to `to`, through the interface of a RoCE port.
pub fn datagram_socket(interface: &str, from: IpAddr, to: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    // Linux before 5.7 lets only root do this. The source address then has to choose the route.
    socket.bind_device(Some(interface.as_bytes())).ok();
    socket.bind(&SocketAddr::new(from, 0).into())?;
    socket.connect(&to.into())?;
    Ok(socket.into())
}

/// Keeps the calling thread, and those that it starts, on the cores nearest to the adapter that has
/// this folder in sysfs. Their memory is then near it too. If it may use none of them, it stays.
pub fn stay_near(adapter: &Path) {
    let near = read_trimmed(adapter.join("device/local_cpulist"));
    let mut cores = CpuSet::new();
    for core in allowed_cores().unwrap_or_default() {
        if is_listed(core, &near) {
            cores.set(core);
        }
    }
    // The kernel refuses an empty set.
    sched_setaffinity(None, &cores).ok();
}

/// Whether a core is in a list such as `0-15,32-47`.
fn is_listed(core: usize, list: &str) -> bool {
    let range_of = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let mut ranges = list.split(',').filter_map(range_of);
    ranges.any(|range: std::ops::RangeInclusive<usize>| range.contains(&core))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, file: &str, text: &str) {
        let path = root.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    #[test]
    fn access_names_the_first_thing_that_is_missing() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let access = || access_under(root, "mlx5_1");
        assert_eq!(access(), Access::NoAdapter);
        write(root, "sys/class/infiniband/mlx5_1/node_type", "1: CA");
        write(root, "sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_0");
        assert_eq!(access(), Access::NoVerbs);
        write(root, "sys/class/infiniband_verbs/uverbs1/ibdev", "mlx5_1");
        let file = "dev/infiniband/uverbs1";
        assert_eq!(access(), Access::Missing(root.join(file)));
        write(root, file, "");
        assert_eq!(access(), Access::Granted);
    }

    #[test]
    fn the_empty_entries_of_a_table_of_gids_are_left_out() {
        let folder = tempfile::tempdir().unwrap();
        let entry = |file: &str, text| write(folder.path(), &format!("ports/2/{file}"), text);
        entry("gids/0", "fe80:0000:0000:0000:0000:0000:0000:0000");
        entry("gids/1", "0000:0000:0000:0000:0000:0000:0000:0000");
        entry("gids/3", "0000:0000:0000:0000:0000:ffff:0a00:0001");
        entry("gid_attrs/types/3", "RoCE v2");
        entry("gid_attrs/ndevs/3", "eth1");
        let expected = Gid {
            index: 3,
            address: "::ffff:10.0.0.1".parse().unwrap(),
            is_roce_v2: true,
            interface: "eth1".into(),
        };
        assert_eq!(gids(folder.path(), 2), [expected]);
    }

    #[test]
    fn a_list_of_cores_has_ranges_and_single_ones() {
        let listed = |list| Vec::from_iter((0..9).filter(|&core| is_listed(core, list)));
        assert_eq!(listed("0-2,5,7-8"), [0, 1, 2, 5, 7, 8]);
        assert!(listed("").is_empty());
    }
}
