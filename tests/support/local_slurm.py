"""A real SLURM of one node, on loopback, with all its files in a temporary folder. It needs root."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.ranks import free_port
from tests.support.waiting import wait_until

# config_overrides lets the node claim CPUs that it lacks. A requeued job waits for cred_expire seconds.
_CONFIG = """
ClusterName=test
SlurmctldHost={host}
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MessageTimeout=60
GresTypes=gpu
NodeName={host} CPUs=32 RealMemory=1000 {resources}
PartitionName=main Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, config):
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        self.env["SLURM_CONF"] = str(config)

    def run(self, *command, cwd=None, **variables):
        result = subprocess.run(command, env=self.env | variables, cwd=cwd, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def show(self, job, field):
        return self.run("squeue", "-h", "--states=all", "-j", job, "-O", f"{field}:200")

    def drain(self):
        wait_until(lambda: not self.run("squeue", "-h"), "the queue to empty", 550, every=0.5)

    def cancel_all(self):
        self.run("scancel", "--partition=main")
        self.drain()


@contextmanager
def local_slurm(gpus=0):
    """`gpus` are stand-ins: SLURM hands them out, and the ranks still compute on the CPU."""
    host = socket.gethostname().partition(".")[0]
    assert socket.gethostbyname(host).startswith("127."), f"{host} must resolve to loopback, for SLURM to listen there"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)  # munged insists that its socket be reachable
        ports = {"controller_port": free_port(), "node_port": free_port()}
        resources = f"Gres=gpu:{gpus}" if gpus else ""
        (folder / "slurm.conf").write_text(_CONFIG.format(host=host, folder=folder, resources=resources, **ports))
        for gpu in range(gpus):
            (folder / f"gpu{gpu}").touch()
        (folder / "gres.conf").write_text("".join(f"Name=gpu File={folder}/gpu{gpu}\n" for gpu in range(gpus)))
        slurm = Slurm(folder / "slurm.conf")

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=slurm.env, cwd=folder))
            stack.callback(daemon.terminate)

        slurm.run("mungekey", f"--keyfile={folder}/munge.key")
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munged", 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: slurm.run("sinfo", "-h", "-o", "%T") == "idle", "the node", 60, every=0.5)
        stack.callback(slurm.cancel_all)
        yield slurm
