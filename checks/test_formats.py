"""Each machine format, read by a program that really consumes it."""

import csv
import json
import re
import urllib.request

import jsonschema
import junitparser
import pytest
from markdown_it import MarkdownIt

from conftest import HOSTILE
from support import ROOT, check_metrics, run

NAMES = ["sound", "faulty", "latest", "analyze", "triage", "hostile", "month", "hostile-month"]
MONITORING = ROOT / "deploy/monitoring"


def load(reports, name):
    return json.loads((reports / f"{name}.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_the_json_fits_the_published_schema(reports, name):
    schema = json.loads((ROOT / "docs/report.schema.json").read_text())
    report = load(reports, name)
    jsonschema.validate({"scope": None, **report}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"scope": None, **report, "cause": "gremlins"}, schema)


@pytest.mark.parametrize("name", NAMES)
def test_junit_fails_once_for_each_finding(reports, name):
    suites = junitparser.JUnitXml.fromfile(str(reports / f"{name}.xml"))
    failed = [case for suite in suites for case in suite if not case.is_passed]
    assert len(failed) == suites.failures == len(load(reports, name)["findings"])
    assert ("simulated" in suites.name) == load(reports, name)["simulated"]


@pytest.mark.parametrize("name", NAMES)
def test_promtool_reads_the_textfile(reports, name):
    check_metrics((reports / f"{name}.prom").read_text())


def test_promtool_accepts_the_endpoint_and_the_rules(site):
    with urllib.request.urlopen(f"{site.url}/metrics") as answer:
        text = answer.read().decode()
    check_metrics(text)
    assert re.search(r'gpu_verdict{Hostname="n02",.*gpu="0",UUID="GPU-.*pci_bus_id="00000000:1A.*"fail"} 1', text)
    with urllib.request.urlopen(f"{site.url}/metrics?measurements=false") as answer:
        short = answer.read().decode()
    assert "gpu_speed" in text and "gpu_speed" not in short and "gpu_verdict" in short
    run("promtool", "check", "rules", MONITORING / "alerts.yml")
    run("promtool", "test", "rules", MONITORING / "alerts.test.yml")

    used = set(re.findall(r"fleetctl_\w+", (MONITORING / "alerts.yml").read_text()))
    # This fleet has no tested port. test_network.py checks the metrics of ports.
    used = {name for name in used if not name.startswith("fleetctl_port")}
    text += site.fleetctl("report", "--fleet", "--max-age", "1d", "--format", "prometheus", status=10)
    assert used <= set(re.findall(r"^fleetctl_\w+", text, re.MULTILINE))


@pytest.mark.parametrize("name", NAMES)
def test_csv_has_a_row_a_device_and_no_formula(reports, name):
    with (reports / f"{name}.csv").open(newline="") as file:
        rows = list(csv.DictReader(file, strict=True))
    report = load(reports, name)
    assert len(rows) == len(report["devices"] or report["findings"])
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for row in rows for cell in row.values())


def test_markdown_makes_no_markup_of_hostile_text(reports):
    def tags(name):
        """The tags of the findings and the devices, which the two reports have in common. Code is harmless."""
        html = MarkdownIt("gfm-like").render((reports / f"{name}.md").read_text())
        assert "@all" not in re.sub(r"<code>.*?</code>", "", html)
        common_part = html.split("Failure rates")[0].split("Scope")[0]
        return [tag for tag in re.findall(r"<(\w+)", common_part) if tag != "code"]

    assert tags("hostile")[:-1] == tags("faulty")[:-1]


def test_markdown_makes_no_markup_of_hostile_text_in_an_analysis(reports):
    def tags(name):
        """The tags before the rates, whose rows depend on the names of their factors. Code is harmless."""
        html = MarkdownIt("gfm-like").render((reports / f"{name}.md").read_text())
        assert not re.search(r"<(img|a|script)\b", html)
        return [tag for tag in re.findall(r"<(\w+)", html.split("Failure rates")[0]) if tag != "code"]

    assert tags("hostile-month") == tags("watched")


def test_csv_ends_with_each_findings_impact(reports):
    with (reports / "month.csv").open(newline="") as file:
        rows = list(csv.DictReader(file, strict=True))
    for row, finding in zip(rows, load(reports, "month")["findings"], strict=True):
        assert list(row)[-4:] == list(finding["impact"])
        assert float(row["gpu_hours_lost"]) == finding["impact"]["gpu_hours_lost"]
        assert row["began"] == finding["impact"]["began"]


def test_events_run_from_the_start_to_the_result(reports):
    events = [json.loads(line) for line in (reports / "faulty.jsonl").read_text().splitlines()]
    kinds = list(dict.fromkeys(event["event"] for event in events))
    assert kinds == ["start", "progress", "notice", "device", "finding", "result"]
    assert events[-1]["result"]["exit_status"] == 10
    hostile = [json.loads(line) for line in (reports / "hostile.jsonl").read_text().splitlines()]
    assert hostile[0]["device"]["node"] == HOSTILE + "n01"
