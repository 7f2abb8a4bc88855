"""Real Slurm daemons on loopback, with two nodes whose cards are simulated."""

import json
import re
import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from slurm_cluster import script, slurm_cluster
from support import (
    BRIEFLY,
    FLEETCTL,
    FOUND,
    GPU_SIM,
    ROOT,
    TWO_NODES,
    eventually,
    mended,
    processes,
    service,
    verdicts,
)

SETTINGS = """
PrologSlurmctld={folder}/epilog
EpilogSlurmctld={folder}/epilog
SrunPortRange=61000-61999
"""

# The epilog delivers a job's outcome in the background, perhaps when the next test has begun. So the
# file `current` names the running test's folder and its first job, and earlier jobs are dropped.
WRAPPER = """. {folder}/current
[ "$1" != epilog ] || [ "$SLURM_JOB_ID" -ge "$first_job" ] || exit 0
export SLURM_CONF={folder}/slurm.conf TMPDIR={folder}
FLEETCTL_COORDINATOR=unix:$home/socket FLEETCTL_STATE_DIR=$home/$SLURMD_NODENAME exec {fleetctl} "$@"
"""


def write_scripts(folder):
    # The scripts look for fleetctl beside themselves, and this one stands in for a config file.
    script(folder / "fleetctl", WRAPPER.format(folder=folder, fleetctl=FLEETCTL))
    on_node = f'{GPU_SIM} exec {TWO_NODES} "$SLURMD_NODENAME" -- {FLEETCTL} "$@"'
    script(folder / "on-node", f'echo "$@" > {folder}/last-arguments; exec {on_node}')
    for name in ("epilog", "health-check"):
        shutil.copy(ROOT / "deploy/slurm" / name, folder)


@pytest.fixture(scope="module")
def cluster():
    """A Slurm cluster of the nodes n01 and n02."""
    with slurm_cluster(2, SETTINGS, write_scripts) as started:
        yield started


@pytest.fixture
def slurm(cluster):
    """The cluster with no jobs and idle nodes, and a `home` for this test's own store, socket and agents."""
    cluster.clear()
    home = Path(tempfile.mkdtemp(dir=cluster.folder))
    (first_job,) = re.findall(r"NEXT_JOB_ID += (\d+)", cluster.call("scontrol", "show", "config"))
    (home / "current").write_text(f"home={home} first_job={first_job}\n")
    (home / "current").replace(cluster.folder / "current")
    cluster.home = home
    return cluster


@contextmanager
def fleet(slurm, description, *options):
    """Runs a coordinator with these options and the agents of a fleet file, and yields a way to run fleetctl."""
    log = slurm.home / "fleet.log"
    address = f"unix:{slurm.home}/socket"
    eventually("the nodes have no job", lambda: not slurm.call("squeue", "-h"))
    with ExitStack() as stack:
        coordinator = ["coordinator", "--listen", address, "--data-dir", slurm.home / "store", "--scheduler", "slurm"]
        of_coordinator = stack.enter_context(ExitStack())

        def start_coordinator():
            of_coordinator.close()
            log.write_text("")
            of_coordinator.enter_context(service(log, FLEETCTL, *coordinator, *options, env=slurm.env))

        def wait_for_agents():
            eventually("the agents have joined", lambda: log.read_text().count(" joined node=") >= 2)

        def restart_coordinator():
            start_coordinator()
            wait_for_agents()

        def fleetctl(*words, status=0):
            return slurm.call(slurm.folder / "fleetctl", *words, status=status)

        start_coordinator()
        for name in ("n01", "n02"):
            agent = [FLEETCTL, "agent", "--coordinator", address, "--state-dir", slurm.home / name]
            stack.enter_context(service(log, GPU_SIM, "exec", description, name, "--", *agent, env=slurm.env))
        wait_for_agents()
        fleetctl.restart_coordinator = restart_coordinator
        yield fleetctl


def test_in_an_allocation_all_is_its_nodes_with_no_standing_service(slurm):
    report = slurm.folder / "allocation.json"
    burn_in = [
        FLEETCTL,
        "burn-in",
        "--nodes",
        "all",
        *BRIEFLY,
        "--remote-binary",
        slurm.folder / "on-node",
        "-o",
        report,
    ]
    slurm.call("salloc", "--nodes=2", "--gres=gpu:2", *burn_in, status=10)
    assert verdicts(report) == FOUND
    slurm.call("salloc", "--nodelist=n01", "--gres=gpu:2", *burn_in)
    assert list(verdicts(report)) == ["n01/gpu0", "n01/gpu1"]
    assert "was given no GPU" in " ".join(slurm.call("salloc", "--nodelist=n01", *burn_in, status=13).split())
    assert re.search(r"--port 61\d{3} ", (slurm.folder / "last-arguments").read_text())


def reproduce_in_allocation(slurm, request, *options, status=14):
    """Runs `reproduce` in an allocation of both nodes, with a job that never fails, and returns its report."""
    report = slurm.home / "report.json"
    reproduce = [FLEETCTL, "reproduce", "--nodes=all", "--max-trials=8", *options, "-o", report, "--", "true"]
    slurm.call("salloc", "--nodes=2", *request.split(), *reproduce, status=status)
    return json.loads(report.read_text())


def burn_in_in_allocation(slurm, request, *options, status=0):
    """Runs a burn-in in an allocation of both nodes, and returns all that was printed."""
    burn_in = [FLEETCTL, "burn-in", "--nodes=all", *BRIEFLY, "--remote-binary", slurm.folder / "on-node", *options]
    return slurm.call("salloc", "--nodes=2", *request.split(), *burn_in, status=status)


def test_a_job_that_asks_for_a_card_a_task_has_all_its_cards_tested(slurm):
    report = slurm.home / "report.json"
    burn_in_in_allocation(slurm, "--ntasks-per-node=2 --gpus-per-task=1", "-o", report, status=10)
    assert verdicts(report) == FOUND


@pytest.mark.parametrize(
    ("asked", "cards"),
    [
        ("--gpus=4", 4),
        ("--gpus=4 --ntasks-per-gpu=1", 4),
        ("--gpus=4 --cpus-per-gpu=1", 4),
        ("--gpus-per-node=2", 4),
        ("--exclusive", 4),
        ("--gpus=3", 3),
        ("--ntasks=3 --gpus-per-task=1", 3),
    ],
)
def test_the_agents_see_every_card_however_the_job_asked_for_it(slurm, asked, cards):
    assert f"Burn-in of 2 nodes (n[01-02]): {cards} GPUs." in burn_in_in_allocation(slurm, asked, "--dry-run")


def test_reproduce_gets_every_card_too(slurm):
    report = reproduce_in_allocation(slurm, "--gpus=4 --ntasks-per-gpu=1", "--remote-binary", slurm.folder / "on-node")
    assert {device for trial in report["trials"] for device in trial["devices"]} == set(FOUND)


def test_a_run_that_sees_fewer_cards_than_were_allocated_does_not_pass(slurm):
    # As a site's task prolog might, this hides a card. It is the bad one, since CUDA counts backwards here.
    narrowed = slurm.home / "narrowed"
    script(narrowed, f'CUDA_VISIBLE_DEVICES=0 exec {slurm.folder}/on-node "$@"')
    report = slurm.home / "report.json"
    burn_in = [FLEETCTL, "burn-in", "--nodes=all", *BRIEFLY, "-o", report, "--remote-binary", narrowed]

    def unseen(findings):
        return [finding["nodes"] for finding in findings if finding["code"] == "allocated-card-unseen"]

    slurm.call("salloc", "--nodes=2", "--gres=gpu:2", *burn_in, status=14)
    assert verdicts(report) == {"n01/gpu1": "pass", "n02/gpu1": "pass"}
    assert unseen(json.loads(report.read_text())["findings"]) == [["n01"], ["n02"]]
    assert len(unseen(reproduce_in_allocation(slurm, "--gres=gpu:2", "--remote-binary", narrowed)["findings"])) == 2
    # A job of one node needs no temporary agent.
    slurm.call("srun", "-wn02", "--gres=gpu:2", narrowed, *burn_in[1:-2], status=14)
    assert unseen(json.loads(report.read_text())["findings"]) == [["n02"]]


def test_the_prolog_stops_only_the_job_that_was_given_the_bad_card(tmp_path):
    # Slurm hands out the lowest free card, so the second job on n01 gets the bad one.
    description = tmp_path / "fleet.toml"
    description.write_text(TWO_NODES.read_text().replace("n02/gpu0", "n01/gpu1"))
    said = tmp_path / "said"

    def write_prolog(folder):
        shutil.copy(ROOT / "deploy/slurm/prolog", folder)
        check = f'{FLEETCTL} "$@" --tests march --duration 5m'
        script(folder / "fleetctl", f'exec {GPU_SIM} exec {description} "$SLURMD_NODENAME" -- {check}')
        script(folder / "logger", f"cat >> {said}")

    # Where Slurm hands out memory too, one job would take all that this node has.
    settings = "Prolog={folder}/prolog\nPrologFlags=Alloc\nBatchStartTimeout=300\nSelectTypeParameters=CR_Core"
    with slurm_cluster(1, settings, write_prolog) as slurm:

        def submit(name):
            job = f"--wrap=touch {tmp_path}/{name}; sleep 300"
            return slurm.call("sbatch", "--parsable", "-o/dev/null", "--gres=gpu:1", job).strip()

        def state_of(job):
            return slurm.call("squeue", "-h", "-o%T", "-j", job).strip()

        first = submit("first")
        eventually("the job on the sound card runs", (tmp_path / "first").exists)
        second = submit("second")
        reason = f"fleetctl check: gpu1 memory-stuck-bit, before job {second}"
        eventually("the node is drained", lambda: slurm.states() == [f"draining {reason}"])
        eventually("the job is requeued", lambda: "Restarts=1" in slurm.call("scontrol", "show", "job", second))
        eventually("the job waits", lambda: state_of(second) == "PENDING")
        assert slurm.states() == [f"draining {reason}"]
        assert state_of(first) == "RUNNING"
        assert not (tmp_path / "second").exists()
        tested = re.findall(r"^job (\d+): (n01/gpu\d) (\w+)", said.read_text(), re.MULTILINE)
        assert tested == [(first, "n01/gpu0", "passed"), (second, "n01/gpu1", "failed")]


def test_load_runs_only_on_a_node_that_it_holds(slurm, tmp_path):
    report = tmp_path / "report.json"
    burn_in = ["burn-in", "--nodes", "all", *BRIEFLY, "-o", report]
    with fleet(slurm, mended(tmp_path)) as fleetctl:
        job = slurm.call("sbatch", "--parsable", "-o/dev/null", "-wn01", "--gres=gpu:1", "--wrap=sleep 300").strip()
        slurm.call("scontrol", "update", "NodeName=n02", "State=DRAIN", "Reason=new fans")
        eventually("the job runs", lambda: slurm.call("squeue", "-ht", "R"))
        said = " ".join(fleetctl(*burn_in, status=14).split())
        assert set(verdicts(report).values()) == {"untested busy"}
        assert f"given the node to job {job}" in said and "someone else has drained the node: new fans" in said
        fleetctl(*burn_in, "--on-drained", status=14)
        assert (verdicts(report)["n02/gpu0"], slurm.states()[1]) == ("pass", "drained new fans")
        slurm.call("scancel", job)
        slurm.call("scontrol", "update", "NodeName=n02", "State=UNDRAIN")
        eventually("the nodes are idle", lambda: slurm.states() == ["idle none"] * 2)

        slurm.call("salloc", "-wn02", "--gres=gpu:2", slurm.folder / "fleetctl", *burn_in)
        assert verdicts(report) == {"n02/gpu0": "pass", "n02/gpu1": "pass"}
        eventually("the nodes are idle", lambda: slurm.states() == ["idle none"] * 2)

        fleetctl("burn-in", "--nodes", "n01", "--devices", "gpu", "--duration", "10m", "--detach")
        eventually("a card is loaded", lambda: processes("worker n01/gpu", slurm.folder))
        held = ["drained fleetctl hold: under test", "idle none"]
        assert slurm.states() == held
        fleetctl.restart_coordinator()
        # It looks at Slurm every 2 s, and would give up a hold that it had forgotten.
        for _ in range(12):
            assert slurm.states() == held
            time.sleep(0.5)
        slurm.call("scontrol", "update", "NodeName=n01", "State=RESUME")
        assert "someone gave the node back" in fleetctl("watch", status=14)


def test_quarantine_takes_out_a_confirmed_failure_and_returns_it_after_a_retest(slurm, tmp_path):
    quarantine = ["quarantine", "--scheduler", "slurm"]
    out = "drained fleetctl quarantine: "
    with fleet(slurm, TWO_NODES) as fleetctl:
        fleetctl("burn-in", "--nodes", "all", *BRIEFLY, status=10)
        eventually("the holds are over", lambda: slurm.states() == ["idle none"] * 2)
        assert "1 of 2 nodes would be out" in fleetctl(*quarantine, "--max-quarantined=0", status=14)
        assert "Would take out n02: gpu0 memory-stuck-bit" in fleetctl(*quarantine, "--max-quarantined=50", "--dry-run")
        assert slurm.states() == ["idle none"] * 2

        def check(name, most=50):
            settings = [f"SLURMD_NODENAME={name}", "FLEETCTL_SPREAD=1", f"FLEETCTL_MAX_QUARANTINED={most}"]
            slurm.call("env", *settings, slurm.folder / "health-check")

        def is_out_after_checks():
            check("n01")
            check("n02")
            return slurm.states()[1].startswith(out)

        eventually("the health check drains", is_out_after_checks)
        assert slurm.states()[0] == "idle none"
        fleetctl("ack", "n02", "--reason=known", "--until=1d")
        health = ["env", "SLURMD_NODENAME=n02", slurm.folder / "fleetctl", "health"]
        eventually("it is silenced", lambda: "silenced" in slurm.call(*health, status=None))
        check("n02")
        assert slurm.states()[1].startswith(out)
        fleetctl("ack", "n02", "--undo")
        eventually("it is open", lambda: "CRITICAL" in slurm.call(*health, status=None))
        slurm.call("scontrol", "update", "NodeName=n02", "State=UNDRAIN")
        check("n02", most=49)
        assert slurm.states()[1].endswith("none")
        slurm.call("scontrol", "update", "NodeName=n02", "State=DRAIN", "Reason=mine now")
        check("n02")
        assert "Left alone n02" in fleetctl(*quarantine, "--max-quarantined=50")
        assert slurm.states()[1] == "drained mine now"
        slurm.call("scontrol", "update", "NodeName=n02", "State=UNDRAIN")
    with fleet(slurm, mended(tmp_path), "--quarantine", "--max-quarantined=50") as fleetctl:
        eventually("it is out", lambda: slurm.states() == ["idle none", f"{out}gpu0 memory-stuck-bit"])
        fleetctl("burn-in", "--nodes", "n02", *BRIEFLY)
        eventually("it is back", lambda: slurm.states() == ["idle none"] * 2)
        # The node is given back first, and that is audited afterwards.
        eventually("it is audited", lambda: "end-quarantine" in fleetctl("audit"))


def test_the_health_check_returns_a_node_that_was_switched_off_for_its_repair(slurm, tmp_path):
    with fleet(slurm, mended(tmp_path)) as fleetctl:
        # A drained node that stops answering gets this state, once SlurmdTimeout has passed.
        for state in ("DOWN", "DRAIN"):
            slurm.call("scontrol", "update", "NodeName=n02", f"State={state}", "Reason=fleetctl quarantine: gpu0")

        def state_after_check():
            slurm.call("env", "SLURMD_NODENAME=n02", slurm.folder / "health-check")
            return re.findall(r"State=(\S+)", slurm.call("scontrol", "show", "node", "n02"))[0]

        assert state_after_check() == "DOWN+DRAIN"
        fleetctl("burn-in", "--nodes", "n02", *BRIEFLY)
        eventually("it is back", lambda: state_after_check() == "IDLE")


def test_the_epilog_stores_what_analyze_weighs(slurm, tmp_path):
    with fleet(slurm, mended(tmp_path)) as fleetctl:

        def rates():
            """For each job and each card: how many of its runs failed, and how many there were."""
            fleetctl("analyze", "-o", tmp_path / "report.json", status=None)
            found = json.loads((tmp_path / "report.json").read_text())["rates"]
            return {rate["value"]: (rate["failed"], rate["runs"]) for rate in found}

        for name, command in [("stopped", "scancel $SLURM_JOB_ID; sleep 60"), ("good", "true"), ("bad", "exit 3")]:
            slurm.call("sbatch", "-o/dev/null", "-wn01", "--gres=gpu:2", f"--job-name={name}", f"--wrap={command}")
        eventually("they are stored", lambda: {"good", "bad"} <= set(rates()), 40)
        found = rates()
        assert found["good"] == (0, 1)
        assert found["bad"] == (1, 1)
        assert "stopped" not in found
        failures_of_card, _ = found["n01/gpu1"]
        assert failures_of_card == 1


def test_the_epilog_stores_an_attempt_that_a_node_ended(slurm, tmp_path):
    def stored(name):
        """The outcomes of the jobs with this name, as protobuf."""
        with closing(sqlite3.connect(f"file:{slurm.home}/store/fleet.db?mode=ro", uri=True)) as store:
            return [outcome for (outcome,) in store.execute("SELECT outcome FROM outcomes") if name.encode() in outcome]

    def interrupt(name, *command):
        """Starts a job on both nodes, and returns its outcome once the command has requeued it."""
        job = slurm.call("sbatch", "--parsable", "-o/dev/null", "-N2", f"-J{name}", "--wrap=sleep 300").strip()
        eventually("the job runs", lambda: slurm.call("squeue", "-h", "-o%T %r", "-j", job).strip() == "RUNNING None")
        slurm.call("scontrol", *(word.format(job=job) for word in command))
        eventually("it is stored", lambda: stored(name), 40)
        slurm.call("scancel", job)
        (outcome,) = stored(name)
        return outcome

    # The field `start_unix_ms` with a time of this century, and then `ending` with ENDING_NODE_FAIL.
    node_fail = re.compile(rb"\x38[\x80-\xff]{5}[\x20-\x7f]\x40\x01")
    with fleet(slurm, mended(tmp_path)):
        assert not node_fail.search(interrupt("by-hand", "requeue", "{job}"))
        try:
            assert node_fail.search(interrupt("by-crash", "update", "NodeName=n02", "State=DOWN", "Reason=crash"))
        finally:
            slurm.call("scontrol", "update", "NodeName=n02", "State=RESUME", status=None)


# Every task waits here until all have started, so that no check depends on which came first.
MEET = 'touch here-$SLURM_PROCID; until [ "$(ls here-* | wc -l)" = $SLURM_NTASKS ]; do echo; sleep 0.1; done; '
TITLE = "Recorded by fleetctl"


def record(slurm, srun_options, record_options, job, status):
    """Runs a shell script under `srun fleetctl record` on both nodes, and returns all that was printed."""
    srun = ["srun", "-N2", f"--chdir={slurm.home}", *srun_options]
    places = [f"--record-dir={slurm.home}/recordings", f"--data-dir={slurm.home}/store", "--output=report.json"]
    command = [slurm.folder / "on-node", "record", *places, *record_options, "--", "sh", "-c", MEET + job]
    return " ".join(slurm.call(*srun, *command, status=status).split())


def recorded_rates(slurm):
    """For each value of each factor: how many of the recorded runs failed, and how many there were."""
    report = slurm.home / "rates.json"
    slurm.call(FLEETCTL, "analyze", f"--data-dir={slurm.home}/store", "-o", report, status=None)
    return {rate["value"]: (rate["failed"], rate["runs"]) for rate in json.loads(report.read_text())["rates"]}


def test_the_tasks_of_a_step_make_one_report_and_one_outcome(slurm):
    fails = "echo 'RuntimeError: CUDA error: an illegal memory access was encountered'; exit 3"
    job = f"if [ $SLURM_PROCID = 3 ]; then {fails}; fi"
    said = record(slurm, ["-n4", "--kill-on-bad-exit"], ["--name=train"], job, status=None)
    assert said.count(TITLE) == 1, said
    (finding,) = json.loads((slurm.home / "report.json").read_text())["findings"]
    assert (finding["code"], finding["nodes"], finding["ranks"]) == ("gpu-fault", ["n02"], [3])
    assert "fleetctl reproduce --suspect n02 --trial-nodes=2 -- sh -c" in finding["next_step"]
    rates = recorded_rates(slurm)
    assert rates["train"] == rates["n01"] == rates["n02"] == (1, 1)
    assert "gpu-fault" in slurm.call(FLEETCTL, "triage", slurm.home / "recordings", status=14)


def test_a_step_that_is_started_from_an_interactive_shell_is_still_one(slurm):
    # The shell of `srun --pty` has this variable, and passes it on.
    said = record(slurm, ["-n2", "--export=ALL,SLURM_PTY_PORT=1"], ["--name=train"], "exit 3", status=3)
    assert said.count(TITLE) == 1, said
    assert recorded_rates(slurm)["train"] == (1, 1)


def test_a_step_that_stalls_is_reported_once_and_ended_on_every_node(slurm):
    options = ["--name=train", "--stall=2s", "--end-on-stall"]
    said = record(slurm, ["-n2"], options, "exec sleep 600", status=143)
    assert said.count(TITLE) == said.count("so it is being ended") == 1, said
    report = json.loads((slurm.home / "report.json").read_text())
    assert report["cause"] == "undetermined"
    assert "--hang" in report["findings"][0]["next_step"]
    assert recorded_rates(slurm)["train"] == (1, 1)


def test_a_signal_that_slurm_sends_to_every_process_reaches_a_recorded_job_once(slurm):
    # A wakeup file gets a byte for every signal that is delivered.
    job = slurm.home / "job.py"
    job.write_text(
        "import os, signal, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: None)\n"
        "signal.set_wakeup_fd(os.open('signals', os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK))\n"
        "open('started', 'w').write(os.environ['SLURM_JOB_ID'] + '.' + os.environ['SLURM_STEP_ID'])\n"
        "time.sleep(300)\n"
    )
    started, signals = slurm.home / "started", slurm.home / "signals"
    places = [f"--record-dir={slurm.home}/recordings", f"--data-dir={slurm.home}/store"]
    srun = ["srun", f"--chdir={slurm.home}", FLEETCTL, "record", *places, "--", sys.executable, job]
    with service(slurm.home / "srun.log", *srun, env=slurm.env):
        eventually("the job runs", lambda: started.exists() and started.read_text())
        for sent in range(1, 6):
            slurm.call("scancel", "--signal=USR1", started.read_text())
            eventually("it has the signal", lambda sent=sent: signals.stat().st_size >= sent)
        time.sleep(0.5)
        assert signals.stat().st_size == 5
