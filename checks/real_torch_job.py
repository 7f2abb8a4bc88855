"""Runs a real PyTorch job with a planted fault, and checks that triage names its rank and node.

Each node is a network namespace with a host name of its own, and runs torchrun with gloo. All of them lie within one
private namespace, so the machine's own network is not touched. It needs Linux, `ip`, `unshare` and PyTorch:

    python3 checks/real_torch_job.py --torchrun PATH/TO/torchrun
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from support import FLEETCTL, ROOT, run

NODES = ["node-a", "node-b", "node-c"]
RANKS_PER_NODE = 2
SUBNET = "10.213.0"
INTERFACE = "eth0"
JOB = ROOT / "checks/torch_job.py"
# Set once this script runs within its private namespaces.
INSIDE = "FLEET_IN_PRIVATE_NETWORK"
JOB_LIMIT_S = 400
# How long the other nodes get to end by themselves once one has, as under `srun --wait`.
GRACE_S = 25


@dataclass(frozen=True)
class Fault:
    """What is planted, where, and what triage must then say."""

    name: str
    rank: int
    cause: str

    @property
    def node(self) -> str:
        return NODES[self.rank // RANKS_PER_NODE]


FAULTS = [Fault("stuck", 3, "undetermined"), Fault("killed", 4, "undetermined"), Fault("wrong-collective", 1, "code")]


def enter_private_network() -> None:
    """Starts this script again within namespaces of its own, unless it is already there."""
    if INSIDE not in os.environ:
        private = ["unshare", "--map-root-user", "--net", "--mount"]
        os.execvpe("unshare", [*private, sys.executable, *sys.argv], {**os.environ, INSIDE: "1"})


def make_network(folder: Path, nodes: list[str]) -> None:
    """Joins a namespace for each node to one bridge, and makes their names resolve."""
    addresses = {node: f"{SUBNET}.{number}" for number, node in enumerate(nodes, start=1)}
    hosts = folder / "hosts"
    hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{addresses[node]} {node}\n" for node in nodes))
    run("mount", "--bind", hosts, "/etc/hosts")
    # `ip netns` keeps its names under /run.
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    run("ip", "link", "add", "switch", "up", "type", "bridge")
    for node in nodes:
        run("ip", "netns", "add", node)
        run("ip", "link", "add", node, "type", "veth", "peer", "name", INTERFACE, "netns", node)
        run("ip", "link", "set", node, "master", "switch", "up")
        run("ip", "-n", node, "address", "add", f"{addresses[node]}/24", "dev", INTERFACE)
        run("ip", "-n", node, "link", "set", INTERFACE, "up")
        run("ip", "-n", node, "link", "set", "lo", "up")


def on_node(node: str) -> list[str]:
    """The words that run a command in a node's network, and under its host name."""
    enter = ["nsenter", f"--net=/run/netns/{node}", "unshare", "--uts"]
    return [*enter, "sh", "-c", 'hostname "$0" && exec "$@"', node]


def start_node(torchrun: str, node: str, fault: Fault, folder: Path) -> subprocess.Popen[bytes]:
    """Starts torchrun on one node, with its output in NODE.log."""
    launcher = [
        torchrun,
        f"--nnodes={len(NODES)}",
        f"--nproc-per-node={RANKS_PER_NODE}",
        f"--node-rank={NODES.index(node)}",
        f"--master-addr={NODES[0]}",
    ]
    job = [str(JOB), fault.name, str(fault.rank), str(folder)]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": INTERFACE, "TORCH_FR_BUFFER_SIZE": "2000", "OMP_NUM_THREADS": "1"}
    with (folder / f"{node}.log").open("w") as log:
        command = [*on_node(node), *launcher, *job]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables)


def run_job(torchrun: str, fault: Fault, folder: Path) -> None:
    """Runs the job until it has failed. It leaves each node's log and each rank's dump in `folder`."""
    launchers = [start_node(torchrun, node, fault, folder) for node in NODES]
    deadline = time.monotonic() + JOB_LIMIT_S
    try:
        while time.monotonic() < deadline:
            ended = [launcher.poll() is not None for launcher in launchers]
            if all(ended):
                break
            if any(ended):
                deadline = min(deadline, time.monotonic() + GRACE_S)
            time.sleep(0.5)
    finally:
        # torchrun passes the signal on to its ranks.
        for launcher in launchers:
            launcher.terminate()
        for launcher in launchers:
            launcher.wait()


def is_named(fault: Fault, folder: Path) -> bool:
    """Prints what triage says of a job's files, and whether that is the planted fault."""
    command = [str(FLEETCTL), "triage", str(folder), "--format", "json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    first: dict[str, object] = next(iter(report["findings"]), {})
    said = (report["cause"], first.get("ranks"), first.get("nodes"))
    is_right = said == (fault.cause, [fault.rank], [fault.node])
    verdict = "right" if is_right else f"WRONG, it was rank {fault.rank} on {fault.node}"
    print(f"{fault.name}: {verdict}. {first.get('code')}: {first.get('summary')}", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torchrun", default="torchrun", help="the torchrun to use (default: the one on PATH)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which to keep the logs and dumps")
    arguments = parser.parse_args()
    enter_private_network()

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        make_network(Path(scratch), NODES)
        for fault in FAULTS:
            folder = (arguments.keep or Path(scratch)).resolve() / fault.name
            folder.mkdir(parents=True)
            run_job(arguments.torchrun, fault, folder)
            results.append(is_named(fault, folder))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
