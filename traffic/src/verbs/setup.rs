//! The faults of set-up that keep a node from using RDMA, each with its remedy.

use std::io;

use fleet_platform::rdma::{self, Access};
use fleet_proto::Ending;
use fleet_proto::ending::Kind;

use super::adapter::BUFFER_BYTES;

/// What one flow locks: its buffer, and a little for its queues.
const LOCKED_BYTES: u64 = BUFFER_BYTES as u64 + (1 << 20);
const START_SUBNET_MANAGER: &str =
    "Check that the fabric's subnet manager is running, with `sminfo`.";

fn fault(detail: String, remedy: &str) -> Ending {
    Ending::new(Kind::Setup, detail).with_remedy(remedy)
}

pub(super) fn no_library(error: &str) -> Ending {
    fault(
        format!("the RDMA library, libibverbs.so.1, cannot be loaded ({error})"),
        "Install libibverbs1 and ibverbs-providers (Debian, Ubuntu), or libibverbs (RHEL).",
    )
}

/// Why libibverbs does not list an adapter.
pub(super) fn not_listed(name: &str, access: &Access) -> Ending {
    no_access(name, access).unwrap_or_else(|| {
        fault(
            format!("libibverbs has no provider for {name}"),
            "Install ibverbs-providers, or the library of the adapter's maker. `ibv_devices` must \
             list the adapter.",
        )
    })
}

pub(super) fn cannot_open(name: &str, access: &Access, error: &io::Error) -> Ending {
    no_access(name, access).unwrap_or_else(|| {
        fault(
            format!("libibverbs cannot open {name}: {error}"),
            "Make libibverbs and its providers match the kernel's driver. `ibv_devinfo` must show \
             the adapter.",
        )
    })
}

fn no_access(name: &str, access: &Access) -> Option<Ending> {
    Some(match access {
        Access::Granted => return None,
        Access::NoAdapter => fault(
            format!("the kernel shows this process no RDMA adapter named {name}"),
            "Check `rdma link`. In a container, use the host's network, or move the adapter into \
             the container's.",
        ),
        Access::NoVerbs => fault(
            format!("the kernel does not offer {name} to programs"),
            "Load the kernel's module with `modprobe ib_uverbs`.",
        ),
        Access::Missing(file) => fault(
            format!("{}, the device file of {name}, is missing", file.display()),
            "Give the container /dev/infiniband: `--device /dev/infiniband` in Docker, or an RDMA \
             device plugin in Kubernetes. On a host, install rdma-core for its udev rules.",
        ),
        Access::Denied(file) => fault(
            format!(
                "the agent may not open {}, the device file of {name}",
                file.display()
            ),
            "Let the agent's user read and write /dev/infiniband/uverbs*. A container or a systemd \
             unit must also allow the device, and not only mount it.",
        ),
    })
}

/// The ending for a call that failed while the flow was being prepared.
pub(super) fn refused(name: &str, call: &str, error: &io::Error) -> Ending {
    refused_under(rdma::locked_memory_limit(), name, call, error)
}

fn refused_under(limit: Option<u64>, name: &str, call: &str, error: &io::Error) -> Ending {
    use io::ErrorKind::{OutOfMemory, PermissionDenied, Unsupported};
    match (error.kind(), limit) {
        (OutOfMemory | PermissionDenied, Some(limit)) if limit < LOCKED_BYTES => fault(
            format!(
                "the agent may lock only {} KiB of memory, and a flow over RDMA needs {} KiB",
                limit >> 10,
                LOCKED_BYTES >> 10
            ),
            "Raise the limit: `ulimit -l unlimited` before the agent starts, \
             LimitMEMLOCK=infinity in its systemd unit (under Slurm, in slurmd's), or the \
             capability IPC_LOCK in a container.",
        ),
        (Unsupported, _) => fault(
            format!("{name} offers no reliable connections ({call} failed: {error})"),
            "Test this adapter through NCCL, and leave rdma out of --transports.",
        ),
        _ => Ending::new(
            Kind::ToolFailed,
            format!("{call} failed on {name}: {error}"),
        ),
    }
}

/// `state` is the port's, as libibverbs numbers it.
pub(super) fn not_active(port: &str, state: u32) -> Ending {
    const INITIALISING: u32 = 2;
    const ARMED: u32 = 3;
    match state {
        INITIALISING | ARMED => fault(
            format!("{port} has a link, but no subnet manager has made it active"),
            START_SUBNET_MANAGER,
        ),
        _ => fault(
            format!("{port} is not active"),
            "Check with `rdma link` that the port and its interface are switched on, and then the \
             switch's port and the cable.",
        ),
    }
}

pub(super) fn no_lid(port: &str) -> Ending {
    fault(format!("{port} has no LID"), START_SUBNET_MANAGER)
}

/// `address` is empty if any GID would have done.
pub(super) fn no_gid(port: &str, address: &str) -> Ending {
    let detail = match address {
        "" => format!("{port} has no RoCE v2 GID"),
        _ => format!("{port} has no RoCE v2 GID for {address}"),
    };
    fault(
        detail,
        "Give the port's interface an IP address, and check that the adapter has RoCE v2 switched \
         on. In a container, use the host's network. `ibv_devinfo -v` lists the GIDs.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_on_locked_memory_is_named_only_when_it_is_too_low() {
        let ending =
            |limit, kind: io::ErrorKind| refused_under(limit, "mlx5_0", "ibv_reg_mr", &kind.into());
        let low = ending(Some(64 << 10), io::ErrorKind::OutOfMemory);
        assert_eq!(low.kind(), Kind::Setup);
        assert!(low.detail.contains("only 64 KiB"), "{low:?}");
        for limit in [None, Some(64 << 20)] {
            let other = ending(limit, io::ErrorKind::OutOfMemory);
            assert_eq!(other.kind(), Kind::ToolFailed);
        }
        let unrelated = ending(Some(0), io::ErrorKind::InvalidInput);
        assert_eq!(unrelated.kind(), Kind::ToolFailed);
    }

    #[test]
    fn the_provider_is_blamed_only_when_the_device_file_can_be_opened() {
        let remedy = |access| not_listed("mlx5_0", &access).remedy;
        assert!(remedy(Access::Granted).contains("ibverbs-providers"));
        assert!(remedy(Access::NoVerbs).contains("ib_uverbs"));
        assert!(remedy(Access::Missing("uverbs0".into())).contains("--device"));
        assert!(remedy(Access::Denied("uverbs0".into())).contains("read and write"));
    }
}
