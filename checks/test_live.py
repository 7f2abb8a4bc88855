"""triage --live on real Python processes, with the real py-spy and through a real sshd."""

import json
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import jsonschema
import pytest

from support import FLEETCTL, eventually, run
from test_ssh import lab, nothing_is_left  # noqa: F401 (pytest finds the fixture by its name)

RANKS = 3
STUCK_RANK = 1
SCRIPT = f"""
import os, threading

def wait():
    os.write(1, b"waiting\\n")
    os.read(0, 1)

def load_batch():
    wait()

def all_reduce():
    wait()

threading.Thread(target=threading.Event().wait, daemon=True).start()
if os.environ["RANK"] == "{STUCK_RANK}":
    load_batch()
else:
    all_reduce()
"""


def sleeps_in_read(rank):
    """Whether every thread sleeps. After its line, a rank has no other place to do so."""
    threads = Path(f"/proc/{rank.pid}/task").iterdir()
    return all("State:\tS" in (thread / "status").read_text() for thread in threads)


@pytest.fixture
def job(tmp_path):
    """The name of a job in which one rank waits for its data. Each rank must end as if nothing had looked at it."""
    (tmp_path / "train.py").write_text(SCRIPT)
    address = f"job-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        ranks = []
        for number in range(RANKS):
            env = {"RANK": str(number), "WORLD_SIZE": str(RANKS), "MASTER_ADDR": address, "MASTER_PORT": "29500"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            ranks.append(
                stack.enter_context(subprocess.Popen([sys.executable, tmp_path / "train.py"], env=env, **pipes))
            )
        for rank in ranks:
            assert rank.stdout.readline() == b"waiting\n"
        eventually("the ranks sleep", lambda: all(sleeps_in_read(rank) for rank in ranks))
        yield f"{address}:29500"
    assert [rank.returncode for rank in ranks] == [0] * RANKS


def look(job, folder, *options, env=None):
    """The report on a job that hangs."""
    (folder / "kmsg").touch()
    report = folder / "report.json"
    flags = ["--job", job, "--watch", "1s", "--kernel-log", folder / "kmsg", "-o", report]
    run(FLEETCTL, "triage", "--live", *flags, *options, env=env, status=14)
    return json.loads(report.read_text())


def test_py_spy_shows_the_rank_that_is_stuck_in_its_loader(job, tmp_path):
    report = look(job, tmp_path)
    finding = report["findings"][0]
    assert (finding["code"], finding["ranks"]) == ("rank-stands-apart", [STUCK_RANK])
    groups = report["live"]["jobs"][0]["groups"]
    stacks = [(group["ranks"], [frame["function"] for frame in group["frames"]]) for group in groups]
    assert stacks == [([1], ["wait", "load_batch", "<module>"]), ([0, 2], ["wait", "all_reduce", "<module>"])]
    jsonschema.validate(report, json.loads(run(FLEETCTL, "schema")))


def test_over_ssh_the_job_and_the_cards_are_seen_and_a_dark_host_is_named(lab, job, tmp_path):  # noqa: F811
    live = look(job, tmp_path, "--ssh", "n01,dark", env=lab.env)["live"]
    assert [(seen["nodes"], seen["processes"], seen["state"]) for seen in live["jobs"]] == [("n01", RANKS, "still")]
    cards = live["nodes"][0]["cards"]
    assert [card["id"] for card in cards] == ["n01/gpu0", "n01/gpu1"]
    assert all(card["temperature_c"] for card in cards)
    assert ("offline", "dark") in [(gap["code"], gap["nodes"]) for gap in live["gaps"]]
    nothing_is_left(lab)
