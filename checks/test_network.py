"""Four nodes in network namespaces: the test of the network as each kind of site starts it, and a job across them."""

import json
import os
import re
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from support import FLEETCTL, GPU_SIM, ROOT, check_metrics, eventually, munge, run, service, verdicts

NODES = {"n01": "10.9.0.1", "n02": "10.9.0.2", "n03": "10.9.0.3", "n04": "10.9.0.4"}
HEAD = "10.9.0.100"
# Under a low cap, other work on this machine does not make a port look slow.
BURN_IN = ["burn-in", "--devices", "network", "--max-rate", "20mbit", "--yes"]
BRIEFLY = [*BURN_IN, "--duration", "10s"]
FOUND = {"n01/eth0": "pass", "n02/eth0": "fail port-corrupts-data", "n03/eth0": "pass", "n04/eth0": "pass"}
# It changes a byte in the flows to n02, and spares the traffic of sshd and Slurm.
CORRUPTION = """
table bridge faults {
    chain forward {
        type filter hook forward priority -200;
        oifname n02 tcp dport 7420-7483 meta length > 500 @th,800,8 set 0x54
        oifname n02 tcp sport 7420-7483 meta length > 500 @th,800,8 set 0x54
    }
}
"""
SLURM_CONFIG = """
ClusterName=network
SlurmctldHost=localhost({head})
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SchedulerParameters=batch_sched_delay=0,sched_interval=1
TopologyPlugin=topology/tree
NodeName=n[01-04] NodeAddr=10.9.0.[1-4]
PartitionName=all Nodes=ALL Default=YES
"""
TOPOLOGY = "SwitchName=left Nodes=n[01-02]\nSwitchName=right Nodes=n[03-04]\nSwitchName=top Switches=left,right\n"


def namespace(place):
    return f"fleetctl-check-{os.getpid()}-{place}"


def on(place):
    """The words that run a command on a node, or on the head."""
    # `ip netns exec` would hide the cgroups that slurmd looks for. This keeps them in the new /sys.
    own_sysfs = "mount -R /sys/fs/cgroup /mnt && mount -t sysfs none /sys && mount -R /mnt /sys/fs/cgroup"
    enter = ["nsenter", f"--net=/run/netns/{namespace(place)}", "unshare", "--mount"]
    return [*enter, "sh", "-c", f'{own_sysfs} && exec "$@"', "sh"]


@pytest.fixture(scope="module", autouse=True)
def wiring():
    """Joins the nodes' eth0 to a bridge on the head."""
    with ExitStack() as stack:
        for place in ["head", *NODES]:
            run("ip", "netns", "add", namespace(place))
            stack.callback(run, "ip", "netns", "delete", namespace(place))
            run(*on(place), "ip", "link", "set", "lo", "up")
        run(*on("head"), "ip", "-batch", "-", stdin=f"link add switch up type bridge\naddr add {HEAD}/24 dev switch\n")
        for node, address in NODES.items():
            cable = f"link add {node} type veth peer name eth0 netns {namespace(node)}\n"
            run(*on("head"), "ip", "-batch", "-", stdin=f"{cable}link set {node} master switch up\n")
            run(*on(node), "ip", "-batch", "-", stdin=f"addr add {address}/24 dev eth0\nlink set eth0 up\n")
        run(*on("head"), "nft", "-f", "-", stdin=CORRUPTION)
        yield


@pytest.fixture(scope="module")
def slurm(wiring):
    """Runs a slurmd on each node, and yields the environment of Slurm's commands."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        log = folder / "log"
        env = {"SLURM_CONF": f"{folder}/slurm.conf", "HOME": str(folder)}
        (folder / "slurm.conf").write_text(SLURM_CONFIG.format(folder=folder, head=HEAD))
        (folder / "topology.conf").write_text(TOPOLOGY)
        stack.enter_context(munge(folder, log))
        stack.enter_context(service(log, *on("head"), "slurmctld", "-D", env=env))
        for node in NODES:
            stack.enter_context(service(log, *on(node), "slurmd", "-D", "-N", node, env=env))
        try:
            eventually("the nodes are idle", lambda: states(env) == ["idle"] * 4, 40)
            yield env
        finally:
            print(log.read_text()[-5000:])
            run(*on("head"), "scancel", "--user=root", env=env, status=None)


def states(slurm):
    return run(*on("head"), "sinfo", "-hN", "-o", "%T", env=slurm, status=None).replace("*", "").split()


@pytest.fixture
def idle_slurm(slurm):
    """Ends the jobs that earlier checks have left."""
    run(*on("head"), "scancel", "--user=root", env=slurm)
    eventually("the nodes are idle", lambda: states(slurm) == ["idle"] * 4)


@contextmanager
def daemons(folder, coordinator_flags, agent_words, env, fleet_file=None):
    """Runs a coordinator and four agents, and yields the words that run a client of theirs.

    With a fleet file, the nodes have its simulated cards.
    """
    log = folder / "log"
    address = f"unix:{folder}/socket"
    with ExitStack() as stack:
        coordinator = ["coordinator", "--listen", address, "--data-dir", folder / "store", *coordinator_flags]
        stack.enter_context(service(log, *on("head"), FLEETCTL, *coordinator, env=env))
        for node in NODES:
            own = ["--coordinator", address, "--name", node, "--state-dir", folder / node]
            simulator = [GPU_SIM, "exec", fleet_file, node, "--"] if fleet_file else []
            stack.enter_context(service(log, *on(node), *simulator, FLEETCTL, *agent_words, *own, env=env))
        client = [*on("head"), "env", f"FLEETCTL_COORDINATOR={address}", FLEETCTL]

        def online():
            return run(*client, "nodes", "--format=json", status=None).count('"online": true')

        eventually("the agents have joined", lambda: online() == len(NODES))
        yield client


def test_over_ssh(tmp_path):
    report = tmp_path / "report.json"
    Path("/run/sshd").mkdir(exist_ok=True)
    for key in ("host", "user"):
        run("ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", tmp_path / key)
    server = f"HostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\nStrictModes no\nPidFile none\n"
    (tmp_path / "sshd_config").write_text(server)
    client = "".join(f"Host {node}\nHostName {address}\n" for node, address in NODES.items())
    client += f"Host *\nIdentityFile {tmp_path}/user\nUserKnownHostsFile {tmp_path}/known\n"
    (tmp_path / "config").write_text(f"{client}StrictHostKeyChecking accept-new\nLogLevel ERROR\n")
    env = {"FLEETCTL_SSH": f"ssh -F {tmp_path}/config", "FLEETCTL_DATA_DIR": str(tmp_path / "store")}
    log = tmp_path / "log"
    with ExitStack() as stack:
        for node in NODES:
            stack.enter_context(service(log, *on(node), "/usr/sbin/sshd", "-De", "-f", tmp_path / "sshd_config"))
        eventually("each sshd listens", lambda: log.read_text().count("listening on 0.0.0.0") == len(NODES))
        run(*on("head"), FLEETCTL, *BRIEFLY, "--ssh", "n[01-04]", "-o", report, env=env, status=10)
    assert verdicts(report) == FOUND


def test_in_an_allocation_with_slurms_own_topology(slurm, tmp_path):
    report = tmp_path / "report.json"
    run(*on("head"), "salloc", "--nodes=4", FLEETCTL, *BRIEFLY, "--nodes", "all", "-o", report, env=slurm, status=10)
    assert verdicts(report) == FOUND
    leaves = [device["port"]["leaf"] for device in json.loads(report.read_text())["devices"]]
    assert leaves == ["left", "left", "right", "right"]


def test_traffic_runs_only_on_nodes_that_are_held(slurm, tmp_path):
    report = tmp_path / "report.json"
    run(*on("head"), "sbatch", "-o/dev/null", "-wn02", "--wrap=sleep 300", env=slurm)
    eventually("the job runs", lambda: states(slurm) == ["idle", "allocated", "idle", "idle"])
    with daemons(tmp_path, ["--scheduler", "slurm"], ["agent"], slurm) as fleetctl:
        run(*fleetctl, *BURN_IN, "--nodes", "all", "--duration", "40s", "--detach")
        eventually("the others are held", lambda: states(slurm) == ["drained", "allocated", "drained", "drained"])
        run(*fleetctl, "watch", "1", "-o", report, status=14)
        assert verdicts(report) == {**FOUND, "n02/eth0": "untested busy"}
        eventually("they are given back", lambda: states(slurm) == ["idle", "allocated", "idle", "idle"])


def test_with_the_charts_agents_and_their_range_of_ports(tmp_path):
    report = tmp_path / "report.json"
    values = ["--set=agent.hostNetwork=true", "--set=agent.listenPorts=7430-7439"]
    chart = run("helm", "template", ROOT / "deploy/helm/fleetctl", "--show-only=templates/agent.yaml", *values)
    pod = yaml.safe_load(chart)["spec"]["template"]["spec"]
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    agent = pod["containers"][0]
    env = {entry["name"]: entry["value"] for entry in agent["env"] if entry["name"] == "FLEETCTL_LISTEN_PORTS"}
    with daemons(tmp_path, [], agent["args"], env) as fleetctl:
        run(*fleetctl, *BRIEFLY, "--nodes", "all", "-o", report, status=10)
        assert verdicts(report) == FOUND
        metrics = run(*fleetctl, "report", "--fleet", "--format=prometheus", status=10)
        check_metrics(metrics)
        queries = "".join((ROOT / "deploy/monitoring" / name).read_text() for name in ("alerts.yml", "dashboard.json"))
        used = set(re.findall(r"fleetctl_port\w+", queries))
        assert used
        assert used <= set(re.findall(r"^fleetctl_\w+", metrics, re.MULTILINE))
        said = run(*fleetctl, *BRIEFLY, "--nodes", "all", "--listen-ports", "7420-7429", status=13)
        assert "only on TCP ports 7430-7439" in " ".join(said.split())


def test_the_nodes_of_a_trial_meet_over_the_network_and_are_given_back(slurm, idle_slurm, tmp_path):
    report = tmp_path / "report.json"
    agent = ["agent", "--allow-jobs", "--job-user=root"]
    job = [sys.executable, "-S", ROOT / "checks/meeting_job.py", "n03/gpu0"]
    with daemons(tmp_path, ["--scheduler", "slurm"], agent, slurm, ROOT / "checks/four-nodes.toml") as client:
        flags = ["--trial-nodes=2", "--parallel", "--timeout=2m", "--hang", "--yes", "-o", report]
        run(*client, "reproduce", *flags, "--", *job, env=slurm, status=10)
        (finding,) = json.loads(report.read_text())["findings"]
        assert (finding["code"], finding["nodes"]) == ("failures-follow-node", ["n03"])
        eventually("the holds are over", lambda: states(slurm) == ["idle"] * 4)

        said = run(*client, "reproduce", *flags, "--", tmp_path / "missing", env=slurm, status=13)
        assert "could not start on" in " ".join(said.split())
        eventually("the holds are over", lambda: states(slurm) == ["idle"] * 4)
