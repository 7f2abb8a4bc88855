"""Rolling tests and `--when-idle`, on real Slurm daemons that are running jobs."""

import json
import random
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event

import pytest

from slurm_cluster import script, slurm_cluster
from support import BRIEFLY, FLEETCTL, GPU_SIM, TWO_NODES, eventually, service, verdicts

# The scheduler runs at its default pace. Only a node that is switched off is noticed sooner than by default.
SETTINGS = "SchedulerParameters=bf_interval=30\nSlurmdTimeout=10"
LONGEST_DELAY_S = 30
FAULTY = TWO_NODES.read_text().replace("n[01-02]", "n[01-03]")
SOUND = FAULTY.split("[[fault]]")[0]
QUARANTINED = "drained fleetctl quarantine: gpu0 memory-stuck-bit"
HELD = "drained fleetctl hold: under test"

# Prints the environments of this cluster's workers on some nodes, which are given as n01|n02.
WORKERS = """for pid in $(pgrep --full "worker ($1)/gpu"); do grep -ls {cluster} /proc/$pid/environ; done; true"""

# A job notes when it starts, and for as long as it runs it looks for workers on each of its nodes.
JOB = """date +%s.%N > {folder}/started-$SLURM_JOB_ID
nodes=$(scontrol show hostnames | paste -sd'|')
for _ in $(seq $(($1 * 5))); do
    [ -z "$({folder}/workers "$nodes")" ] || echo "job $SLURM_JOB_ID" >> {folder}/clashes
    sleep 0.2
done
touch {folder}/ended-$SLURM_JOB_ID"""

# A node that boots has a new boot id.
BOOT = 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'


class Site:
    """A coordinator and three agents beside a Slurm cluster."""

    def __init__(self, cluster, stack):
        self.cluster = cluster
        self.home = Path(tempfile.mkdtemp(dir=cluster.folder))
        self.log = self.home / "fleet.log"
        self.address = f"unix:{self.home}/socket"
        self.daemons = {name: stack.enter_context(ExitStack()) for name in [*cluster.names, "coordinator"]}
        self.delays = []
        (self.home / "march.toml").write_text('duration = "2s"\ntests = ["march"]\ndevices = ["gpu"]\n')
        script(self.home / "workers", WORKERS.format(cluster=cluster.folder))
        script(self.home / "job", JOB.format(folder=self.home))

    def coordinator(self, *options):
        places = ["--listen", self.address, "--data-dir", self.home / "store"]
        return [FLEETCTL, "coordinator", *places, "--scheduler", "slurm", *options]

    def start_coordinator(self, *options):
        self.daemons["coordinator"].close()
        self.log.write_text("")
        self.daemons["coordinator"].enter_context(service(self.log, *self.coordinator(*options), env=self.cluster.env))
        eventually("it listens", lambda: "listening on" in self.log.read_text())

    def boot(self, name, fleet):
        boot_id = self.home / f"boot-{uuid.uuid4()}"
        boot_id.write_text(boot_id.name)
        description = boot_id.with_suffix(".toml")
        description.write_text(fleet)
        agent = [FLEETCTL, "agent", "--coordinator", self.address, "--state-dir", self.home / name]
        command = ["unshare", "--mount", "sh", "-c", BOOT, boot_id, GPU_SIM, "exec", description, name, "--", *agent]
        self.daemons[name].enter_context(service(self.log, *command, env=self.cluster.env))

    def start(self, fleet, *options):
        self.start_coordinator(*options)
        for name in self.cluster.names:
            self.boot(name, fleet)
        eventually("the agents have joined", lambda: self.log.read_text().count(" joined node=") >= 3)

    def fleetctl(self, verb, *words, status=0):
        return self.cluster.call(FLEETCTL, verb, "--coordinator", self.address, *words, status=status)

    def json(self, *words):
        return json.loads(self.fleetctl(*words, "--format=json", status=None))

    def node_verdicts(self):
        return {node["name"]: node["verdict"] for node in self.json("report", "--fleet")["nodes"]}

    def wait_for_load(self, name):
        eventually(f"{name} is loaded", lambda: self.cluster.call(self.home / "workers", name))

    def submit(self, seconds, *options):
        submit = ["sbatch", "--parsable", "-o/dev/null", "--gres=gpu:2", *options]
        return self.cluster.call(*submit, self.home / "job", str(seconds)).strip()

    def run_job(self, seconds, *options):
        """Runs a job to its end, and notes how long it waited."""
        submitted = time.time()
        job = self.submit(seconds, *options)
        eventually("the job has run", (self.home / f"ended-{job}").exists)
        self.delays.append(float((self.home / f"started-{job}").read_text()) - submitted)

    def check_that_jobs_were_left_in_peace(self):
        print("Jobs waited for", " ".join(f"{delay:.1f}" for delay in sorted(self.delays)), "s")
        assert not (self.home / "clashes").exists()
        assert max(self.delays) < LONGEST_DELAY_S


@pytest.fixture
def site(request):
    """The site on a cluster of its own. A parameter gives more lines for slurm.conf."""
    settings = SETTINGS + getattr(request, "param", "")
    with slurm_cluster(3, settings) as cluster, ExitStack() as stack:
        site = Site(cluster, stack)
        stack.callback(lambda: print(site.log.read_text()[-5000:]))
        yield site


def stream_of_jobs(site, stop):
    """Runs jobs of one and two nodes, with short gaps between them, until it is stopped."""
    dice = random.Random(1)
    while len(site.delays) < 4 or not stop.is_set():
        site.run_job(dice.randint(1, 3), f"--nodes={dice.randint(1, 2)}")
        time.sleep(dice.uniform(0, 6))


def test_a_policy_tests_every_node_between_jobs_and_returns_a_mended_one(site):
    policy = ["--rolling", site.home / "march.toml", "--quarantine"]
    site.start(FAULTY)
    plan = site.cluster.call(*site.coordinator(*policy, "--dry-run"))
    assert "Due now: 3 of 3 nodes" in plan
    assert site.json("runs") == []

    stop = Event()
    with ThreadPoolExecutor() as pool:
        jobs = pool.submit(stream_of_jobs, site, stop)
        try:
            site.start_coordinator(*policy)
            found = {"n01": "pass", "n02": "fail", "n03": "pass"}
            eventually("every node is tested", lambda: site.node_verdicts() == found, 300)
        finally:
            stop.set()
        jobs.result()
    site.check_that_jobs_were_left_in_peace()
    eventually("the bad node is out", lambda: site.cluster.states() == ["idle none", QUARANTINED, "idle none"])

    # A restart makes nothing due again.
    runs = len(site.json("runs"))
    site.start_coordinator(*policy)
    site.daemons["n02"].close()
    site.cluster.stop_slurmd("n02")
    eventually("Slurm has it down", lambda: "n02" in site.cluster.call("sinfo", "-hN", "--states=down"))
    assert [node["is_due"] for node in site.json("nodes", "--due")] == [False] * 3
    assert len(site.json("runs")) == runs

    site.cluster.start_slurmd("n02")
    site.boot("n02", SOUND)
    eventually("it is back", site.cluster.is_idle)
    assert site.json("runs")[0]["rolling"] == "restarted"
    site.run_job(1, "--nodelist=n02")
    site.fleetctl("report", "--fleet", "--require", site.home / "march.toml", "--max-age=1h")


def test_a_rolling_test_gives_way_to_a_job_and_to_an_operator(site):
    site.start(SOUND, "--rolling", site.home / "march.toml", "--rolling-duration=1h", "--rolling-nodes=n01")
    site.wait_for_load("n01")
    site.run_job(1, "--nodelist=n02")
    assert site.cluster.states()[0] == HELD
    site.run_job(2, "--nodes=3")
    site.check_that_jobs_were_left_in_peace()
    assert site.json("runs")[-1]["state"] == "cancelled"
    assert "gave way, because a pending job wants it" in " ".join(site.fleetctl("report", "1", status=14).split())

    site.wait_for_load("n01")
    site.fleetctl("burn-in", "--nodes", "n01", *BRIEFLY)


def test_a_policy_that_insists_waits_for_the_running_job_and_keeps_the_next_off(site):
    site.start(SOUND)
    running = site.submit(600, "--nodelist=n01")
    eventually("the job runs", (site.home / f"started-{running}").exists)
    waiting = site.submit(1, "--nodelist=n01")
    site.start_coordinator("--rolling", site.home / "march.toml", "--rolling-nodes=n01", "--rolling-insist=1s")
    eventually("the node is being emptied", lambda: site.cluster.states()[0].startswith("draining fleetctl hold"))
    site.cluster.call("scancel", running)
    eventually("the next job starts", (site.home / f"started-{waiting}").exists)
    assert site.node_verdicts()["n01"] == "pass"
    assert not (site.home / "clashes").exists()


def test_when_idle_waits_for_a_busy_node_and_starts_again_after_giving_way(site):
    site.start(SOUND)
    job = site.submit(600, "--nodelist=n02")
    eventually("the job runs", (site.home / f"started-{job}").exists)
    burn_in = ["burn-in", "--devices=gpu", "--tests=march", "--when-idle"]
    said = site.fleetctl(*burn_in, "--nodes=n02", "--max-wait=1s", status=14)
    assert "until --max-wait ran out" in " ".join(said.split())

    site.fleetctl(*burn_in, "--nodes=n0[1-2]", "--duration=12s", "--detach")
    site.wait_for_load("n01")
    site.cluster.call("scancel", job)
    site.run_job(1, "--nodelist=n01")
    said = site.fleetctl("watch", "-o", site.home / "report.json")
    assert "n01: giving way, because a pending job wants it" in said
    assert list(verdicts(site.home / "report.json").values()) == ["pass"] * 4
    site.check_that_jobs_were_left_in_peace()


def test_a_node_that_goes_down_under_a_hold_is_left_down_for_slurms_own_reason(site):
    site.start(SOUND)
    site.fleetctl("burn-in", "--nodes=n03", "--devices=gpu", "--tests=march", "--duration=1h", "--detach")
    site.wait_for_load("n03")
    site.cluster.stop_slurmd("n03")
    eventually("Slurm has it down", lambda: "n03" in site.cluster.call("sinfo", "-hN", "--states=down"))
    site.fleetctl("cancel", "latest", status=None)
    eventually("the hold is over", lambda: site.cluster.states()[2] == "down Not responding")


POWER_SAVING = """
SuspendProgram=/bin/true
ResumeProgram=/bin/true
SuspendTime=20
SlurmctldParameters=idle_on_node_suspend"""


@pytest.mark.parametrize("site", [POWER_SAVING], ids=["power-saving"], indirect=True)
def test_a_held_node_that_power_saving_takes_is_blamed_on_no_one(site):
    site.start(SOUND)
    said = site.fleetctl("burn-in", "--nodes=n01", "--devices=gpu", "--tests=march", "--duration=1h", status=14)
    assert "SuspendExcStates=drain" in said


def test_a_run_waits_for_a_controller_that_is_restarting(site):
    site.start(SOUND)
    site.cluster.stop_slurmctld()
    site.fleetctl("burn-in", "--nodes=n01", *BRIEFLY, "--detach")
    eventually("Slurm was missed", lambda: "WARN" in site.log.read_text().partition(" started ")[2])
    site.cluster.start_slurmctld()
    site.fleetctl("watch")
