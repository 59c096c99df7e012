"""Hosts on a network of their own, made of namespaces. The machine's own network is not touched."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.command import attempt, run

PATH = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}

# The addresses of host-a and host-b, each with its gateway, which is the router.
TOPOLOGIES = {
    "one subnet": [("10.0.0.1/24", None), ("10.0.0.2/24", None)],
    "two subnets": [("10.1.0.2/24", "10.1.0.1"), ("10.2.0.2/24", "10.2.0.1")],
    "/32 addresses": [("10.0.0.1/32", "169.254.1.1"), ("10.0.0.2/32", "169.254.1.1")],
    "IPv6": [("fd00::1/64", None), ("fd00::2/64", None)],
}


class Host:
    """`under` runs a command on it. It lives until `stack` ends, or this process does."""

    def __init__(self, stack, unshare):
        line = [*unshare, "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(line, **pipes))
        assert holder.stdout.readline()
        self.pid = str(holder.pid)
        namespaces = ["--user", "--preserve-credentials", "--net", "--mount", "--uts"]
        self.under = ["nsenter", "--target", self.pid, *namespaces, f"--wd={Path.cwd()}"]
        self.sh("ip link set lo up")

    def sh(self, script):
        return run(under=[*self.under, "sh", "-ec", script], program="sh", env=PATH).stdout

    def listeners(self):
        """The host and port of each TCP socket that listens."""
        places = (line.split()[3] for line in self.sh("ss -Hltn").splitlines())
        return {(host, int(port)) for host, _, port in (each.rpartition(":") for each in places)}

    def connections_tried(self):
        names, values = (line.split() for line in self.sh("grep Tcp: /proc/net/snmp").splitlines())
        return int(values[names.index("ActiveOpens")])


def require_namespaces():
    namespaces = "--map-root-user --pid --fork --mount-proc --net --uts --ipc"
    trial = attempt(namespaces, "ip link add type veth", program="unshare", env=PATH)
    if trial.returncode != 0:
        pytest.skip(f"cannot make network namespaces: {trial.stderr.strip()}")


def _add_dead_end(host):
    """An interface that leads nowhere, and comes first, so that NCCL would choose it."""
    host.sh(
        "ip link add name dead0 type veth peer name dead1; ip link set dead1 up;"
        "ip address add 192.168.77.1/24 dev dead0; ip link set dead0 up"
    )


def _plug_in(host, name, address, gateway, router):
    router.sh(f"ip link add name {name} type veth peer name to-{name} netns {host.pid}")
    router.sh(f"ip link set {name} up")
    usable_at_once = "nodad" if ":" in address else ""
    host.sh(f"ip address add {address} dev to-{name} {usable_at_once}; ip link set to-{name} up")
    if gateway:
        router.sh(f"ip address add {gateway}/32 dev {name}")
        router.sh(f"ip route add {address.split('/')[0]} dev {name}")
        host.sh(f"ip route add default via {gateway} dev to-{name} onlink")
    else:
        router.sh(f"ip link set {name} master switch")


@contextmanager
def two_hosts(topology):
    """Gives host-a and host-b, whose interfaces are to-host-a and to-host-b. As on Debian, each
    resolves its own name to 127.0.1.1. There is no DNS."""
    require_namespaces()
    places = dict(zip(["host-a", "host-b"], TOPOLOGIES[topology], strict=True))
    with ExitStack() as stack:
        router = Host(stack, ["unshare", "--map-root-user"])
        router.sh("ip link add name switch type bridge; ip link set switch up")
        router.sh("echo 1 >/proc/sys/net/ipv4/ip_forward")
        Path("nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        hosts = []
        for name, (address, gateway) in places.items():
            host = Host(stack, [*router.under, "unshare"])
            _add_dead_end(host)
            _plug_in(host, name, address, gateway, router)
            known = {each: place.split("/")[0] for each, (place, _) in places.items()}
            known |= {name: "127.0.1.1", "localhost": "127.0.0.1"}
            Path(f"{name}.hosts").write_text("".join(f"{ip} {n}\n" for n, ip in known.items()))
            host.sh(f"hostname {name}; mount --bind {name}.hosts /etc/hosts")
            host.sh("mount --bind nsswitch.conf /etc/nsswitch.conf")
            hosts.append(host)
        yield hosts
