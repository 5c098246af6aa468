"""Two hosts on one machine: network namespaces joined by one link and by nothing else. It needs root and iproute2."""

import json
import os
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

INTERFACE = "eth0"


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Host(NamedTuple):
    namespace: str
    address: str

    def command(self, *command):
        """`command`, wrapped to run on this host. Gloo would otherwise go by the machine's name, and pick loopback."""
        return ["ip", "netns", "exec", self.namespace, "env", f"GLOO_SOCKET_IFNAME={INTERFACE}", *map(str, command)]

    def ip(self, *arguments):
        return _run("ip", "-n", self.namespace, *arguments)

    def tx_bytes(self):
        """What this host has sent to the other, headers included."""
        return json.loads(self.ip("-json", "-stats", "link", "show", INTERFACE))[0]["stats64"]["tx"]["bytes"]

    def cut_link(self):
        self.ip("link", "set", INTERFACE, "down")

    def pids(self):
        return [int(pid) for pid in _run("ip", "netns", "pids", self.namespace).split()]


@contextmanager
def two_hosts(rate=None):
    """Yields both hosts. `rate`, such as `"1gbit"`, limits each direction. What still runs on them is killed after."""
    name = f"ds-tp-{uuid.uuid4().hex[:8]}"
    first, second = hosts = [Host(f"{name}-{index}", f"10.77.0.{index + 1}") for index in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            _run("ip", "netns", "add", host.namespace)
            stack.callback(_remove, host)
        first.ip("link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", second.namespace)
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", INTERFACE)
            host.ip("link", "set", "lo", "up")
            host.ip("link", "set", INTERFACE, "up")
            if rate:
                limit = ["tbf", "rate", rate, "burst", "256kb", "latency", "200ms"]
                _run("tc", "-n", host.namespace, "qdisc", "add", "dev", INTERFACE, "root", *limit)
        yield hosts


def _remove(host):
    for pid in host.pids():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    _run("ip", "netns", "delete", host.namespace)
