"""A private PostgreSQL server, on a Unix socket."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support import Argument, run

# PostgreSQL and PgBouncer refuse to run as root.
UNPRIVILEGED = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.geteuid() == 0 else []


@dataclass
class Postgres:
    """A server whose socket and data are in `folder`. Its user `fleetctl` needs no password."""

    folder: Path

    def url(self, database: str = "postgres", port: int = 5432) -> str:
        """The URL of a database, through the socket in the folder that has this port's number."""
        return f"postgres://fleetctl@localhost:{port}/{database}?host={self.folder}"

    def run(self, program: str, *words: Argument) -> str:
        """Runs one of PostgreSQL's programs against this server, in its folder."""
        path = max(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"))
        variables = {"PGDATA": f"{self.folder}/data", "PGHOST": str(self.folder), "PGUSER": "fleetctl"}
        return run(*UNPRIVILEGED, "env", f"--chdir={self.folder}", path, *words, env=variables)


@contextmanager
def postgres() -> Iterator[Postgres]:
    """Runs a server for as long as the `with` block lasts."""
    with tempfile.TemporaryDirectory() as folder:
        if UNPRIVILEGED:
            shutil.chown(folder, "nobody")
        server = Postgres(Path(folder))
        server.run("initdb", "--username=fleetctl", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C")
        server.run("pg_ctl", "start", "--wait", "--log=log", "-o", f"-c listen_addresses='' -k {folder}")
        try:
            yield server
        finally:
            server.run("pg_ctl", "stop", "--mode=immediate")
