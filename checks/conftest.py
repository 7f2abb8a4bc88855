"""One simulated fleet, tested once, and the reports that are made from it."""

import copy
import json
import random
import uuid
from contextlib import ExitStack
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from support import FLEETCTL, GPU_SIM, ROOT, eventually, free_port, run, service

EXTENSIONS = ["json", "jsonl", "html", "csv", "md", "xml", "prom", "ocp"]
# Text that would break out of a formula, an attribute, a script, XML, Markdown or a terminal.
HOSTILE = "=1+1\" '><img src=//x.invalid/a onerror=alert(1)></script>]]>\\\n\r# x | `y` [a](b) @all\x1b[2J\x00\uffff"
# The keys whose values come from a fixed list, so that no one can choose their text.
ENUM_KEYS = {"kind", "cause", "verdict", "role", "confidence", "action", "component", "outcome"}


def outputs(stem):
    """The options that write a report in every format, as STEM.EXTENSION."""
    return [f"--output={stem}.{extension}" for extension in EXTENSIONS]


def converted(folder, name, report):
    """Writes a JSON report whose cause is the hardware in every format, as NAME.EXTENSION."""
    source = folder / f"{name}-source.json"
    source.write_text(json.dumps(report))
    run(FLEETCTL, "report", "--from", source, *outputs(folder / name), status=10)


def poisoned(value, key=""):
    """A copy of a report with HOSTILE before every text that a node, a log or a user can choose."""
    if isinstance(value, dict):
        return {name: poisoned(item, name) for name, item in value.items() if name != "scope"}
    if isinstance(value, list):
        return [poisoned(item, key) for item in value]
    return HOSTILE + value if isinstance(value, str) and key not in ENUM_KEYS else value


def grown(report, nodes, bad_every):
    """A report of that many nodes, whose cards are copies. Their figures are shaken, to compress as real ones do."""
    dice = random.Random(1)

    def shaken(value):
        if isinstance(value, dict):
            return {name: shaken(item) for name, item in value.items()}
        if isinstance(value, list):
            return [shaken(item) for item in value]
        if type(value) is float:
            return round(value * dice.uniform(0.97, 1.03), 3)
        return round(value * dice.uniform(0.97, 1.03)) if type(value) is int else value

    sound = next(device for device in report["devices"] if device["verdict"] == "pass")
    bad = next(device for device in report["devices"] if device["verdict"] == "fail")
    fleet = {**report, "nodes": [], "devices": [], "findings": [], "links": []}
    for number in range(nodes):
        name = f"gpu{number:04}"
        is_bad = number % bad_every == 7
        node = {"name": name, "verdict": "fail" if is_bad else "pass", "labels": {"rack": f"r{number // 16}"}}
        fleet["nodes"].append({**report["nodes"][0], **node})
        for index in range(8):
            card = shaken(bad if is_bad and index == 3 else sound)
            card.update(id=f"{name}/gpu{index}", node=name, uuid=f"GPU-{uuid.UUID(int=dice.getrandbits(128))}")
            card["telemetry"]["series"] = shaken({
                "seconds": [23.0 * step for step in range(1, 41)], "errors_at": [400.0] * len(card["errors"][:1]),
                "temperature_c": [72] * 40, "power_w": [240] * 40, "sm_clock_mhz": [1700] * 40,
            })  # fmt: skip
            fleet["devices"].append(card)
        if is_bad:
            finding = copy.deepcopy(report["findings"][0])
            step = finding["next_step"].replace(bad["node"], name)
            fleet["findings"].append({**finding, "devices": [f"{name}/gpu3"], "next_step": step})
    fleet["scope"] = {**report["scope"], "hostlist": f"gpu[0000-{nodes - 1:04}]"}
    fleet["exclude"] = ",".join(node["name"] for node in fleet["nodes"] if node["verdict"] == "fail")
    return fleet


def month_of_jobs():
    """A table of 30 days, in which n3 fails from day 20 on, n5 fails until day 10, and day 15 has an outage."""
    dice = random.Random(1)
    rows = ["job,user,node,gpus,start,end,outcome"]

    def add(node, day, fails):
        end = datetime(2026, 3, 1) + timedelta(days=day)
        start = end - timedelta(minutes=dice.randrange(20, 90))
        user = dice.randrange(30)
        rows.append(f"j{user},u{user},n{node},1,{start:%FT%T},{end:%FT%T},{'fail' if fails else 'pass'}")

    for _ in range(4000):
        node = dice.randrange(12)
        day = dice.uniform(0, 30)
        is_faulty = (node == 3 and day > 20) or (node == 5 and day < 10)
        add(node, day, dice.random() < (0.9 if is_faulty else 0.04))
    for _ in range(120):
        add(dice.randrange(12), dice.uniform(15, 15.03), True)
    return "\n".join(rows) + "\n"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A coordinator with its pages, whose run 1 was of a sound node and run 2 of all."""
    folder = tmp_path_factory.mktemp("site")
    port = free_port()
    address = f"unix:{folder}/socket"
    log = folder / "log"

    def fleetctl(verb, *words, status=0):
        return run(FLEETCTL, verb, "--coordinator", address, *words, status=status)

    with ExitStack() as stack:
        listening = ["--listen", address, "--web", f"127.0.0.1:{port}"]
        stack.enter_context(service(log, FLEETCTL, "coordinator", "--data-dir", folder / "store", *listening))
        for name, rack in [("n01", "r1"), ("n02", "r1"), ("n03", "r2")]:
            agent = [FLEETCTL, "agent", "--coordinator", address, "--label", f"rack={rack}"]
            stack.enter_context(service(log, GPU_SIM, "exec", ROOT / "checks/faulty.toml", name, "--", *agent))
        eventually("the agents have joined", lambda: log.read_text().count(" joined node=") >= 3)
        burn_in = ["--devices", "gpu", "--duration", "6s"]
        fleetctl("burn-in", "--nodes", "n01", *burn_in, *outputs(folder / "sound"))
        fleetctl("burn-in", "--nodes", "all", *burn_in, *outputs(folder / "faulty"), status=10)
        fleetctl("report", "--fleet", *outputs(folder / "latest"), status=10)
        yield SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{port}", fleetctl=fleetctl)


@pytest.fixture(scope="session")
def reports(site):
    """The folder of NAME.EXTENSION, for each kind of report."""
    folder = site.folder
    rows = [f"train,n{run % 9},0,{'fail' if run % 9 == 4 and run % 4 else 'pass'}\n" for run in range(600)]
    run(
        FLEETCTL,
        "analyze",
        "-",
        *outputs(folder / "analyze"),
        stdin="job,node,gpu,outcome\n" + "".join(rows),
        status=10,
    )
    line = "NVRM: Xid (PCI:0000:3b:00): 79, <b>GPU has fallen off the bus.\n"
    run(FLEETCTL, "triage", *outputs(folder / "triage"), stdin=line, status=10)
    faulty = json.loads((folder / "faulty.json").read_text())
    analysis = json.loads((folder / "analyze.json").read_text())
    converted(folder, "hostile", poisoned({**faulty, "rates": analysis["rates"]}))
    run(FLEETCTL, "analyze", "-", *outputs(folder / "month"), stdin=month_of_jobs(), status=10)
    month = json.loads((folder / "month.json").read_text())
    month["analysis"]["watch_list"] = [{"node": "n7", "devices": [], "reason": "Why.", "burn_in": "fleetctl burn-in"}]
    converted(folder, "watched", month)
    hostile_month = poisoned(month)
    # A timeline with no start is not drawn, and its names would go untested.
    hostile_month["analysis"]["timeline"]["start"] = month["analysis"]["timeline"]["start"]
    converted(folder, "hostile-month", hostile_month)
    return folder
