"""NVIDIA's own libraries, on a machine with no kernel module. `.ci/fetch-drivers` unpacks them."""

import ctypes
import json
import os
import re
from pathlib import Path

import pytest

from support import BIN, FLEETCTL, GPU_SIM, ROOT, TWO_NODES, run

DRIVERS = ROOT / "target/ci-tools/drivers"
# The agent does without these, and the report lists what it then could not read.
NEWER_THAN_535 = {
    "nvmlDeviceGetC2cModeInfoV",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetMarginTemperature",
    "nvmlDeviceGetRepairStatus",
    "nvmlDeviceGetUnrepairableMemoryFlag_v1",
}
NEWER_THAN_470 = {"nvmlDeviceGetGpuFabricInfo", "nvmlDeviceGetMemoryBusWidth", "nvmlDeviceGetSramEccErrorStatus"}
OPTIONAL = {"470": NEWER_THAN_535 | NEWER_THAN_470, "535": NEWER_THAN_535}
# For root, NVIDIA's libraries would make device files and load modules.
CONFINED = ["setpriv", "--bounding-set=-mknod,-sys_module"] if os.geteuid() == 0 else []

pytestmark = [
    pytest.mark.parametrize("version", OPTIONAL),
    pytest.mark.skipif(not (DRIVERS / "complete").exists(), reason="Debian's driver libraries could not be had"),
    pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has a kernel module"),
]


def calls_that_we_make():
    """The calls that our source names, and the simulator's, which include those that wrappers make for us."""
    sources = [*ROOT.glob("agent/src/**/*.rs"), *ROOT.glob("stress-kernels/src/**/*.rs")]
    text = run("nm", "--dynamic", "--defined-only", BIN / "libgpu_sim.so") + "".join(map(Path.read_text, sources))
    return set(re.findall(r"\b(?:cu[A-Z][a-z]|nvml(?:Device|Event|System|Init|Shut))\w+\b(?<!_t)", text))


def test_every_call_that_we_make_resolves(version):
    libraries = [ctypes.CDLL(str(DRIVERS / version / name)) for name in ("libcuda.so.1", "libnvidia-ml.so.1")]
    calls = calls_that_we_make()
    missing = {call for call in calls if not any(hasattr(library, call) for library in libraries)}
    assert len(calls) > 70 and missing <= OPTIONAL[version], missing - OPTIONAL[version]


def test_the_missing_kernel_module_is_named(version, tmp_path):
    with_libraries = [*CONFINED, "env", f"LD_LIBRARY_PATH={DRIVERS / version}"]
    assert "kernel module is not loaded" in run(*with_libraries, FLEETCTL, "doctor", status=None)
    burn_in = [FLEETCTL, "burn-in", "--nodes=all", "--devices=gpu", "--duration=1s", "--data-dir", tmp_path]
    assert "kernel module is not loaded" in run(*with_libraries, *burn_in, status=13)

    # The simulated node gives only its PCI bus, which has cards.
    report = tmp_path / "report.json"
    run(GPU_SIM, "exec", TWO_NODES, "n01", "--", *with_libraries, *burn_in, "--output", report, status=13)
    (finding,) = json.loads(report.read_text())["findings"]
    assert finding["code"] == "driver-unusable" and "kernel module is not loaded" in finding["summary"]
    assert "modprobe nvidia" in finding["next_step"]


def test_cuda_that_finds_no_module_blames_no_card(version, tmp_path):
    """NVML is the simulator's, so that a worker starts and calls the real CUDA."""
    (tmp_path / "libcuda.so.1").symlink_to(DRIVERS / version / "libcuda.so.1")
    (tmp_path / "libcuda.so").symlink_to(DRIVERS / version / "libcuda.so.1")
    script = f'LD_LIBRARY_PATH={tmp_path}:$LD_LIBRARY_PATH exec "$@"'
    burn_in = [FLEETCTL, "burn-in", "--nodes=all", "--devices=gpu", "--duration=1s"]
    output = run(GPU_SIM, "exec", TWO_NODES, "n01", "--", *CONFINED, "sh", "-c", script, "sh", *burn_in, status=13)
    assert "CUDA_ERROR_NO_DEVICE" in output and "2 untested" in output
