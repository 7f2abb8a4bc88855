"""A Slurm cluster on loopback: the real munged, slurmctld and slurmd, with Slurm's defaults wherever they work here."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import Argument, eventually, free_port, munge, run, service

CONFIG = """
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge
CommunicationParameters=NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
PartitionName=all Nodes=ALL Default=YES
"""
NODE = "NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=2 Gres=gpu:2\n"
# Slurm wants a device file for each card, and never opens it.
GRES = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"


def script(path: Path, text: str) -> None:
    """Writes a shell script."""
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class Cluster:
    """The nodes n01, n02 and so on, each with two CPUs and two cards. `env` points Slurm's commands at it."""

    def __init__(self, folder: Path, nodes: int) -> None:
        self.folder = folder
        self.log = folder / "log"
        self.names = [f"n{number:02}" for number in range(1, nodes + 1)]
        self.env = {"SLURM_CONF": f"{folder}/slurm.conf", "HOME": str(folder)}
        self._slurmctld = ExitStack()
        self._slurmds = {name: ExitStack() for name in self.names}

    def call(self, *command: Argument, status: int | None = 0) -> str:
        """Runs a command that may talk to this cluster, as `support.run` does."""
        return run(*command, status=status, env=self.env)

    def states(self) -> list[str]:
        """The state of each node, followed by the reason for it."""
        # After an undrain, a node has a * until its next ping.
        return self.call("sinfo", "-hN", "-o", "%T %E", status=None).replace("*", "").splitlines()

    def is_idle(self) -> bool:
        """Whether every node is idle, and none is drained."""
        return self.states() == ["idle none"] * len(self.names)

    def start_slurmctld(self) -> None:
        """Starts the controller."""
        self._slurmctld.enter_context(service(self.log, "slurmctld", "-D", env=self.env))

    def stop_slurmctld(self) -> None:
        """Stops the controller, which saves its state."""
        self._slurmctld.close()

    def start_slurmd(self, name: str) -> None:
        """Switches a node on."""
        self._slurmds[name].enter_context(service(self.log, "slurmd", "-D", "-N", name, env=self.env))

    def stop_slurmd(self, name: str) -> None:
        """Switches a node off. Slurm sets it down after SlurmdTimeout, which is 300 s unless a setting shortens it."""
        self._slurmds[name].close()

    def clear(self) -> None:
        """Cancels every job, and waits until every node is idle."""

        def is_clear() -> bool:
            self.call("scancel", "--user=root", status=None)
            for name in self.names:
                # It is refused for a node that is neither drained nor down.
                self.call("scontrol", "update", f"NodeName={name}", "State=RESUME", status=None)
            return not self.call("squeue", "-h") and self.is_idle()

        eventually("the cluster is clear", is_clear)


@contextmanager
def slurm_cluster(nodes: int, settings: str = "", prepare: Callable[[Path], None] | None = None) -> Iterator[Cluster]:
    """Runs a cluster, and yields it once every node is idle.

    `settings` are more lines for slurm.conf, in which {folder} stands for the cluster's folder. `prepare` is given that
    folder before any daemon starts, to write the scripts that the settings name.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        cluster = Cluster(folder, nodes)
        config = CONFIG.format(folder=folder, port=free_port())
        config += "".join(NODE.format(name=name, port=free_port()) for name in cluster.names)
        (folder / "slurm.conf").write_text(config + settings.format(folder=folder) + "\n")
        (folder / "gres.conf").write_text(GRES)
        if prepare:
            prepare(folder)
        stack.enter_context(munge(folder, cluster.log))
        stack.callback(cluster.stop_slurmctld)
        cluster.start_slurmctld()
        for name in cluster.names:
            stack.callback(cluster.stop_slurmd, name)
            cluster.start_slurmd(name)
        try:
            eventually("the nodes are idle", cluster.is_idle, 40)
            yield cluster
        finally:
            print(cluster.log.read_text()[-5000:])
            cluster.call("scancel", "--user=root", status=None)
