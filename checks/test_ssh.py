"""--ssh against a real sshd, whose two ports stand for two simulated nodes."""

import json
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import (
    BRIEFLY,
    FLEETCTL,
    FOUND,
    GPU_SIM,
    TWO_NODES,
    eventually,
    free_port,
    processes,
    run,
    service,
    verdicts,
)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """An sshd for n01 and n02, and an ssh config that also has the host "dark", which does not answer."""
    folder = tmp_path_factory.mktemp("lab")
    ports = {name: free_port() for name in ("n01", "n02", "dark")}
    remote = folder / "remote"
    remote.mkdir()
    Path("/run/sshd").mkdir(exist_ok=True)
    for key in ("host", "user"):
        run("ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", folder / key)
    server = f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPidFile none\n"
    server += f"DisableForwarding yes\nSetEnv TMPDIR={remote}\n"
    server += "".join(f"ListenAddress 127.0.0.1:{ports[name]}\n" for name in ("n01", "n02"))
    for name in ("n01", "n02"):
        on_node = f'{GPU_SIM} exec {TWO_NODES} {name} -- sh -c "$SSH_ORIGINAL_COMMAND"'
        server += f"Match LocalPort {ports[name]}\nForceCommand printf 'a greeting of .bashrc'; {on_node}\n"
    (folder / "sshd_config").write_text(server)
    client = "".join(f"Host {name}\nPort {port}\n" for name, port in ports.items())
    client += f"Host *\nHostName 127.0.0.1\nIdentityFile {folder}/user\nLogLevel ERROR\n"
    (folder / "config").write_text(f"{client}UserKnownHostsFile {folder}/known\nStrictHostKeyChecking accept-new\n")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["n02"])) == 0

    with service(folder / "log", "/usr/sbin/sshd", "-De", "-f", folder / "sshd_config"):
        eventually("sshd listens", listens)
        env = {"FLEETCTL_SSH": f"ssh -F {folder}/config", "FLEETCTL_DATA_DIR": str(folder / "store")}
        yield SimpleNamespace(env=env, remote=remote)


def nothing_is_left(lab):
    eventually("the hosts are clean", lambda: not any(lab.remote.iterdir()), 30)
    eventually("the agents are gone", lambda: not processes("temporary-agent --name n0", lab.remote), 30)


def test_a_burn_in_finds_the_card_and_calls_a_dark_host_untested(lab, tmp_path):
    report = tmp_path / "report.json"
    said = run(FLEETCTL, "burn-in", "--ssh", "n[01-02],dark", *BRIEFLY, "-o", report, env=lab.env, status=10)
    assert verdicts(report) == {**FOUND, "dark/host": "untested node-unreachable"}
    assert "Connection refused" in said
    nothing_is_left(lab)


def test_a_job_runs_in_the_callers_environment(lab, tmp_path):
    job = ["sh", "-c", 'test "$FLEETCTL_DEVICE" != "$BAD"']
    report = tmp_path / "report.json"
    env = {**lab.env, "BAD": "n01/gpu1"}
    run(FLEETCTL, "reproduce", "--ssh", "n[01-02]", "--parallel", "-o", report, "--", *job, env=env, status=10)
    assert json.loads(report.read_text())["findings"][0]["devices"] == ["n01/gpu1"]


def test_killing_the_command_ends_the_load(lab):
    command = ["env", *(f"{name}={value}" for name, value in lab.env.items()), FLEETCTL, "burn-in", "--ssh", "n01"]
    with subprocess.Popen([*command, "--devices", "gpu", "--duration", "10m"], stderr=subprocess.DEVNULL) as child:
        try:
            eventually("a card is loaded", lambda: processes("worker n01/gpu", lab.remote))
            assert processes("temporary-agent --name n0", lab.remote)
            worker = processes("worker n01/gpu", lab.remote)[0]
            # The driver would otherwise leave the kernels that it compiles in the account's home.
            assert f"CUDA_CACHE_PATH={lab.remote}/" in (worker / "environ").read_text()
        finally:
            child.send_signal(signal.SIGKILL)
    nothing_is_left(lab)
