"""Runs the command line and records what it, and every process that it starts, does on the network."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import psutil

STRACE = shutil.which("strace")
CALLS = "bind,getsockname,connect,sendto,sendmsg,sendmmsg"
ADDRESS = re.compile(r'(?m)^\d+ +(?:<\.\.\. )?(\w+).*?sin6?_port=htons\((\d+)\).*?"([\da-f.:]+)"')


class Watched:
    """`look` samples the open sockets. strace, if installed, also sees attempts that fail or do not last."""

    def __init__(self, folder, arguments):
        self.log, self.trace = folder / "log.txt", folder / "trace.txt"
        tracer = [STRACE, "-fqq", "--seccomp-bpf", "-s0", f"--trace={CALLS}", "-o", self.trace]
        command = [sys.executable, "-c", "from accel_diffusion.cli import main; main()", *map(str, arguments)]
        # Only the product's own defaults may confine Ray. Ray keeps a token in the home folder.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {"HOME": str(folder), "OMP_NUM_THREADS": "1"}
        with self.log.open("w") as log:
            self.root = psutil.Popen(
                [*(tracer if STRACE else []), *command], stdout=log, stderr=subprocess.STDOUT, env=environment
            )
        self.hosts, self.processes = set(), {}

    @property
    def command(self):
        return self.root.children()[0] if STRACE else self.root

    def look(self):
        for process in self._running():
            with suppress(psutil.Error):
                for socket in process.net_connections():
                    self.hosts |= {end.ip for end in (socket.laddr, socket.raddr) if end}

    def named(self, title):
        """The processes seen so far with this in their command line."""
        self._running()
        return [process for process, line in self.processes.items() if title in line]

    def _running(self):
        running = []
        with suppress(psutil.Error):
            running = [self.root, *self.root.children(recursive=True)]
        for process in running:
            with suppress(psutil.Error):
                self.processes[process] = " ".join(process.cmdline()) or self.processes.get(process, "")
        return running

    def check_confined(self):
        """Every address was loopback, and every connection was to a port of the command's own."""
        assert self.hosts and [host for host in self.hosts if not _is_loopback(host)] == []
        assert not self.named("dashboard/dashboard.py")
        if STRACE:
            calls = ADDRESS.findall(self.trace.read_text())
            used = [(call, port, host) for call, port, host in calls if call != "getsockname"]
            own = {port for call, port, _ in calls if call in ("bind", "getsockname")}
            assert {"bind", "connect"} <= {call for call, *_ in used}
            assert [
                (call, port, host) for call, port, host in used if port not in own or not _is_loopback(host)
            ] == []


def _is_loopback(host):
    return ip_address(host.removeprefix("::ffff:")).is_loopback


@contextmanager
def watching(folder, *arguments):
    watched = Watched(folder, arguments)
    try:
        yield watched
    finally:
        for process in watched.named(""):
            with suppress(psutil.Error):
                process.kill()
        watched.root.wait()
        print(watched.log.read_text())
