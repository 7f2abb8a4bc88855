"""A burn-in on what real cards answered. The dumps are kept beside the repository, and a plain clone has none."""

from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

import pytest

from support import GPU_SIM, ROOT, run, verdicts

FOLDER = ROOT.parent / "shared/recorded-cards"
DUMPS = sorted(path for path in FOLDER.glob("*/*") if path.name != "LICENSE" and path.suffix != ".invalid")
BUSY = "untested busy"
# The verdict that follows from what each dump itself says, by its file's name. The first match counts.
EXPECTED = {
    "*.535.129.03.*.a10": "suspect memory-repair-due",
    "*.535.161.08.*": "suspect power-braked",
    "*.535.154.05.*": BUSY,
    "*.535.183.01.*": BUSY,
    "tesla-t4.xml": BUSY,
    "rtx-3080-v13.xml": BUSY,
    "rtx-4000-sff-ada-v13.xml": BUSY,
    "*-mig__*": "untested setup-prevents-test",
    "a100-sxm4-v12.xml": "untested setup-prevents-test",
    "*": "pass",
}

pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="the recordings are not there")


def verdict_due(dump):
    return next(verdict for pattern, verdict in EXPECTED.items() if fnmatch(dump.name, pattern))


def burn_in(folder, dump, reading=1, status=None):
    """Returns the set of the verdicts on a node made from the dump, or what was printed if there is no report."""
    fleet = folder / f"{dump.name}-{reading}.toml"
    report = folder / f"{dump.name}-{reading}.json"
    fleet.write_text(f"[[node]]\nnames = 'n1'\nrecording = '{dump}'\nreading = {reading}\n")
    options = ["--nodes=all", "--devices=gpu", "--duration=1s"]
    output = run(GPU_SIM, "run", fleet, "--", "burn-in", *options, "--output", report, status=status)
    return set(verdicts(report).values()) if report.exists() else output


def test_every_whole_dump_gets_its_verdict(tmp_path):
    expected = {(dump, 1): {verdict_due(dump)} for dump in DUMPS}
    # These hold a second reading, which was taken under load.
    expected |= {(dump, 2): {BUSY} for dump in DUMPS if dump.parent.name == "nvidia_gpu_exporter"}
    with ThreadPoolExecutor(2) as pool:
        found = dict(zip(expected, pool.map(lambda key: burn_in(tmp_path, *key), expected), strict=True))
    assert len(found) > 40 and found == expected


def test_a_dump_that_is_cut_short_is_refused(tmp_path):
    (dump,) = FOLDER.glob("*/*.invalid")
    assert "cut short" in burn_in(tmp_path, dump, status=1)
