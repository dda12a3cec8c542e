"""One server on two hosts: network namespaces, each with a cluster interface and a public one."""

import contextlib
import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from synthetic.tiny import prompt
from tests.provision.rig import run
from tests.support.agreement import decode_errors, is_exact, prefill_errors
from tests.support.servers import GLM_SERVER, assert_refused, run_cli, serving, wait_until

pytestmark = pytest.mark.provision
ADDRESSES = ("198.51.100.1", "198.51.100.2")
CLUSTER = ("--hosts", ",".join(ADDRESSES), "--cluster-interface", "cluster")
# sglang takes ranks that share /dev/shm for one host's.
_OWN_SHM = ("unshare", "-m", "sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "-")


class Host:
    """A thread in a network namespace of its own; what it starts is born there."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)
        assert self.do(ctypes.CDLL(None).unshare, 0x40000000) == 0  # CLONE_NEWNET
        self.task = self.do(os.readlink, "/proc/thread-self").rpartition("/")[2]

    def begin(self, work, *arguments, **options):
        return self._thread.submit(work, *arguments, **options)

    def do(self, work, *arguments, **options):
        return self.begin(work, *arguments, **options).result()

    def ip(self, *commands):
        for command in commands:
            self.do(run, "ip", *command.split())

    def listeners(self):
        lines = self.do(run, "ss", "--no-header", "--listening", "--tcp", "--numeric").splitlines()
        return {line.split()[3].rpartition(":")[0] for line in lines}


@pytest.fixture
def hosts():
    first, second = Host(), Host()
    for name in ("cluster", "public"):
        first.ip(f"link add {name} type veth peer name {name} netns {second.task}")
    for number, (host, address) in enumerate(zip((first, second), ADDRESSES, strict=True), 1):
        host.ip(
            f"address add {address}/24 dev cluster", f"address add 203.0.113.{number}/24 dev public"
        )
        host.ip(*(f"link set {name} up" for name in ("lo", "cluster", "public")))
    return first, second


@contextlib.contextmanager
def serving_on(hosts, folder, *arguments):
    with contextlib.ExitStack() as stack:
        starts = []
        for number, host in enumerate(hosts):
            (own := folder / str(number)).mkdir()
            program = (*_OWN_SHM, GLM_SERVER, "serve")
            server = serving(own, *arguments, *CLUSTER, program=program, ready="Serving tiny")
            starts.append(host.begin(stack.enter_context, server))
        yield [start.result() for start in starts]


def test_tensor_parallelism_across_hosts(hosts, tiny, tiny_file, tmp_path):
    with serving_on(hosts, tmp_path, tiny_file, "--dtype=float32", "--tp=2") as (first, second):
        assert all(map(is_exact, hosts[0].do(prefill_errors, first, tiny)))
        assert is_exact(decode_errors(tiny, prompt(60), hosts[0].do(first.generate, prompt(60), 8)))
        for host, address in zip(hosts, ADDRESSES, strict=True):
            assert host.listeners() == {"127.0.0.1", address}

        workers = first.processes() + second.processes()
        next(p for p in second.processes() if "sched" in p.name()).send_signal(signal.SIGKILL)
        assert [server.process.wait(90) for server in (first, second)] == [1, 1]
        assert not psutil.wait_procs(workers, 5)[1]


@pytest.mark.parametrize("stopped", [0, 1])
def test_a_pipeline_is_the_default_and_a_stop_drains(hosts, tiny, tiny_file, tmp_path, stopped):
    with serving_on(hosts, tmp_path, tiny_file, "--dtype=float32") as servers:
        assert "--tp 1 --pp 2" in servers[1].log
        reply = hosts[0].begin(servers[0].generate, ids := prompt(77), 200)
        wait_until(lambda: "Decode batch" in servers[0].log, 60, "the request to run")
        servers[stopped].process.terminate()
        assert not reply.done()
        assert is_exact(decode_errors(tiny, ids, reply.result()))
        assert [server.process.wait(90) for server in servers] == [stopped, 1 - stopped]


def test_hosts_that_differ_are_both_refused(hosts, tiny_file):
    runs = [
        host.begin(run_cli, "serve", *model, *CLUSTER)
        for host, model in zip(hosts, ([tiny_file], []), strict=True)
    ]
    for result in runs:
        assert_refused(result.result(), f"the host {ADDRESSES[1]}: its model is", status=75)


@pytest.mark.parametrize("number", [0, 1])
def test_a_host_that_never_comes_is_named(hosts, number):
    result = hosts[number].do(run_cli, "serve", *CLUSTER, "--start-timeout", 2)
    assert_refused(result, f"Waiting for {ADDRESSES[1 - number]}", status=75)
