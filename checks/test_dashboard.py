"""A real Prometheus scrapes a coordinator, and answers each query of the dashboard. Grafana is not run."""

import json
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest

from support import ROOT, eventually, free_port, service

MONITORING = ROOT / "deploy/monitoring"
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
# This fleet has no tested port, no tensor cores and no dcgm-exporter.
NEEDS_MORE = ("fleetctl_port", 'test="tensor-fp16"}', "DCGM_")


@pytest.fixture(scope="module")
def query(site, tmp_path_factory):
    """Gives the series that a query finds, with the dashboard's variable set to n02."""
    folder = tmp_path_factory.mktemp("prometheus")
    address = f"127.0.0.1:{free_port()}"
    target = {"targets": [urllib.parse.urlsplit(site.url).netloc]}
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(MONITORING / "alerts.yml")],
        "scrape_configs": [{"job_name": "fleetctl", "static_configs": [target]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))

    def ask(expression):
        arguments = urllib.parse.urlencode({"query": expression.replace("$node", "n02")})
        with urllib.request.urlopen(f"http://{address}/api/v1/query?{arguments}") as answer:
            return json.load(answer)["data"]["result"]

    def has_scraped():
        # It refuses connections, and then queries, until it has started.
        with suppress(OSError):
            return ask("up == 1")

    files = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with service(folder / "log", "prometheus", *files, f"--web.listen-address={address}"):
        eventually("Prometheus has scraped the coordinator", has_scraped)
        yield ask


def panel_called(title):
    return next(panel for panel in PANELS if panel["title"].startswith(title))


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_has_data_with_the_labels_that_name_it(query, panel):
    expression = panel["targets"][0]["expr"]
    found = query(expression)
    assert bool(found) != any(word in expression for word in NEEDS_MORE)
    for series in found:
        for label in ["Hostname", "gpu", "test", "verdict"]:
            is_shown = any(name in json.dumps(panel) for name in [f"labels.{label}}}", "{{" + label + "}}"])
            assert label in series["metric"] or not is_shown


def test_the_table_of_errors_has_the_faulty_cards_and_no_other(query):
    found = [series["metric"] for series in query(panel_called("Cards that counted errors")["targets"][0]["expr"])]
    assert {(card["Hostname"], card["gpu"], card["counter"]) for card in found} == {
        ("n02", "0", "wrong_values"),
        ("n03", "1", "wrong_values"),
    }


def test_the_speed_that_prometheus_holds_is_the_one_that_the_run_measured(query, site):
    devices = json.loads((site.folder / "faulty.json").read_text())["devices"]
    card = next(device for device in devices if device["id"] == "n02/gpu1")
    [series] = query(f'fleetctl_gpu_speed_bytes_per_second{{UUID="{card["uuid"]}", test="march"}}')
    assert float(series["value"][1]) == pytest.approx(1e9 * card["speeds"]["memory_gb_per_s"]["measured"])


def test_the_faulty_cards_raise_an_alert(query):
    def alerted():
        found = query('ALERTS{alertname="FleetctlHardwareFault", alertstate="firing"}')
        return {series["metric"]["Hostname"] for series in found}

    eventually("the alerts fire", lambda: alerted() == {"n02", "n03"})


def test_no_two_panels_overlap_or_share_an_id():
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in PANELS)
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) < 24
    assert len({panel["id"] for panel in PANELS}) == len(PANELS)
