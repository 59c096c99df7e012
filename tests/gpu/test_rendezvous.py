"""GPU ranks meet, with the real NCCL as far as it goes without a GPU: every rank gets the id that
NCCL made on rank 0, and reaches the listener that the id names."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import network
from support.command import BUILD, COULD_NOT, HANG_SECONDS, assert_mentions, mpirun, run

SUPPORT = Path(__file__).parents[1] / "support"
PROBE = BUILD / "bin" / "rendezvous_probe"
AT_PORT = {"NCCL_COMM_ID": "host-a:7000"}
AT_MASTER = {"MASTER_ADDR": "host-a", "MASTER_PORT": "29500"}
SLURM_STEP = {"SLURM_JOB_ID": "81", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2"}

pytestmark = pytest.mark.skipif(
    not (BUILD / "lib/coloshard/nccl.so").exists(), reason="the NCCL module is not built"
)


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("NCCL_", "SLURM_", "MASTER_")):
            monkeypatch.delenv(name)


@pytest.fixture
def hosts(request):
    with network.two_hosts(getattr(request, "param", "two subnets")) as made:
        yield made


def probe(job="job", timeout=60):
    return [PROBE, str(timeout), sys.executable, "-IS", SUPPORT / "after_rendezvous.py", job]


@pytest.fixture
def start():
    """Starts a command on a host, and kills it when the test ends."""
    with ExitStack() as stack:

        def started(host, line, env):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen(
                [*host.under, *line], env=os.environ | env, text=True, **pipes
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield started


@pytest.fixture
def start_rank(start):
    def started(host, rank, size, env, **options):
        return start(host, probe(**options), env | {"RANK": str(rank), "WORLD_SIZE": str(size)})

    return started


def ended(process, code=0):
    errors = process.communicate(timeout=HANG_SECONDS)[1]
    assert process.returncode == code, errors
    return errors


def findings(size, processes=(), job="job"):
    """What each rank found, once all have ended well and with one id."""
    for process in processes:
        ended(process)
    found = [json.loads(Path(f"{job}-{rank}.json").read_text()) for rank in range(size)]
    assert len({each["id"] for each in found}) == 1
    return found


def interfaces(found):
    return [each["interface"] for each in found]


def eventually(look):
    """The first true value that `look` gives."""
    deadline = time.monotonic() + HANG_SECONDS
    while not (seen := look()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return seen


@pytest.mark.parametrize(
    ("hosts", "env", "address"),
    [
        ("one subnet", AT_MASTER, "10.0.0.1"),
        ("two subnets", AT_PORT, "10.1.0.2"),
        ("/32 addresses", AT_PORT, "10.0.0.1"),
        ("IPv6", {"NCCL_COMM_ID": "[fd00::1]:7000"}, "fd00::1"),
    ],
    indirect=["hosts"],
    ids=list(network.TOPOLOGIES),
)
def test_two_hosts(hosts, env, address, start_rank):
    """Rank 0 comes last. Its name is 127.0.1.1 to itself and to rank 1."""
    found = findings(4, [start_rank(hosts[rank // 2], rank, 4, env) for rank in [3, 2, 1, 0]])
    assert found[0]["host"] == address
    assert interfaces(found) == ["to-host-a", "to-host-a", "to-host-b", "to-host-b"]
    as_given = {name: value for name, value in env.items() if name.startswith("NCCL_")}
    assert all(each["variables"] == as_given for each in found)


def test_a_slurm_step_meets_on_its_first_host(hosts, start):
    step = SLURM_STEP | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "host-a,host-b"}
    ranks = [start(hosts[rank], probe(), step | {"SLURM_PROCID": str(rank)}) for rank in range(2)]
    assert interfaces(findings(2, ranks)) == ["to-host-a", "to-host-b"]


@pytest.mark.parametrize(
    "env",
    [AT_MASTER | {"LOCAL_WORLD_SIZE": "2"}, {"NCCL_COMM_ID": "localhost:7000"}],
    ids=["the launcher says so", "the address says so"],
)
def test_a_job_on_one_host_listens_on_loopback_alone(hosts, env, start_rank):
    first = start_rank(hosts[0], 0, 2, env)
    assert [address for address, _ in eventually(hosts[0].listeners)] == ["127.0.0.1"]
    found = findings(2, [first, start_rank(hosts[0], 1, 2, env)])
    assert (found[0]["host"], interfaces(found)) == ("127.0.0.1", ["lo", "lo"])


@pytest.mark.parametrize("where", ["environment", "nccl.conf"])
def test_the_users_interface_stands(hosts, where, start_rank):
    Path("nccl.conf").write_text("NCCL_SOCKET_IFNAME=dead0\n")
    choice = (
        {"NCCL_SOCKET_IFNAME": "dead0"}
        if where == "environment"
        else {"NCCL_CONF_FILE": "nccl.conf"}
    )
    found = findings(2, [start_rank(hosts[0], rank, 2, AT_PORT | choice) for rank in range(2)])
    assert found[0]["host"] == "192.168.77.1"


def test_an_interface_that_does_not_exist_ends_every_rank(hosts, start_rank):
    env = AT_PORT | {"NCCL_SOCKET_IFNAME": "absent"}
    first, second = (start_rank(hosts[rank], rank, 2, env, timeout=900) for rank in range(2))
    assert_mentions(ended(first, COULD_NOT), "NCCL cannot listen", "NCCL_SOCKET_IFNAME")
    assert_mentions(ended(second, COULD_NOT), "rank 0 left")


def test_a_late_rank_is_waited_for(hosts, start_rank):
    """NCCL would give up after a minute, but has not been started yet. COLOSHARD_EVERY_CASE=1
    takes the time to outlast that minute."""
    early = [start_rank(hosts[rank], rank, 3, AT_PORT, timeout=200) for rank in range(2)]
    eventually(hosts[0].listeners)
    time.sleep(120 if os.environ.get("COLOSHARD_EVERY_CASE") else 1)
    assert [port for _, port in hosts[0].listeners()] == [7000]
    findings(3, [*early, start_rank(hosts[1], 2, 3, AT_PORT)])


def test_the_ranks_that_never_come_are_named(hosts, start_rank):
    patient = start_rank(hosts[1], 2, 5, AT_PORT, timeout=900)
    eventually(hosts[1].connections_tried)
    first = start_rank(hosts[0], 0, 5, AT_PORT, timeout=2)
    assert_mentions(
        ended(first, COULD_NOT), "after 2 s", "ranks 1, 3, 4", "host-a:7000", "`timeout`"
    )
    assert_mentions(ended(patient, COULD_NOT), "rank 0 left", "ranks 1, 3, 4")


@pytest.mark.parametrize(("host", "reason"), [("host-a", "refused|timed out"), ("nowhere", "name")])
def test_a_rank_0_that_never_comes_is_named(hosts, host, reason, start_rank):
    alone = start_rank(hosts[0], 1, 2, {"NCCL_COMM_ID": f"{host}:7000"}, timeout=0.3)
    assert_mentions(ended(alone, COULD_NOT), f"waiting for rank 0 at {host}:7000", reason)


def test_two_jobs_at_once(hosts, start_rank):
    jobs = {"one": AT_MASTER, "two": AT_MASTER | {"MASTER_PORT": "29501"}}
    ranks = {job: [start_rank(hosts[0], 0, 2, env, job=job)] for job, env in jobs.items()}
    eventually(lambda: len(hosts[0].listeners()) == 2)
    for job, env in jobs.items():
        ranks[job].append(start_rank(hosts[1], 1, 2, env, job=job))
    one, two = (findings(2, ranks[job], job) for job in jobs)
    assert one[0]["id"] != two[0]["id"]


@pytest.mark.parametrize(
    ("size", "difference"),
    [
        (3, {}),
        (2, {"COLOSHARD_JOB_KEY": "other"}),
        (2, {"MASTER_PORT": "1"}),
        (2, {"TORCHELASTIC_RUN_ID": "other"}),
    ],
)
def test_another_job_at_the_same_port_is_turned_away(hosts, size, difference, start_rank):
    env = AT_PORT | {"LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "ours"}
    first = start_rank(hosts[0], 0, 2, env)
    eventually(hosts[0].listeners)
    other = [start_rank(hosts[r], r, size, env | difference, job="other") for r in range(2)]
    assert_mentions(ended(other[0], COULD_NOT), "in use", "NCCL_COMM_ID")
    assert_mentions(ended(other[1], COULD_NOT), "another job")
    findings(2, [first, start_rank(hosts[1], 1, 2, env)])


def test_a_rank_that_comes_twice_is_admitted_once(hosts, start_rank):
    first = start_rank(hosts[0], 0, 3, AT_PORT)
    twins = [start_rank(hosts[1], 1, 3, AT_PORT) for _ in range(2)]
    eventually(lambda: any(twin.poll() is not None for twin in twins))
    admitted, refused = sorted(twins, key=lambda twin: twin.poll() is not None)
    assert_mentions(ended(refused, COULD_NOT), "already joined")
    findings(3, [first, admitted, start_rank(hosts[1], 2, 3, AT_PORT)])


# More silent connections than rank 0 keeps, a scan, noise, and half a message. It prints what it
# was sent by the time its input ends.
STRANGER = """
import contextlib, socket, sys
def call(data=b""):
    connection = socket.create_connection(("host-a", 7000))
    connection.sendall(data)
    return connection
calls = [call() for _ in range(300)]
call().close()
calls += [call(b"GET / HTTP/1.1\\r\\n" * 200), call(bytes(4096)), call(b"coloshard")]
print("ready", flush=True)
sys.stdin.read()
heard = b""
for each in calls:
    with contextlib.suppress(ConnectionError):
        heard += each.recv(4096)
print(len(heard))
"""


def test_strangers_get_nothing_and_hold_up_nobody(hosts, start, start_rank):
    first = start_rank(hosts[0], 0, 2, AT_PORT)
    eventually(hosts[0].listeners)
    stranger = start(hosts[1], [sys.executable, "-IS", "-c", STRANGER], {})
    assert stranger.stdout.readline() == "ready\n"
    findings(2, [first, start_rank(hosts[1], 1, 2, AT_PORT)])
    assert stranger.communicate(timeout=HANG_SECONDS)[0] == "0\n"


def test_torchrun_on_two_hosts(hosts, start):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
    options = "--nnodes 2 --nproc-per-node 2 --master-addr host-a --node-rank"
    agents = [
        start(host, [*torchrun, *options.split(), str(node), *probe()], {})
        for node, host in enumerate(hosts)
    ]
    assert interfaces(findings(4, agents)) == ["to-host-a", "to-host-a", "to-host-b", "to-host-b"]


@pytest.mark.mpi
def test_mpirun_on_one_host_needs_no_mpi_module(hosts, start):
    Path("nccl.so").symlink_to(BUILD / "lib/coloshard/nccl.so")
    job = start(hosts[0], [*map(str, mpirun(2)), *probe()], {"COLOSHARD_MODULES": "."})
    assert findings(2, [job])[0]["host"] == "127.0.0.1"


@pytest.fixture
def mpirun_on_two_hosts():
    """Rank 0 is on the second host, which is not mpirun's."""
    network.require_namespaces()
    for host in ["host-a", "host-b"]:
        Path("disk", host).mkdir(parents=True)
    Path("ranks").write_text("rank 0=host-b slot=0\nrank 1=host-a slot=0\n")
    return [SUPPORT / "on_two_hosts", "disk", "mpirun", "--host", "host-a,host-b", "-rf", "ranks"]


@pytest.mark.mpi
def test_mpirun_on_two_hosts_needs_no_variable(mpirun_on_two_hosts):
    run(under=[*mpirun_on_two_hosts, *probe()[:-1]], program="job")
    assert findings(2)[0]["host"] == "10.0.0.2"


@pytest.mark.mpi
def test_mpirun_on_two_hosts_without_the_mpi_module_names_the_remedy(mpirun_on_two_hosts):
    Path("nccl.so").symlink_to(BUILD / "lib/coloshard/nccl.so")
    under = [*mpirun_on_two_hosts, "-x", "COLOSHARD_MODULES=.", *probe()[:-1]]
    result = run(under=under, program="job", code=COULD_NOT)
    assert_mentions(result.stderr, "no mpi back end", "NCCL_COMM_ID=HOST:PORT")
