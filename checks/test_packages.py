"""The image, the Compose demo and the Debian package, on a base image made here, since CI has no registry."""

import json
import shutil
import subprocess

import pytest

from support import BIN, BRIEFLY, ROOT, eventually, free_port, run

BASE = "fleetctl-check-base"
IMAGE = "fleetctl-check"
PREBUILT = ROOT / "target/prebuilt"


@pytest.fixture(scope="module")
def prebuilt(tmp_path_factory):
    """Makes the base image if there is none, and yields a folder with the stripped binaries."""
    if not run("docker", "images", "--quiet", BASE):
        tree = tmp_path_factory.mktemp("base")
        run("debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", tree)
        pack = ["tar", "-C", tree, "--exclude=./var/cache/apt", "--exclude=./var/lib/apt/lists", "-c", "."]
        with subprocess.Popen(pack, stdout=subprocess.PIPE) as tar:
            subprocess.run(["docker", "import", "-", BASE], stdin=tar.stdout, check=True)
    PREBUILT.mkdir(parents=True, exist_ok=True)
    for name in ("fleetctl", "gpu-sim", "libgpu_sim.so"):
        run("strip", "-o", PREBUILT / name, BIN / name)
    yield PREBUILT
    shutil.rmtree(PREBUILT)


def test_the_compose_demo_finds_the_bad_card_and_keeps_its_history_through_a_restart(prebuilt):
    env = {"BUILDER": BASE, "BASE": BASE, "PREBUILT": "target/prebuilt", "FLEETCTL_IMAGE": IMAGE}
    env["FLEETCTL_PUBLISH"] = f"127.0.0.1:{free_port()}"
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]

    def compose(*words, status=0):
        return run(
            *program, "-f", ROOT / "compose.yaml", "-p", IMAGE, "--profile", "demo", *words, env=env, status=status
        )

    def fleetctl(*words, status=0):
        return compose("exec", "-T", "coordinator", "fleetctl", *words, status=status)

    def start(*options):
        compose("up", "-d", *options)
        eventually(
            "all have joined", lambda: fleetctl("nodes", "--format=json", status=None).count('"online": true') == 3
        )

    try:
        start("--build")
        assert "1. n02/gpu0: memory-stuck-bit" in fleetctl("burn-in", "--nodes", "all", *BRIEFLY, status=10)
        assert fleetctl("access", "--format=json").count('"key_id"') == 3
        compose("down")
        start()
        assert "memory-stuck-bit" in fleetctl("history", "n02/gpu0")
        eventually("n02 knows", lambda: "CRITICAL" in compose("exec", "-T", "n02", "fleetctl", "health", status=None))

        def states():
            return [
                container["State"]["Health"]["Status"]
                for container in json.loads(run("docker", "inspect", *compose("ps", "-q").split()))
            ]

        eventually("all are healthy", lambda: states() == ["healthy"] * 4)
        assert compose("exec", "-T", "n01", "id", "-u") == "65532\n"
        assert "libibverbs.so.1" in compose("exec", "-T", "n01", "/sbin/ldconfig", "-p")
        alone = [
            "docker",
            "run",
            "--rm",
            "--network=none",
            "--cap-drop=ALL",
            "-v/etc/hostname:/etc/host-hostname:ro",
            IMAGE,
        ]
        assert "No fault found" in run(*alone, "burn-in", "--nodes", "all", "--duration", "1s")
    finally:
        print(compose("logs", "--tail=20", status=None))
        compose("down", "--volumes")


def test_the_package_installs_runs_and_has_sound_units(prebuilt, tmp_path):
    run(BIN / "xtask", "dist", "--binary", prebuilt / "fleetctl", "--out", tmp_path)
    steps = "dpkg -i /dist/*.deb && id fleetctl && fleetctl burn-in --nodes all --duration 1s"
    steps += " && fleetctl doctor && dpkg -P fleetctl"
    assert "No fault found" in run(
        "docker", "run", "--rm", "--network=none", f"-v{tmp_path}:/dist:ro", BASE, "sh", "-c", steps
    )
    run("tar", "-C", tmp_path, "--strip-components=1", "-xf", *tmp_path.glob("*.tar.gz"))
    for unit in (tmp_path / "usr/lib/systemd/system").iterdir():
        unit.write_text(unit.read_text().replace("/usr/bin/", f"{tmp_path}/usr/bin/"))
        assert unit.name not in run("systemd-analyze", "verify", unit)
        run("systemd-analyze", "security", "--offline=true", "--threshold=30", unit)
