"""The steps of docs/upgrade.md, with the last release's own binary. FLEET_RELEASE names that, and CI has none."""

import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from kubernetes_cluster import CHART, Cluster
from postgres import postgres
from support import BRIEFLY, FLEETCTL, FOUND, GPU_SIM, ROOT, TWO_NODES, eventually, free_port, run, service, verdicts

RELEASE_COMMIT = "273544e"
OLD = Path(os.environ.get("FLEET_RELEASE", "")).resolve()
NEW = FLEETCTL
NODES = ["n01", "n02"]
HARDWARE = 10
# Long enough to replace a daemon in the middle of it.
LONG = ["--devices", "gpu", "--tests", "march", "--duration", "25s"]
# Every test of the default suite, some of which the other version may not have.
WHOLE_SUITE = ["--devices", "gpu", "--duration", "6s"]

pytestmark = pytest.mark.skipif("FLEET_RELEASE" not in os.environ, reason="FLEET_RELEASE names no binary")


def version(binary):
    return run(binary, "--version").split()[1]


class Site:
    """Up to two coordinators with TLS, an agent on each node, and an operator. Any of them may be old or new."""

    def __init__(self, folder, heads):
        self.folder = folder
        self.ports = {head: free_port() for head in heads}
        addresses = ",".join(f"127.0.0.1:{port}" for port in self.ports.values())
        self.to_fleet = ["--coordinator", addresses]
        self.as_operator = [*self.to_fleet, "--credentials", folder / "ann.pem"]
        self.daemons = {}

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def stop(self, *names):
        for name in names:
            self.daemons.pop(name, ExitStack()).close()

    def restart(self, name, *command, env=None):
        self.stop(name)
        (self.folder / f"{name}.log").unlink(missing_ok=True)
        self.daemons[name] = ExitStack()
        self.daemons[name].enter_context(service(self.folder / f"{name}.log", *command, env=env))

    def says(self, name, words):
        eventually(f"{name} says {words!r}", lambda: words in self.log(name))

    def coordinator(self, head, binary, *options, until="listening on"):
        where = ["--listen", f"127.0.0.1:{self.ports[head]}", "--data-dir", self.folder / head]
        self.restart(head, binary, "coordinator", *where, *options)
        self.says(head, until)

    def agent(self, node, binary, *options, env=None):
        command = [binary, "agent", *self.to_fleet, "--state-dir", self.folder / node, *options]
        self.restart(node, GPU_SIM, "exec", TWO_NODES, node, "--", *command, env=env)
        self.says(node, "joined the coordinator")

    def token(self, head, *options):
        printed = run(OLD, "token", "--data-dir", self.folder / head, "--format=json", *options)
        made, _ = json.JSONDecoder().raw_decode(printed)
        return {"FLEETCTL_TOKEN": made["token"], "FLEETCTL_CA_PIN": made["ca_pin"]}

    def enrol_everyone(self, head):
        """Only this start has a token, so every later one shows that the certificate still works."""
        run(OLD, "login", *self.as_operator, env=self.token(head, "--role=operator", "--name=ann"))
        for node in NODES:
            self.agent(node, OLD, env=self.token(head))

    def ask(self, client, *words, status=0):
        printed = run(client, *words, *self.as_operator, "--format=json", status=status)
        return json.JSONDecoder().raw_decode(printed)[0]

    def verdicts(self, client, *words):
        report = self.folder / "report.json"
        report.unlink(missing_ok=True)
        run(client, *words, *self.as_operator, "-o", report, status=HARDWARE)
        return verdicts(report)

    def wait_for_agents(self, client):
        eventually("all are online", lambda: all(node["online"] for node in self.ask(client, "nodes")))

    def burn_in_finds_the_bad_card(self, client, options=BRIEFLY):
        self.wait_for_agents(client)
        assert self.verdicts(client, "burn-in", "--yes", "--nodes=all", *options) == FOUND

    def start_long_run(self, client):
        self.wait_for_agents(client)
        run(client, "burn-in", "--yes", "--detach", "--nodes=all", *LONG, *self.as_operator)
        loads = [self.folder / node / "load" for node in NODES]
        eventually("the cards are loaded", lambda: all(load.exists() and load.stat().st_size for load in loads))

    def still_knows_the_bad_card(self, client, runs):
        assert len(self.ask(client, "runs", "--limit=0")) == runs
        assert self.verdicts(client, "report", "1") == FOUND
        assert self.verdicts(client, "report", "latest")["n02/gpu0"] == FOUND["n02/gpu0"]
        assert self.verdicts(client, "report", "--latest")["n02/gpu0"] == FOUND["n02/gpu0"]
        assert "memory-stuck-bit" in run(client, "history", "n02/gpu0", *self.as_operator)

    def behind(self):
        return [node["name"] for node in self.ask(NEW, "nodes") if node["version_differs"]]


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path, ["head-a", "head-b"])
    yield site
    for name in list(site.daemons):
        print(f"--- {name}\n{site.log(name)}")
        site.stop(name)


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def test_the_two_versions_can_be_told_apart():
    assert version(OLD) != version(NEW)


def test_one_coordinator_then_each_agent_and_both_ways_back(site):
    store = site.folder / "head-a"
    site.coordinator("head-a", OLD)
    site.enrol_everyone("head-a")
    site.burn_in_finds_the_bad_card(OLD, WHOLE_SUITE)
    site.burn_in_finds_the_bad_card(NEW, WHOLE_SUITE)
    run(OLD, "backup", "--data-dir", store, site.folder / "before.db")

    # A run outlasts the coordinator's upgrade.
    site.start_long_run(OLD)
    site.coordinator("head-a", NEW)
    assert site.ask(NEW, "runs")[0]["state"] == "running"
    assert site.verdicts(OLD, "watch") == FOUND
    site.burn_in_finds_the_bad_card(NEW, WHOLE_SUITE)
    assert site.behind() == NODES

    # An agent's upgrade ends its part of a run, and blames nothing.
    site.start_long_run(NEW)
    site.agent("n01", NEW)
    cut_short = site.verdicts(NEW, "watch")
    assert [cut_short[card].split()[0] for card in FOUND] == ["untested", "untested", "fail", "pass"]
    assert site.verdicts(NEW, "report", "--latest")["n01/gpu0"] == "pass"
    site.burn_in_finds_the_bad_card(NEW, WHOLE_SUITE)
    assert site.behind() == ["n02"]
    site.agent("n02", NEW)
    site.burn_in_finds_the_bad_card(NEW, WHOLE_SUITE)
    site.burn_in_finds_the_bad_card(OLD)
    assert site.behind() == []
    site.still_knows_the_bad_card(NEW, runs=8)

    # Back, with the store as the new version has left it.
    site.coordinator("head-a", OLD)
    site.still_knows_the_bad_card(OLD, runs=8)
    site.burn_in_finds_the_bad_card(OLD, WHOLE_SUITE)
    for node in NODES:
        site.agent(node, OLD)
    site.burn_in_finds_the_bad_card(OLD)

    # Forward again, and then back from the backup.
    site.coordinator("head-a", NEW)
    site.still_knows_the_bad_card(NEW, runs=10)
    site.stop("head-a")
    store.rename(site.folder / "set-aside")
    store.mkdir(mode=0o700)
    shutil.copy(site.folder / "before.db", store / "fleet.db")
    site.coordinator("head-a", OLD)
    site.still_knows_the_bad_card(OLD, runs=2)
    site.burn_in_finds_the_bad_card(OLD)


def test_a_standby_pair_on_postgresql(site):
    with postgres() as server:
        database = ["--database", server.url()]
        site.coordinator("head-a", OLD, *database)
        site.coordinator("head-b", OLD, *database, until="stands by")
        site.enrol_everyone("head-a")
        site.burn_in_finds_the_bad_card(OLD)
        server.run("pg_dump", "--format=custom", "--file=before", "postgres")

        site.coordinator("head-b", NEW, *database, until="stands by")
        site.start_long_run(OLD)
        site.stop("head-a")
        site.says("head-b", "listening on")
        site.coordinator("head-a", NEW, *database, until="stands by")
        assert site.verdicts(NEW, "watch") == FOUND
        for node in NODES:
            site.agent(node, NEW)
            site.burn_in_finds_the_bad_card(NEW)

        # Back in the same way, and then from the backup.
        site.coordinator("head-a", OLD, *database, until="stands by")
        site.stop("head-b")
        site.says("head-a", "listening on")
        site.still_knows_the_bad_card(OLD, runs=4)
        site.stop("head-a")
        server.run("createdb", "restored")
        server.run("pg_restore", "--dbname=restored", "before")
        site.coordinator("head-a", OLD, "--database", server.url("restored"))
        site.still_knows_the_bad_card(OLD, runs=1)
        site.burn_in_finds_the_bad_card(OLD)
        site.stop("head-a")


def test_a_node_that_is_reimaged_with_the_release_rejoins_with_its_findings(site):
    site.coordinator("head-a", NEW, "--timings=heartbeat=5s,lease=10s", "--rejoin-after=20s")
    site.enrol_everyone("head-a")
    site.burn_in_finds_the_bad_card(NEW)
    site.stop("n02")
    shutil.rmtree(site.folder / "n02")
    site.agent("n02", OLD, env=site.token("head-a"))
    assert "once it has been offline for" in site.log("n02")
    site.still_knows_the_bad_card(NEW, runs=1)


def test_the_chart_is_upgraded_with_a_sites_values_and_rolled_back(cluster, tmp_path):
    archive = tmp_path / "chart.tar"
    run("git", "-C", ROOT, "archive", f"--output={archive}", f"{RELEASE_COMMIT}:deploy/helm/fleetctl")
    shutil.unpack_archive(archive, tmp_path / "chart")

    def helm(*words):
        return run("helm", *words, "--namespace=fleetctl", env=cluster.env)

    def deployed():
        """The images that the pods would run, and the ids of what holds the store and the token."""
        pods = cluster.kubectl("get", "deployment,daemonset,cronjob", "-o", "jsonpath={..image}")
        kept = ["pvc/fleetctl-coordinator", "secret/fleetctl-agent"]
        return set(pods.split()), cluster.kubectl("get", *kept, "-o", "jsonpath={..uid} {..token}")

    values = ["image.tag=old", "coordinator.quarantine=on", "coordinator.web=true", "burnIn.schedule=0 3 * * 0"]
    helm("install", "fleetctl", tmp_path / "chart", "--create-namespace", *(f"--set={value}" for value in values))
    cluster.kubectl("patch", "secret/fleetctl-agent", "--patch", '{"stringData": {"token": "from the coordinator"}}')
    _, kept = deployed()
    helm("upgrade", "fleetctl", CHART, "--reset-then-reuse-values", "--set=image.tag=new")
    assert deployed() == ({"fleetctl:new"}, kept)
    assert "--quarantine=on" in cluster.kubectl("get", "deployment", "-o", "yaml")
    helm("rollback", "fleetctl")
    assert deployed() == ({"fleetctl:old"}, kept)
