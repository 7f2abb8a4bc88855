"""The life of one node's cards, on a coordinator with TLS: they are tested, drift, are swapped and are claimed.

The tests share that node, and each goes on from where the one before left it.
"""

import json
import queue
import shutil
import ssl
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect, sync_playwright

from support import BRIEFLY, FLEETCTL, GPU_SIM, ROOT, eventually, free_port, run, service, verdicts
from test_pages import picture

# Too little to be a straggler beside one peer.
SLOWER = '[[fault]]\non = "n01/gpu1"\nkind = "slow"\nspeed = 0.91\n'
STUCK_BIT = '[[fault]]\non = "{}"\nkind = "stuck-bit"\nat = 0.5\nbit = 3\nvalue = 1\n'
DRIFTED = {"n01/gpu0": "pass", "n01/gpu1": "suspect slower-than-before"}


class Hook(BaseHTTPRequestHandler):
    """Answers as Teams' Workflows hook does, and keeps each body."""

    def do_POST(self):
        self.server.bodies.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(202)
        self.end_headers()

    def log_message(self, *_):
        pass


class Site:
    def __init__(self, folder, stack):
        self.folder = folder
        self.stack = stack
        self.agents = {}
        self.hook = stack.enter_context(HTTPServer(("127.0.0.1", 0), Hook))
        self.hook.bodies = queue.Queue()
        threading.Thread(target=self.hook.serve_forever, daemon=True).start()
        stack.callback(self.hook.shutdown)
        port = free_port()
        self.url = f"https://localhost:{port}"
        self.socket = f"unix:{folder}/store/socket"
        self.options = ["--data-dir", folder / "store", "--listen", f"127.0.0.1:{free_port()}"]
        self.options += ["--web", f"0.0.0.0:{port}", "--webhook", f"http://127.0.0.1:{self.hook.server_port}/#teams"]
        self.coordinator = stack.enter_context(ExitStack())
        self.restart()
        self.token = self.json("token", "--role", "viewer", "--name", "ann")["token"]

    def restart(self, *options):
        self.coordinator.close()
        self.coordinator.enter_context(service(self.folder / "log", FLEETCTL, "coordinator", *self.options, *options))
        eventually("it answers", lambda: self.fleetctl("nodes", "--format", "json", status=None).startswith("["))

    def fleetctl(self, verb, *words, status=0):
        return run(FLEETCTL, verb, "--coordinator", self.socket, *words, status=status)

    def json(self, verb, *words, status=0):
        return json.JSONDecoder().raw_decode(self.fleetctl(verb, *words, "--format", "json", status=status))[0]

    def online(self):
        return {node["name"] for node in self.json("nodes") if node["online"]}

    def switch_off(self, node):
        if node in self.agents:
            self.agents.pop(node).close()
            eventually("it has left", lambda: node not in self.online())

    def boot(self, node, seed, cards=2, faults=""):
        """Starts a node. The seed decides the UUIDs of its cards."""
        self.switch_off(node)
        fleet = self.folder / f"{node}.toml"
        fleet.write_text(f'seed = {seed}\n[[node]]\nnames = "{node}"\ngpus = {["TITAN Xp"] * cards}\n{faults}')
        agent = [GPU_SIM, "exec", fleet, node, "--", FLEETCTL, "agent", "--coordinator", self.socket]
        self.agents[node] = self.stack.enter_context(ExitStack())
        self.agents[node].enter_context(service(self.folder / "log", *agent))
        eventually("it has joined", lambda: node in self.online())

    def verdicts(self, verb, *words, status):
        report = self.folder / "report.json"
        self.fleetctl(verb, *words, f"--output={report}", status=status)
        return verdicts(report)

    def burn_in(self, node, status=0):
        return self.verdicts("burn-in", "--nodes", node, *BRIEFLY, status=status)

    def told(self, words):
        """Waits for the card in Teams that has these words, and gives all its text."""
        while True:
            body = self.hook.bodies.get(timeout=90)
            assert body["type"] == "message"
            blocks = body["attachments"][0]["content"]["body"]
            text = "\n".join(block["inlines"][0]["text"] for block in blocks)
            if words in text:
                return text

    def get(self, route):
        # Python checks certificates as strictly as this by default from 3.13 on.
        tls = ssl.create_default_context(cafile=self.folder / "store/ca.pem")
        tls.verify_flags |= ssl.VERIFY_X509_STRICT
        request = Request(self.url + route, headers={"Authorization": f"Bearer {self.token}"})
        with urlopen(request, context=tls) as answer:
            return json.load(answer)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Its node has had five sound runs, and then three in which gpu1 was slower."""
    with ExitStack() as stack:
        site = Site(tmp_path_factory.mktemp("trends"), stack)
        site.boot("n01", seed=1)
        for _ in range(5):
            site.burn_in("n01")
        site.boot("n01", seed=1, faults=SLOWER)
        for _ in range(2):
            site.burn_in("n01")
        assert site.burn_in("n01", status=10) == DRIFTED
        yield site


def test_a_card_that_drifts_is_suspect_in_the_fleet_and_in_teams(site):
    assert site.verdicts("report", "--fleet", status=10) == DRIFTED
    assert "9% slower than it used to be" in site.told("n01/gpu1: slower-than-before")
    assert "DRIFTED" in site.fleetctl("history", "n01/gpu1")
    assert "n01/gpu1: DRIFTED" in site.fleetctl("history", "n01")


def test_the_python_example_reads_it_over_tls_with_a_viewers_token(site):
    example = [sys.executable, ROOT / "examples/python/unwell_cards.py", site.url, site.folder / "store/ca.pem"]
    lines = run(*example, env={"FLEETCTL_VIEWER_TOKEN": site.token}).splitlines()
    assert lines[0] == "n01/gpu1 suspect slower-than-before"
    assert len(lines) == 6
    assert "give a token" in run(*example, env={"FLEETCTL_VIEWER_TOKEN": "wrong"}, status=1)


def test_each_page_has_the_json_that_its_command_prints(site):
    for route, command in [
        ("/api/runs", ["runs"]),
        ("/api/runs/1", ["report", "1"]),
        ("/api/cards/n01/gpu1", ["history", "n01/gpu1"]),
        ("/api/nodes/n01", ["history", "n01"]),
        ("/api/slots/n01/gpu1", ["history", "--slot", "n01/gpu1"]),
    ]:
        assert site.get(route) == site.json(*command), route
    assert [node["name"] for node in site.get("/api/nodes?nodes=n01")] == ["n01"]


def test_the_pages_chart_the_drift(site):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(ignore_https_errors=True, http_credentials={"username": "", "password": site.token})
        page.goto(f"{site.url}/nodes")
        page.click("text=n01")
        picture(page, "trends-node")
        memory = page.locator("figure", has_text="Memory, GB/s")
        expect(memory.locator("path.line")).to_have_count(2)
        page.locator("#slots tbody tr").last.get_by_text("GPU-").click()
        picture(page, "trends-card")
        expect(memory.locator("circle")).to_have_count(8)
        expect(memory.locator("circle.off")).to_have_count(3)
        assert memory.locator("circle").last.bounding_box()["y"] > memory.locator("path.median").bounding_box()["y"]
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_only_a_like_test_or_a_new_baseline_clears_it_and_the_record_outlasts_its_runs(site):
    site.fleetctl("burn-in", "--nodes", "n01", "--only", "n01/gpu1", *BRIEFLY)
    assert site.verdicts("report", "--fleet", status=10) == DRIFTED
    site.boot("n01", seed=1)
    site.fleetctl("burn-in", "--retest", "8", "--only", "n01/gpu1")
    site.fleetctl("report", "--fleet")

    site.fleetctl("ack", "n01/gpu1", "--new-baseline", "--reason", "new paste")
    site.restart()
    assert site.verdicts("report", "8", status=10) == DRIFTED
    site.restart("--keep-runs", "1s")
    eventually("the old runs are dropped", lambda: len(site.json("runs")) == 1)
    history = site.json("history", "n01/gpu1")
    assert [measured["run"] for measured in history["measurements"]] == list(range(1, 11))
    assert history["events"][-1]["kind"] == "new-baseline"
    assert "learnt anew, from the runs after 10" in site.fleetctl("history", "n01/gpu1")


def test_a_slot_that_kills_its_cards_is_seen_and_each_swap_is_told(site):
    first = site.json("history", "n01/gpu1")["uuid"]
    site.boot("n01", seed=2, faults=STUCK_BIT.format("n01/gpu1"))
    assert first in site.told("card-replaced")
    site.burn_in("n01", status=10)
    site.boot("n01", seed=2, cards=1)
    site.told("card-removed")

    (slot,) = site.json("history", "--slot", "n01/gpu1")["slots"]
    assert slot["repeat_offender"]
    assert [stay["faults"] for stay in slot["cards"]] == [["slower-than-before"], ["memory-stuck-bit"]]
    assert [stay["fate"] for stay in slot["cards"]] == ["removed", "removed"]
    assert site.json("history", first)["events"][-1]["kind"] == "removed"


def test_a_claim_to_another_nodes_card_leaves_its_record_alone_and_a_move_does_not(site):
    before = site.json("history", "n01/gpu0")
    site.boot("n02", seed=2, cards=1, faults=STUCK_BIT.format("n02/gpu0"))
    site.told("uuid-disputed")
    site.burn_in("n02", status=10)
    assert site.json("history", before["uuid"]) == before
    fleet = site.verdicts("report", "--fleet", status=10)
    assert (fleet["n01/gpu0"], fleet["n02/gpu0"]) == ("pass", "fail memory-stuck-bit")

    site.switch_off("n01")
    site.boot("n03", seed=2, cards=1)
    moved = site.json("history", before["uuid"])
    assert (moved["device"], moved["measurements"]) == ("n03/gpu0", before["measurements"])
