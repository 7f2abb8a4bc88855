"""The chart and the taints, against a real API server. There is no kubelet, so the test starts what the pods would."""

import base64
import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support import (
    BIN,
    BRIEFLY,
    FLEETCTL,
    GPU_SIM,
    ROOT,
    TWO_NODES,
    eventually,
    free_port,
    mended,
    run,
    service,
    verdicts,
)

CHART = ROOT / "deploy/helm/fleetctl"
# Someone else's taint, which fleetctl must leave alone.
THEIRS = {"key": "example.org/theirs", "effect": "NoSchedule"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """An API server with its etcd, and a kubectl that is its admin."""
    folder = tmp_path_factory.mktemp("cluster")
    client = free_port()
    peer = free_port()
    port = free_port()
    log = folder / "log"
    store = f"http://127.0.0.1:{client}"
    env = {"KUBECONFIG": str(folder / "config")}
    new_key = ["-newkey", "rsa:2048", "-nodes", "-keyout", folder / "key"]
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    run("openssl", "req", "-x509", *new_key, "-out", folder / "ca.crt", "-subj", "/CN=check", *extensions)
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    api = {
        "etcd-servers": store, "bind-address": "127.0.0.1", "secure-port": port, "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none", "tls-cert-file": folder / "ca.crt", "tls-private-key-file": folder / "key",
        "token-auth-file": folder / "tokens", "authorization-mode": "RBAC", "service-account-issuer": "check",
        "service-account-key-file": folder / "key", "service-account-signing-key-file": folder / "key",
        "service-cluster-ip-range": "127.1.0.0/24", "allow-privileged": "true", "cert-dir": folder,
        "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
    }  # fmt: skip

    def kubectl(*words, status=0, stdin=""):
        return run("kubectl", "--cache-dir", folder / "cache", *words, status=status, stdin=stdin, env=env)

    with ExitStack() as stack:
        urls = [
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        ]
        stack.enter_context(service(log, "etcd", "--data-dir", folder / "etcd", *urls))
        stack.enter_context(service(log, "kube-apiserver", *(f"--{name}={value}" for name, value in api.items())))
        kubectl(
            "config",
            "set-cluster",
            "it",
            f"--server=https://127.0.0.1:{port}",
            f"--certificate-authority={folder}/ca.crt",
        )
        kubectl("config", "set-credentials", "admin", "--token=secret")
        kubectl("config", "set-context", "it", "--cluster=it", "--user=admin", "--namespace=fleetctl")
        kubectl("config", "use-context", "it")
        eventually("the API server is ready", lambda: kubectl("get", "--raw=/readyz", status=None) == "ok", 180)
        yield SimpleNamespace(folder=folder, port=port, kubectl=kubectl, env=env)


def install(cluster, *settings, status=0):
    """Installs or upgrades the chart with these values."""
    command = ["helm", "upgrade", "--install", "fleetctl", CHART, "--namespace", "fleetctl", "--create-namespace"]
    return run(*command, *(f"--set={setting}" for setting in settings), env=cluster.env, status=status)


def test_the_server_accepts_the_chart_in_each_shape_and_the_example(cluster):
    run("helm", "lint", "--strict", CHART)
    assert "needs PostgreSQL" in install(cluster, "coordinator.replicas=2", status=1)
    whole = ["databaseSecret=db", "replicas=2", "web=true", "webhookSecret=hook", "args={--max-kw=5}"]
    install(cluster, *(f"coordinator.{setting}" for setting in whole), "agent.privileged=true", "agent.hostPID=true")
    install(cluster, "agent.hostNetwork=true", "agent.listenPorts=7420-7429")
    install(cluster)
    assert "nvidia.com/gpu:" not in cluster.kubectl("get", "daemonset", "-o", "yaml")
    cluster.kubectl("create", "--dry-run=server", "-f", ROOT / "deploy/kubernetes/reproduce.yaml")
    account = "--as=system:serviceaccount:fleetctl:fleetctl-coordinator"
    for forbidden in ("get secrets", "patch secrets/other", "delete nodes", "create pods"):
        cluster.kubectl("auth", "can-i", *forbidden.split(), account, status=1)


def test_with_the_charts_arguments_and_rights_nodes_join_and_are_held_and_quarantined(cluster, tmp_path):
    install(cluster, "coordinator.quarantine=on", "coordinator.maxQuarantinedPercent=50", "burnIn.schedule=0 3 * * 0")
    kubectl = cluster.kubectl
    log = tmp_path / "log"
    report = tmp_path / "report.json"
    address = f"127.0.0.1:{free_port()}"

    def get(what):
        return json.loads(kubectl("get", what, "-o", "json"))

    def create(kind, name, spec):
        kubectl(
            "create",
            "-f-",
            stdin=json.dumps({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}),
        )

    def taints():
        return [[taint["key"] for taint in node["spec"].get("taints", [])] for node in get("nodes")["items"]]

    def mount(name):
        """Puts a secret into a folder of its name, as a kubelet would."""
        eventually("the secret is filled", lambda: "data" in get(f"secret/fleetctl-{name}"))
        (tmp_path / name).mkdir()
        for key, value in get(f"secret/fleetctl-{name}")["data"].items():
            (tmp_path / name / key).write_bytes(base64.b64decode(value))

    def agent(name, description):
        """Runs the DaemonSet's command on a node of that fleet file."""
        words = get("daemonset/fleetctl-agent")["spec"]["template"]["spec"]["containers"][0]["args"]
        words += ["--coordinator", address, "--invitation", tmp_path / "agent", "--state-dir", tmp_path / name]
        return service(log, GPU_SIM, "exec", description, name, "--", FLEETCTL, *words)

    def scheduled(*words, status):
        """Runs the CronJob's command, with more arguments."""
        job = get("cronjob/fleetctl-burn-in")["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]
        env = {"PATH": f"{BIN}:/usr/bin:/bin", "HOME": str(tmp_path), "FLEETCTL_COORDINATOR": address}
        env["FLEETCTL_INVITATION"] = str(tmp_path / "burn-in")
        return run(*job["command"], *job["args"], *words, env=env, status=status)

    create("Node", "n01", {})
    create("Node", "n02", {"taints": [THEIRS]})
    training = {"name": "it", "image": "it", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    create("Pod", "train", {"nodeName": "n01", "containers": [training]})
    create("Pod", "logger", {"nodeName": "n02", "containers": [{"name": "it", "image": "it"}]})
    (cluster.folder / "token").write_text(kubectl("create", "token", "fleetctl-coordinator"))
    (cluster.folder / "namespace").write_text("fleetctl")
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    words = get("deployment/fleetctl-coordinator")["spec"]["template"]["spec"]["containers"][0]["args"]
    words += ["--listen", address, "--data-dir", tmp_path / "store", "--kubernetes-account", cluster.folder]
    with service(log, FLEETCTL, *words, env=env), agent("n01", TWO_NODES):
        with agent("n02", TWO_NODES):
            mount("agent")
            mount("burn-in")
            eventually("the agents have joined", lambda: log.read_text().count('"joined"') >= 2)
            assert "fleetctl/train" in scheduled(*BRIEFLY, "-o", report, status=10)
            assert list(verdicts(report).values()) == ["untested busy"] * 2 + ["fail memory-stuck-bit", "pass"]
            eventually("it is out", lambda: taints() == [[], [THEIRS["key"], "fleetctl/quarantine"]])
            assert get("node/n02")["metadata"]["annotations"]["fleetctl/reason"] == "gpu0 memory-stuck-bit"
        with agent("n02", mended(tmp_path)):
            eventually("the agent is back", lambda: log.read_text().count('"joined"') >= 3)
            kubectl("delete", "pod/train", "--force")
            scheduled("--devices=gpu", "--tests=march", "--duration=8s", "--detach", status=0)
            eventually("it is held", lambda: taints()[0] == ["fleetctl/hold"])
            eventually("both are back", lambda: taints() == [[], [THEIRS["key"]]])
