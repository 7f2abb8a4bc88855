"""Runs a real PyTorch job with a planted fault, and checks that `reproduce` and `triage --live` trace it.

Each node is a network namespace with an agent and a simulated card, and the job runs on the CPU with gloo. It needs
what real_torch_job.py needs, and py-spy beside torchrun:

    python3 checks/real_torch_reproduce.py --torchrun PATH/TO/torchrun [CASE...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from real_torch_job import INTERFACE, enter_private_network, make_network, on_node
from support import FLEETCTL, GPU_SIM, ROOT, eventually, run, service

NODES = ["n01", "n02", "n03", "n04"]
BAD_NODE = "n03"
FLEET = ROOT / "checks/four-nodes.toml"
JOB = str(ROOT / "checks/torch_training.py")
START_LIMIT_S = 300


@dataclass(frozen=True)
class Case:
    """What is planted, how it is looked for, and what the first finding must then say."""

    fault: str
    host: str
    flags: list[str]
    cause: str
    nodes: list[str]


CASES = {
    "corrupt": Case("corrupt", BAD_NODE, [], "hardware", [BAD_NODE]),
    "slow": Case("slow", BAD_NODE, ["--metric", "step time ([0-9.]+)"], "hardware", [BAD_NODE]),
    "stuck": Case("stuck", BAD_NODE, [], "undetermined", [BAD_NODE]),
    "wrong-everywhere": Case("wrong-rate", "all", [], "code", []),
}


@contextmanager
def fleet(folder: Path) -> Iterator[None]:
    """Runs a coordinator and an agent on each node."""
    log = folder / "fleet.log"
    address = f"unix:{folder}/socket"
    os.environ["FLEETCTL_COORDINATOR"] = address
    with ExitStack() as stack:
        stack.enter_context(service(log, FLEETCTL, "coordinator", "--listen", address, "--data-dir", folder / "store"))
        for node in NODES:
            agent = [str(FLEETCTL), "agent", f"--coordinator={address}", "--allow-jobs", "--job-user=root"]
            simulated = [str(GPU_SIM), "exec", str(FLEET), node, "--", *agent]
            stack.enter_context(service(log, *on_node(node), *simulated))
        eventually("the agents have joined", lambda: log.read_text().count(" joined node=") >= len(NODES))
        yield


def look_at_stuck_job(case: Case, folder: Path, report: Path) -> None:
    """Starts the job on every node, as a scheduler would, and looks at it once it hangs."""
    log = folder / "job.log"
    with ExitStack() as stack:
        for rank, node in enumerate(NODES):
            launcher = ["torchrun", f"--nnodes={len(NODES)}", f"--node-rank={rank}", f"--master-addr={NODES[0]}"]
            stack.enter_context(service(log, *on_node(node), *launcher, JOB, case.fault, case.host))
        eventually("the job hangs", lambda: "stuck now" in log.read_text(), START_LIMIT_S)
        print(run(FLEETCTL, "triage", "--nodes", "all", "--live", "--output", report, status=None))


def reproduce(case: Case, report: Path) -> None:
    flags = ["--trial-nodes", "2", "--yes", "--output", str(report), *case.flags]
    subprocess.run([FLEETCTL, "reproduce", *flags, "--", "torchrun", JOB, case.fault, case.host], check=False)


def is_traced(name: str, folder: Path) -> bool:
    """Runs one case, and prints whether its report names what was planted."""
    case = CASES[name]
    path = folder / f"{name}.json"
    began = time.monotonic()
    if case.fault == "stuck":
        look_at_stuck_job(case, folder, path)
    else:
        reproduce(case, path)
    report = json.loads(path.read_text())
    first: dict[str, object] = next(iter(report["findings"]), {})
    is_right = (report["cause"], first.get("nodes")) == (case.cause, case.nodes)
    effort = f"{len(report['trials'])} trials, {time.monotonic() - began:.0f} s"
    print(f"{name}: {'right' if is_right else 'WRONG'} ({effort}). {first.get('summary')}", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torchrun", type=Path, required=True, help="the torchrun to use")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    arguments = parser.parse_args()
    if not set(arguments.cases) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    enter_private_network()

    os.environ["PATH"] = f"{arguments.torchrun.resolve().parent}:{os.environ['PATH']}"
    os.environ.update(GLOO_SOCKET_IFNAME=INTERFACE, OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        make_network(folder, NODES)
        with fleet(folder):
            results = [is_traced(name, folder) for name in arguments.cases or CASES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
