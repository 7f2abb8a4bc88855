"""The chart, the taints and the rolling tests, against a real control plane."""

import json
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from kubernetes_cluster import CHART, Cluster, Pods
from support import BRIEFLY, FLEETCTL, ROOT, TWO_NODES, eventually, mended, processes, run, verdicts

EXAMPLES = ROOT / "deploy/kubernetes"
# Someone else's taint, which fleetctl must leave alone.
THEIRS = {"key": "example.org/theirs", "effect": "PreferNoSchedule"}
RELEASED = [[], [THEIRS["key"]]]
GPU = {"nvidia.com/gpu": 1}
DRA = "resource.k8s.io/v1"
KEEP_NODE = "cluster-autoscaler.kubernetes.io/scale-down-disabled"


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with ExitStack() as stack:
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), stack)
        cluster.install()
        cluster.kubectl("label", "namespace/fleetctl", "resource.kubernetes.io/admin-access=true")
        for driver in ("gpu.nvidia.com", "nic.example.org"):
            selector = {"cel": {"expression": f"device.driver == '{driver}'"}}
            cluster.create("DeviceClass", driver, {"selectors": [selector]}, DRA)
            for node in ("n01", "n02"):
                pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
                devices = {"driver": driver, "nodeName": node, "pool": pool, "devices": [{"name": "first"}]}
                cluster.create("ResourceSlice", f"{node}-{driver}", devices, DRA)
        cluster.kubectl("wait", "--for=create", "--timeout=90s", "serviceaccount/default")
        yield cluster


@pytest.fixture
def cluster(control_plane):
    """The control plane with two new nodes, and no pods."""
    control_plane.add_node("n01", [])
    control_plane.add_node("n02", [THEIRS])
    yield control_plane
    control_plane.kubectl("delete", "nodes,pods", "--all", "--force")


@contextmanager
def sound_fleet(cluster, folder):
    """The installed chart's coordinator, and its agents on two sound nodes."""
    pods = Pods(cluster, folder)
    fleet = mended(folder)
    with pods.coordinator(), pods.agent("n01", fleet), pods.agent("n02", fleet):
        pods.wait_for_agents()
        yield pods


def test_the_server_accepts_the_chart_in_each_shape_and_the_examples(cluster):
    run("helm", "lint", "--strict", CHART)
    assert "needs PostgreSQL" in cluster.install("coordinator.replicas=2", status=1)
    assert "give runtime, nri or dra" in cluster.install("agent.gpuAccess=cdi", status=1)
    whole = ["databaseSecret=db", "replicas=2", "web=true", "webhookSecret=hook", "args={--max-kw=5}"]
    settings = [f"coordinator.{setting}" for setting in whole]
    settings += ["agent.privileged=true", "agent.hostPID=true", "agent.hostNetwork=true", "agent.listenPorts=7420-7429"]
    for pod in ("agent", "coordinator"):
        settings += [f"{pod}.priorityClassName=system-node-critical", f"{pod}.podAnnotations.team=ops"]
        settings += [f"{pod}.volumes[0].name=more", f"{pod}.volumes[0].hostPath.path=/opt"]
        settings += [f"{pod}.volumeMounts[0].name=more", f"{pod}.volumeMounts[0].mountPath=/opt"]
    cluster.install(*settings)
    for workload in ("daemonset/fleetctl-agent", "deployment/fleetctl-coordinator"):
        pod = cluster.get(workload)["spec"]["template"]
        assert pod["metadata"]["annotations"] == {"team": "ops"}
        assert pod["spec"]["priorityClassName"] == "system-node-critical"
        assert pod["spec"]["containers"][0]["volumeMounts"][-1] == {"name": "more", "mountPath": "/opt"}
    assert "nvidia.com/gpu:" not in cluster.kubectl("get", "daemonset", "-o", "yaml")
    for example in ("reproduce.yaml", "before-job.yaml"):
        cluster.kubectl("create", "--dry-run=server", "-f", EXAMPLES / example)
    account = "--as=system:serviceaccount:fleetctl:fleetctl-coordinator"
    for forbidden in ("get secrets", "patch secrets/other", "delete nodes", "create pods", "patch resourceclaims"):
        cluster.kubectl("auth", "can-i", *forbidden.split(), account, status=1)


def test_an_upgrade_that_reuses_the_released_values_gets_todays_defaults(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(ROOT / "checks/released-values.yaml", chart / "values.yaml")
    schedule = "--set=burnIn.schedule=@weekly"
    assert run("helm", "template", chart, schedule) == run("helm", "template", CHART, schedule)


@pytest.mark.parametrize(
    ("args", "waits"),
    [
        ("--nodes=all", 1),
        ("--when-idle", 1),
        ("--devices,gpu,--nodes,all", 1),
        ("--share-node", 0),
        (r"--devices=gpu\,network", 0),
        ("--devices,all", 0),
    ],
)
def test_the_cron_job_waits_unless_its_own_arguments_rule_that_out(args, waits):
    manifests = run("helm", "template", CHART, "--set=burnIn.schedule=@weekly", f"--set=burnIn.args={{{args}}}")
    assert manifests.count("--when-idle") == waits


@pytest.mark.parametrize(
    ("access", "label", "pause"),
    [
        ("nri", "device-plugin", "paused-for-mig-change"),
        ("dra", "dra-validator", "paused-for-driver-upgrade"),
    ],
)
def test_the_agent_needs_no_runtime_class_and_leaves_while_the_operator_pauses_its_node(cluster, access, label, pause):
    def agents():
        return cluster.get("pods", "--field-selector=spec.nodeName=n01")["items"]

    cluster.install(f"agent.gpuAccess={access}")
    label = f"nvidia.com/gpu.deploy.{label}"
    cluster.kubectl("label", "node/n01", "nvidia.com/gpu.present=true", f"{label}=true")
    eventually("the agent is placed", agents)
    [agent] = agents()
    if access == "nri":
        assert agent["metadata"]["annotations"] == {
            "nvidia.cdi.k8s.io/container.agent": "management.nvidia.com/gpu=all"
        }
    else:
        # The node's only card is still free for a job.
        add_pod_with_claim(cluster, "beside", "n01", "gpu.nvidia.com")
        cluster.wait_until_placed("beside")
    cluster.kubectl("label", "--overwrite", "node/n01", f"{label}={pause}")
    cluster.kubectl("wait", "--for=jsonpath={.metadata.deletionTimestamp}", f"pod/{agent['metadata']['name']}")


def test_with_the_charts_arguments_and_rights_nodes_join_and_are_held_and_quarantined(cluster, tmp_path):
    def annotations(node):
        return cluster.get(f"node/{node}")["metadata"].get("annotations", {})

    cluster.install("coordinator.quarantine=on", "burnIn.schedule=0 3 * * 0", "burnIn.whenIdle=false")
    pods = Pods(cluster, tmp_path)
    report = tmp_path / "report.json"
    cluster.add_pod("train", "n01", GPU)
    cluster.add_pod("logger", "n02", {})
    cluster.wait_until_placed("train", "logger")
    cluster.kubectl("annotate", "node/n01", "karpenter.sh/do-not-disrupt=true")
    with pods.coordinator(), pods.agent("n01", TWO_NODES):
        with pods.agent("n02", TWO_NODES):
            pods.wait_for_agents()
            assert "fleetctl/train" in pods.scheduled(*BRIEFLY, "-o", report, status=10)
            assert list(verdicts(report).values()) == ["untested busy"] * 2 + ["fail memory-stuck-bit", "pass"]
            eventually("it is out", lambda: cluster.taints() == [[], [THEIRS["key"], "fleetctl/quarantine"]])
            assert annotations("n02") == {"fleetctl/reason": "gpu0 memory-stuck-bit"}

            # The detector's command, with the variable that its pod is to have.
            [rule] = json.loads((EXAMPLES / "node-problem-detector.json").read_text())["rules"]
            env = {"FLEETCTL_STATUS_FILE": str(tmp_path / "n02/status")}
            eventually("the node knows", lambda: "stuck-bit" in run(FLEETCTL, *rule["args"], env=env, status=None))
            run(FLEETCTL, *rule["args"], env=env, status=1)
        with pods.agent("n02", mended(tmp_path)):
            pods.wait_for_agents()
            # By default the CronJob waits for a busy node.
            cluster.install("burnIn.schedule=0 3 * * 0", "burnIn.maxWait=1h")
            pods.scheduled("--devices=gpu", "--tests=march", "--duration=6s", "--detach", status=0)
            assert cluster.taints()[0] == []
            cluster.kubectl("delete", "pod/train", "--force")
            eventually("it is held", lambda: annotations("n01").get(KEEP_NODE) == "true")
            assert cluster.taints()[0] == ["fleetctl/hold"]
            eventually("both are back", lambda: cluster.taints() == RELEASED)
            assert annotations("n01") == {"karpenter.sh/do-not-disrupt": "true"}


def add_pod_with_claim(cluster, name, node, device_class, **request):
    """Submits a pod whose claim is made from a template, as the GPU Operator's own are."""
    requests = [{"name": "it", "exactly": {"deviceClassName": device_class, **request}}]
    cluster.create("ResourceClaimTemplate", name, {"spec": {"devices": {"requests": requests}}}, DRA)
    cluster.add_pod(name, node, {}, resourceClaims=[{"name": "it", "resourceClaimTemplateName": name}])


def test_a_claim_on_a_gpu_or_a_cordon_keeps_tests_off_and_monitors_and_adapters_do_not(cluster, tmp_path):
    cluster.install()
    report = tmp_path / "report.json"
    add_pod_with_claim(cluster, "dcgm", "n01", "gpu.nvidia.com", adminAccess=True, allocationMode="All")
    add_pod_with_claim(cluster, "router", "n01", "nic.example.org")
    cluster.add_pod("storage", "n01", {"nvidia.com/hostdev": 1})
    add_pod_with_claim(cluster, "train", "n02", "gpu.nvidia.com")
    cluster.wait_until_placed("dcgm", "router", "storage", "train")
    with sound_fleet(cluster, tmp_path) as pods:
        assert "job fleetctl/train." in pods.fleetctl("burn-in", "--nodes=all", *BRIEFLY, "-o", report, status=14)
        assert list(verdicts(report).values()) == ["pass"] * 2 + ["untested busy"] * 2

        cluster.kubectl("cordon", "n01")
        assert "cordoned" in pods.fleetctl("burn-in", "--nodes=n01", *BRIEFLY, status=14)
        pods.fleetctl("burn-in", "--nodes=n01", *BRIEFLY, "--on-drained")
        eventually("the hold is over", lambda: cluster.taints() == RELEASED)
        assert cluster.get("node/n01")["spec"]["unschedulable"]


def test_a_run_waits_out_throttling_and_a_restart_but_not_a_lack_of_rights(cluster, tmp_path):
    def wait_for_warning(text):
        eventually(f"the coordinator has met {text}", lambda: text in pods.log.read_text())

    cluster.install()
    with sound_fleet(cluster, tmp_path) as pods:
        with cluster.throttling_the_coordinator():
            pods.fleetctl("burn-in", "--nodes=all", *BRIEFLY, "--detach")
            wait_for_warning("429 Too Many Requests")
            cluster.kill_api_server()
        wait_for_warning("Connection refused")
        cluster.start_api_server()
        cluster.kubectl("delete", "flowschema/one-seat")
        pods.fleetctl("watch")

        eventually("the holds are over", lambda: cluster.taints() == RELEASED)
        cluster.kubectl("delete", "clusterrolebinding/fleetctl-fleetctl")
        refusal = " ".join(pods.fleetctl("burn-in", "--nodes=all", *BRIEFLY, status=13).split())
        assert "could not be held: the Kubernetes API: 403 Forbidden" in refusal


def test_a_policy_tests_idle_nodes_waits_for_busy_ones_and_gives_way_to_a_pending_pod(cluster, tmp_path):
    def install(duration):
        policy = [f"suite={suite}", f"duration={duration}", "devices={gpu}", "parallel=2", "nodes=n[01-02]"]
        cluster.install("coordinator.rejoinAfter=5m", *(f"rolling.{setting}" for setting in policy))

    def runs():
        return json.loads(pods.fleetctl("runs", "--format=json"))

    def has_passed(node):
        return run(FLEETCTL, "health", "--state-dir", tmp_path / node, "--for=npd", status=None).startswith("pass")

    suite = tmp_path / "suite.toml"
    suite.write_text('duration = "1m"\ntests = ["march"]\n')
    cluster.add_pod("train", "n01", GPU)
    cluster.wait_until_placed("train")
    # These stay pending, and none of them could have n02's cards.
    cluster.add_pod("too-many-gpus", "n02", {"nvidia.com/gpu": 3})
    cluster.add_pod("no-gpu", "n02", {"cpu": 99})
    cluster.add_pod("elsewhere", "n03", GPU)
    cluster.add_pod("gated", "n02", GPU, schedulingGates=[{"name": "example.org/quota"}])

    pods = Pods(cluster, tmp_path)
    fleet = mended(tmp_path)
    install("1h")
    with pods.agent("n01", fleet), pods.agent("n02", fleet):
        with pods.coordinator():
            eventually("the idle node is held", lambda: cluster.taints() == [[], [THEIRS["key"], "fleetctl/hold"]])
            eventually("its cards are loaded", lambda: len(processes("worker n02/gpu", tmp_path)) == 2)
            cluster.add_pod("urgent", "n02", GPU)
            cluster.wait_until_placed("urgent")
            assert processes("worker n0[12]/gpu", tmp_path) == []
            eventually("the run has ended", lambda: [entry["state"] for entry in runs()] == ["cancelled"])

        install("1s")
        cluster.kubectl("delete", "pod/urgent", "--force")
        with pods.coordinator():
            eventually("the idle node has passed", lambda: has_passed("n02"))
            assert "fleetctl/train" in pods.fleetctl("nodes", "--due")
            assert len(runs()) == 2
            assert not has_passed("n01")
            cluster.kubectl("delete", "pod/train", "--force")
            eventually("the other has passed", lambda: has_passed("n01"))
            eventually("the holds are over", lambda: cluster.taints() == RELEASED)
