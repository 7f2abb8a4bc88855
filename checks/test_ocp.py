"""The Open Compute output of every kind of report.

No package carries the format's schema. To check against it, set OCP_SCHEMA to the folder json_spec/output of a clone of
opencomputeproject/ocp-diag-core.
"""

import json
import os
from datetime import datetime
from pathlib import Path

import jsonschema
import pytest
from referencing import Registry, Resource

from support import FLEETCTL, run

ENDS = {
    "sound": ("COMPLETE", "PASS"),
    "faulty": ("COMPLETE", "FAIL"),
    "latest": ("COMPLETE", "FAIL"),
    "analyze": ("COMPLETE", "FAIL"),
    "triage": ("COMPLETE", "FAIL"),
    "hostile": ("COMPLETE", "FAIL"),
    "hostile-month": ("COMPLETE", "FAIL"),
    "unsigned": ("ERROR", "NOT_APPLICABLE"),
    "quiet-log": ("SKIP", "NOT_APPLICABLE"),
    "record": ("ERROR", "NOT_APPLICABLE"),
}


@pytest.fixture(scope="module")
def lines_of(site, reports):
    """Gives the lines of NAME.ocp, after adding the kinds of report that the other checks do not need."""
    sign_off = ["--fleet", "--nodes", "n01", "--require", "standard"]
    site.fleetctl("report", *sign_off, f"--output={reports}/unsigned.ocp", status=14)
    run(FLEETCTL, "triage", f"--output={reports}/quiet-log.ocp", stdin="step 1, loss 0.5\n")
    job = ["sh", "-c", "echo 'RuntimeError: CUDA out of memory' >&2; exit 1"]
    home = {"HOME": str(reports), "XDG_STATE_HOME": str(reports), "XDG_DATA_HOME": str(reports)}
    run(FLEETCTL, "record", f"--output={reports}/record.ocp", "--", *job, status=1, env=home)
    # A line ends only at a line feed, whatever else Python takes for the end of one.
    return lambda name: [json.loads(line) for line in (reports / f"{name}.ocp").read_bytes().split(b"\n")[:-1]]


@pytest.mark.parametrize("name", ENDS)
def test_it_is_one_run_that_refers_only_to_declared_hardware(lines_of, name):
    lines = lines_of(name)
    assert [line["sequenceNumber"] for line in lines] == list(range(len(lines)))
    times = [datetime.fromisoformat(line["timestamp"]) for line in lines]
    assert times == sorted(times)
    end = lines[-1]["testRunArtifact"]["testRunEnd"]
    assert (end["status"], end["result"]) == ENDS[name]

    hardware = lines[1]["testRunArtifact"]["testRunStart"]["dutInfo"]["hardwareInfos"]
    steps = [line["testStepArtifact"] for line in lines if "testStepArtifact" in line]
    bodies = [step.get("diagnosis") or step.get("measurement") or {} for step in steps]
    used = {body["hardwareInfoId"] for body in bodies if "hardwareInfoId" in body}
    assert used <= {part["hardwareInfoId"] for part in hardware}
    assert any(body.get("type") == "FAIL" for body in bodies) == (end["result"] == "FAIL")


def test_a_file_that_ends_in_ocp_jsonl_is_not_taken_for_events(reports, tmp_path):
    run(FLEETCTL, "report", "--from", reports / "sound.json", "-o", tmp_path / "run.ocp.jsonl")
    assert (tmp_path / "run.ocp.jsonl").read_text() == (reports / "sound.ocp").read_text()


@pytest.mark.skipif("OCP_SCHEMA" not in os.environ, reason="OCP_SCHEMA does not name the folder of the schema")
def test_every_line_fits_the_schema(lines_of):
    schemas = {path.name: json.loads(path.read_text()) for path in Path(os.environ["OCP_SCHEMA"]).glob("*.json")}
    registry = Registry().with_resources((schema["$id"], Resource.from_contents(schema)) for schema in schemas.values())
    validator = jsonschema.Draft202012Validator(schemas["root.json"], registry=registry)
    for name in ENDS:
        for line in lines_of(name):
            validator.validate(line)

    last = lines_of("sound")[-1]
    last["testRunArtifact"]["testRunEnd"]["result"] = "GOOD"
    assert not validator.is_valid(last)
