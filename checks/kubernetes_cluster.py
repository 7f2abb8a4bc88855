"""A real Kubernetes control plane on loopback. There is no kubelet, so a check starts what the pods would."""

import base64
import json
import shutil
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any

from support import BIN, FLEETCTL, GPU_SIM, ROOT, Argument, eventually, free_port, run, service

CHART = ROOT / "deploy/helm/fleetctl"
Object = dict[str, Any]


class Cluster:
    """etcd, the API server, the scheduler and a few controllers, with a kubectl that is their admin."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.log = folder / "log"
        self.port = free_port()
        self.store = f"http://127.0.0.1:{free_port()}"
        self.env = {"KUBECONFIG": str(folder / "config")}
        self._write_credentials()

        urls = [f"--{kind}-client-urls={self.store}" for kind in ("listen", "advertise")]
        urls.append(f"--listen-peer-urls=http://127.0.0.1:{free_port()}")
        stack.enter_context(service(self.log, "etcd", "--data-dir", folder / "etcd", *urls))
        stack.callback(self.kill_api_server)
        self.start_api_server()

        # They come in one package with the API server.
        programs = Path(shutil.which("kube-apiserver") or "").resolve().parent
        client = [f"--kubeconfig={folder}/config", "--leader-elect=false", "--secure-port=0"]
        # The node controller is left out, since it would evict the pods of nodes that have no kubelet.
        controllers = "--controllers=daemonset-controller,resourceclaim-controller,serviceaccount-controller"
        stack.enter_context(service(self.log, programs / "kube-scheduler", *client))
        stack.enter_context(service(self.log, programs / "kube-controller-manager", *client, controllers))

    def _write_credentials(self) -> None:
        folder = self.folder
        new_key = ["-newkey", "rsa:2048", "-nodes", "-keyout", f"{folder}/key"]
        extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        run("openssl", "req", "-x509", *new_key, "-out", folder / "ca.crt", "-subj", "/CN=check", *extensions)
        (folder / "tokens").write_text("secret,admin,1,system:masters\n")
        server = [f"--server=https://127.0.0.1:{self.port}", f"--certificate-authority={folder}/ca.crt"]
        self.kubectl("config", "set-cluster", "it", *server)
        self.kubectl("config", "set-credentials", "admin", "--token=secret")
        self.kubectl("config", "set-context", "it", "--cluster=it", "--user=admin", "--namespace=fleetctl")
        self.kubectl("config", "use-context", "it")

    def start_api_server(self) -> None:
        """Starts it with its default features and admission plugins."""
        key = self.folder / "key"
        settings = {
            "etcd-servers": self.store, "bind-address": "127.0.0.1", "secure-port": self.port,
            "advertise-address": "127.0.0.1", "endpoint-reconciler-type": "none", "cert-dir": self.folder,
            "tls-cert-file": self.folder / "ca.crt", "tls-private-key-file": key,
            "token-auth-file": self.folder / "tokens", "authorization-mode": "RBAC", "service-account-issuer": "check",
            "service-account-key-file": key, "service-account-signing-key-file": key,
            "service-cluster-ip-range": "127.1.0.0/24", "allow-privileged": "true",
        }  # fmt: skip
        flags = [f"--{name}={value}" for name, value in settings.items()]
        with self.log.open("a") as log:
            self.api_server = subprocess.Popen(["kube-apiserver", *flags], stdout=log, stderr=log)
        eventually("the API server is ready", lambda: self.kubectl("get", "--raw=/readyz", status=None) == "ok", 180)

    def kill_api_server(self) -> None:
        """Ends it as a crash would. Asked to stop, it would wait a minute for its open requests."""
        self.api_server.kill()
        self.api_server.wait()

    def kubectl(self, *words: Argument, status: int | None = 0, stdin: str = "") -> str:
        """Runs kubectl in the namespace `fleetctl`."""
        return run("kubectl", "--cache-dir", self.folder / "cache", *words, status=status, stdin=stdin, env=self.env)

    def get(self, *what: str) -> Any:
        """An object or a list, as JSON."""
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def create(self, kind: str, name: str, spec: Object, api: str = "v1") -> None:
        """Creates an object."""
        body = {"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "-f-", stdin=json.dumps(body))

    def add_node(self, name: str, taints: list[Object]) -> None:
        """Adds a ready node with two cards, as its kubelet and the device plugin would."""
        room = {"cpu": "8", "memory": "8Gi", "pods": "20", "nvidia.com/gpu": "2", "nvidia.com/hostdev": "1"}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": room}}
        self.kubectl("create", "-f-", stdin=json.dumps(node))
        # This also drops the taint that a new node has until it is ready.
        self.kubectl("patch", f"node/{name}", "--type=merge", "--patch", json.dumps({"spec": {"taints": taints}}))

    def add_pod(self, name: str, node: str, limits: Object, **more: Any) -> None:
        """Submits a pod that the scheduler may put only on that node."""
        container = {"name": "it", "image": "it", "resources": {"limits": limits}}
        self.create("Pod", name, {"nodeSelector": {"kubernetes.io/hostname": node}, "containers": [container], **more})

    def wait_until_placed(self, *pods: str) -> None:
        """Waits until the scheduler has given each of these pods a node."""
        self.kubectl("wait", "--for=condition=PodScheduled", "--timeout=90s", *(f"pod/{name}" for name in pods))

    def taints(self) -> list[list[str]]:
        """The keys of each node's taints."""
        return [[taint["key"] for taint in node["spec"].get("taints", [])] for node in self.get("nodes")["items"]]

    @contextmanager
    def throttling_the_coordinator(self) -> Iterator[None]:
        """Has the API server answer the coordinator with 429, by giving its account one seat and taking that."""
        api = "flowcontrol.apiserver.k8s.io/v1"
        # A level with no share still serves one request at a time.
        limits = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
        self.create("PriorityLevelConfiguration", "one-seat", {"type": "Limited", "limited": limits}, api)
        account = {"namespace": "fleetctl", "name": "fleetctl-coordinator"}
        nodes = {"verbs": ["*"], "apiGroups": [""], "resources": ["nodes"], "clusterScope": True}
        rule = {"subjects": [{"kind": "ServiceAccount", "serviceAccount": account}], "resourceRules": [nodes]}
        schema = {"priorityLevelConfiguration": {"name": "one-seat"}, "matchingPrecedence": 100, "rules": [rule]}
        self.create("FlowSchema", "one-seat", schema, api)
        self.kubectl("wait", "--for=condition=Dangling=false", "flowschema/one-seat")

        token = (self.folder / "token").read_text()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
        trust = ssl.create_default_context(cafile=self.folder / "ca.crt")
        with closing(HTTPSConnection("127.0.0.1", self.port, context=trust)) as connection:
            # The request keeps its seat while the server waits for its body.
            connection.request("PATCH", "/api/v1/nodes/n01", headers={**headers, "Content-Length": "2"})
            yield

    def install(self, *settings: str, status: int = 0, chart: Path = CHART) -> str:
        """Installs or upgrades the chart with these values."""
        command = ["helm", "upgrade", "--install", "fleetctl", str(chart), "--namespace=fleetctl", "--create-namespace"]
        values = [f"--set={setting}" for setting in settings]
        return run(*command, "--reset-values", *values, env=self.env, status=status)

    def container(self, workload: str) -> Any:
        """The first container of one of the chart's workloads."""
        spec = self.get(workload)["spec"]
        if "jobTemplate" in spec:
            spec = spec["jobTemplate"]["spec"]
        return spec["template"]["spec"]["containers"][0]


class Pods:
    """Runs the commands of the installed chart's pods as plain processes."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self.cluster = cluster
        self.folder = folder
        self.log = folder / "log"
        self.address = f"127.0.0.1:{free_port()}"
        self.joins = 0

    @contextmanager
    def coordinator(self) -> Iterator[None]:
        """Runs the Deployment's command with its service account, and mounts the Secrets that it fills."""
        cluster = self.cluster
        secrets = [
            secret["metadata"]["name"] for secret in cluster.get("secrets", "--field-selector=type=Opaque")["items"]
        ]
        for secret in secrets:
            cluster.kubectl("patch", f"secret/{secret}", "--type=merge", '--patch={"data": null}')
        (cluster.folder / "token").write_text(cluster.kubectl("create", "token", "fleetctl-coordinator"))
        (cluster.folder / "namespace").write_text("fleetctl")
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
        words = cluster.container("deployment/fleetctl-coordinator")["args"]
        words += ["--listen", self.address, "--data-dir", self.folder / "store", "--kubernetes-account", cluster.folder]
        with service(self.log, FLEETCTL, *words, env=env):
            for secret in secrets:
                self._mount(secret)
            yield

    def _mount(self, secret: str) -> None:
        eventually("the secret is filled", lambda: "data" in self.cluster.get(f"secret/{secret}"))
        (self.folder / secret).mkdir(exist_ok=True)
        for key, value in self.cluster.get(f"secret/{secret}")["data"].items():
            (self.folder / secret / key).write_bytes(base64.b64decode(value))

    def agent(self, node: str, fleet: Path) -> AbstractContextManager[None]:
        """Runs the DaemonSet's command on a node of that fleet file."""
        self.joins += 1
        words = self.cluster.container("daemonset/fleetctl-agent")["args"]
        words += ["--coordinator", self.address, "--invitation", self.folder / "fleetctl-agent"]
        words += ["--state-dir", self.folder / node]
        return service(self.log, GPU_SIM, "exec", fleet, node, "--", FLEETCTL, *words, env={"HOME": str(self.folder)})

    def wait_for_agents(self) -> None:
        """Waits until every agent that was started has joined."""
        eventually("the agents have joined", lambda: self.log.read_text().count('"joined"') >= self.joins)

    def fleetctl(self, *words: Argument, status: int | None = 0) -> str:
        """Runs a command as `kubectl exec` in the coordinator's pod would."""
        env = {"FLEETCTL_COORDINATOR": f"unix:{self.folder}/store/socket"}
        return run(FLEETCTL, *words, env=env, status=status)

    def scheduled(self, *words: Argument, status: int) -> str:
        """Runs the CronJob's command, with more arguments."""
        job = self.cluster.container("cronjob/fleetctl-burn-in")
        env = {"PATH": f"{BIN}:/usr/bin:/bin", "HOME": str(self.folder), "FLEETCTL_COORDINATOR": self.address}
        env["FLEETCTL_INVITATION"] = str(self.folder / "fleetctl-burn-in")
        return run(*job["command"], *job["args"], *words, env=env, status=status)
