"""What the checks share. They run the built binaries against other people's programs."""

import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("FLEET_BIN", ROOT / "target/debug")).resolve()
FLEETCTL = BIN / "fleetctl"
GPU_SIM = BIN / "gpu-sim"
TWO_NODES = ROOT / "checks/two-nodes.toml"
# The options of the shortest burn-in, and the verdicts that it gives on TWO_NODES.
BRIEFLY = ["--devices", "gpu", "--tests", "march", "--duration", "1s"]
FOUND = {"n01/gpu0": "pass", "n01/gpu1": "pass", "n02/gpu0": "fail memory-stuck-bit", "n02/gpu1": "pass"}
Argument = str | Path


def run(*command: Argument, status: int | None = 0, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    """Runs a command, checks its exit status unless that is None, and returns its stdout followed by its stderr."""
    variables = {**os.environ, **(env or {})}
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=variables, timeout=900, check=False)
    assert status in (None, done.returncode), f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def free_port() -> int:
    """A port on loopback that nothing listens on just now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def eventually(what: str, holds: Callable[[], object], seconds: float = 90) -> None:
    """Waits until `holds` gives something true, and fails the check if that takes too long."""
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.3)


def processes(pattern: str, folder: Path) -> list[Path]:
    """The folders in /proc of the matching processes. Ours have `folder` in their environment, and others do not."""
    found = []
    for pid in run("pgrep", "--full", pattern, status=None).split():
        process = Path("/proc", pid)
        # It may have ended since, or be another user's.
        with suppress(OSError):
            if bytes(folder) in (process / "environ").read_bytes():
                found.append(process)
    return found


@contextmanager
def service(log: Path, *command: Argument, env: Mapping[str, str] | None = None) -> Iterator[None]:
    """Runs a daemon for as long as the `with` block lasts, and appends its output to `log`."""
    with log.open("a") as file:
        variables = {**os.environ, **(env or {})}
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=variables)
    try:
        yield
    finally:
        child.terminate()
        try:
            child.wait(20)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


@contextmanager
def munge(folder: Path, log: Path) -> Iterator[None]:
    """Runs Slurm's authenticator, with its socket at `folder`/munge."""
    # munged wants a socket that everyone can reach.
    folder.chmod(0o755)
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    with service(log, "munged", "--foreground", "--force", f"--socket={folder}/munge", *files):
        eventually("munged listens", (folder / "munge").exists)
        yield


def verdicts(report: Path) -> dict[str, str]:
    """The verdict of each device in a JSON report, followed by the code of its finding if it has one."""
    devices = json.loads(report.read_text())["devices"]
    return {device["id"]: f"{device['verdict']} {device['reason'] or ''}".strip() for device in devices}


def check_metrics(text: str) -> None:
    """promtool must read the text, and have no remark on it but the one about `modelName`."""
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True, check=False)
    # Status 3 means remarks on style. We keep dcgm-exporter's label `modelName`, which draws one.
    remarks = [line for line in done.stderr.splitlines() if "not 'camelCase'" not in line]
    assert done.returncode in (0, 3)
    assert remarks == []
    assert set(re.findall(r"[{,](\w*[a-z][A-Z]\w*)=", text)) <= {"modelName"}


def mended(folder: Path) -> Path:
    """Writes a copy of TWO_NODES without its fault, and returns its path."""
    path = folder / "mended.toml"
    path.write_text(TWO_NODES.read_text().split("[[fault]]")[0])
    return path
