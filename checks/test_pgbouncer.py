"""A coordinator and its standby behind a real PgBouncer."""

from contextlib import ExitStack, contextmanager

from postgres import UNPRIVILEGED, postgres
from support import FLEETCTL, eventually, run, service

PORT = 6432
SETTING = "ignore_startup_parameters = extra_float_digits"


@contextmanager
def pgbouncer(server, log, setting=""):
    """Yields the URL of a PgBouncer with its default settings, and so in session mode, apart from `setting`."""
    users = server.folder / "users"
    users.write_text('"fleetctl" ""\n')
    config = server.folder / "pgbouncer.ini"
    config.write_text(
        f"[databases]\n* = host={server.folder}\n"
        f"[pgbouncer]\nunix_socket_dir = {server.folder}\nauth_type = trust\nauth_file = {users}\n{setting}\n"
    )
    for file in (users, config):
        file.chmod(0o644)
    with service(log, *UNPRIVILEGED, "/usr/sbin/pgbouncer", config):
        eventually("PgBouncer listens", (server.folder / f".s.PGSQL.{PORT}").exists)
        yield server.url(port=PORT)


def coordinator(folder, url):
    return [FLEETCTL, "coordinator", "--data-dir", folder, "--listen", f"unix:{folder}/socket", "--database", url]


def test_the_refusal_names_the_setting_with_which_a_standby_takes_over(tmp_path):
    logs = {name: tmp_path / f"{name}.log" for name in ("pgbouncer", "active", "standby")}
    with postgres() as server:
        with pgbouncer(server, logs["pgbouncer"]) as url:
            assert SETTING in run(*coordinator(tmp_path / "active", url), status=1)

        with pgbouncer(server, logs["pgbouncer"], SETTING) as url, ExitStack() as active:
            active.enter_context(service(logs["active"], *coordinator(tmp_path / "active", url)))
            eventually("one is active", lambda: "listening on" in logs["active"].read_text())
            with service(logs["standby"], *coordinator(tmp_path / "standby", url)):
                eventually("the other waits", lambda: "stands by" in logs["standby"].read_text())
                # The lock has to end with the client, although PgBouncer keeps its own session with the server.
                active.close()
                eventually("it takes over", lambda: "listening on" in logs["standby"].read_text())
                audit = run(FLEETCTL, "audit", "--coordinator", f"unix:{tmp_path}/standby/socket")
                assert "epoch 1" in audit and "epoch 2" in audit
