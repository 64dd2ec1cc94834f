"""One name for many servers, through the system's own resolver.

Trainers and commands run in a mount namespace whose /etc/hosts is a file of the test's.
"""

import ast
import json
import os
import socket
import subprocess
import sys

import pytest

from servers import PATIENCE, TIED_TO_PARENT, parameters_on, read_line, run_command

NAME = "pool.test"
A, B, C, D = (f"127.0.0.{n}" for n in (2, 3, 10, 11))

# Evaluates each line, so that one import of PyTorch serves every test.
TRAINER = """
import sys, torch, farstep

def start(servers, **options):
    global p, opt
    p = torch.nn.Parameter(torch.ones(6 << 18, dtype=torch.bfloat16))
    opt = farstep.AdamW([p], lr=0.125, weight_decay=0, servers=servers, **options)
    return opt.servers

def step():
    p.grad = torch.ones_like(p)
    opt.step()
    return p.unique().tolist()

for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except farstep.Error as error:
        print(repr(f"{type(error).__name__}: {error}"), flush=True)
"""


class Namespace:
    def __init__(self, hosts):
        self._hosts = hosts
        self.resolve()
        mount = ("sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', str(hosts))
        self.enter = ("unshare", "--map-root-user", "--mount", *mount)

    def resolve(self, *addresses):
        lines = [f"{address} {NAME}\n" for address in addresses]
        self._hosts.write_text("127.0.0.1 localhost\n::1 localhost\n" + "".join(lines))

    def command(self, *args):
        return run_command(*args, program=(*self.enter, "farstep"))

    def listed(self, port, *flags):
        result = self.command("status", f"--servers={NAME}:{port}", "--json", *flags)
        entries = json.loads(result.stdout)["servers"]
        assert result.returncode == any("error" in entry for entry in entries)
        return {entry["address"]: entry.get("error") for entry in entries}


@pytest.fixture(scope="module")
def dns(tmp_path_factory):
    namespace = Namespace(tmp_path_factory.mktemp("dns") / "hosts")
    tried = run_command(program=(*namespace.enter, "true"))
    if tried.returncode != 0:
        pytest.skip(f"needs user and mount namespaces: {tried.stderr}")
    return namespace


@pytest.fixture(scope="module")
def interpreter(dns):
    command = [*TIED_TO_PARENT, *dns.enter, sys.executable, "-c", TRAINER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def evaluate(expression):
            print(expression, file=process.stdin, flush=True)
            return ast.literal_eval(read_line(process))

        yield evaluate


@pytest.fixture
def port():
    with socket.socket() as holder:
        holder.bind((A, 0))
        return holder.getsockname()[1]


@pytest.fixture
def serve(start_server, port):
    return lambda host, *flags: start_server(*flags, listen=f"{host}:{port}")


@pytest.fixture
def trainer(interpreter, start_server):
    """It depends on start_server so that its optimizer closes before the servers stop."""
    yield interpreter
    interpreter("'opt' in globals() and opt.close()")


def checkpoint(folder):
    return f"farstep.Checkpoints({str(folder)!r})"


def pinned(port, *hosts):
    return [f"{NAME}@{host}:{port}" for host in hosts]


def test_a_name_stands_for_all_its_servers_in_the_order_of_their_numbers(dns, trainer, serve, port):
    servers = [serve(host) for host in (A, B, C)]
    dns.resolve(C, A, B, A)
    assert trainer(f"start('{NAME}:{port}')") == pinned(port, A, B, C)
    assert trainer("step()") == [0.875]
    assert parameters_on(servers) == [2 << 18] * 3
    assert dns.listed(port) == dict.fromkeys(pinned(port, A, B, C))


def test_an_address_that_does_not_answer_is_an_error(dns, trainer, serve, port):
    servers = [serve(A), serve(B)]
    dns.resolve(A, B, C)
    said = trainer(f"start('{NAME}:{port}', timeout=1)")
    assert said.startswith(f"UnavailableError: 1 of the 3 servers of {NAME}:{port} cannot be used")
    assert f"{NAME}@{C}:{port}" in said
    assert parameters_on(servers) == [0, 0]
    assert [bool(error) for error in dns.listed(port, "--timeout=1").values()] == [0, 0, 1]


def test_the_addresses_of_one_server_count_once(dns, trainer, serve, port):
    serve("0.0.0.0", "--insecure")
    dns.resolve(A, B)
    assert trainer(f"start('{NAME}:{port}')") == [f"{NAME}:{port}"]
    assert trainer("step()") == [0.875]


def test_a_family_that_does_not_answer_is_passed_over_only_if_the_other_may_cover_it(
    dns, serve, port
):
    serve(A)
    dns.resolve("::1", A)
    assert dns.listed(port) == {f"{NAME}:{port}": None}
    serve(B)
    dns.resolve("::1", A, B)
    assert dns.listed(port) == dict.fromkeys(pinned(port, A, B))
    dns.resolve("::1", C)
    assert all(dns.listed(port, "--timeout=0.3").values())


def test_localhost_is_one_server(trainer, serve, port):
    serve("127.0.0.1")
    assert trainer(f"start('localhost:{port}')") == [f"localhost:{port}"]


@pytest.mark.parametrize(
    ("subject", "admitted"), [(f"DNS:{NAME}", True), (f"IP:{A},IP:{B}", False)]
)
def test_certificates_are_checked_against_the_name(dns, serve, port, tmp_path, subject, admitted):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    request += f" -subj /CN=server -keyout key -out cert -addext subjectAltName={subject}"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    for host in (A, B):
        serve(host, f"--tls-cert={tmp_path}/cert", f"--tls-key={tmp_path}/key")
    dns.resolve(A, B)
    listed = dns.listed(port, f"--tls-ca={tmp_path}/cert", f"--timeout={10 if admitted else 0.5}")
    assert list(listed) == pinned(port, A, B)
    assert [error is None for error in listed.values()] == [admitted] * 2


def test_a_resume_keeps_to_the_jobs_servers_when_the_name_has_more(
    dns, trainer, serve, port, tmp_path
):
    servers = [serve(host) for host in (A, B, C)]
    start = f"start('{NAME}:{port}', job='run', resume='auto', checkpoint={checkpoint(tmp_path)})"
    dns.resolve(B, C)
    trainer(start)
    trainer("step(), opt.save(), step(), opt.close()")
    dns.resolve(C, B, A)
    assert trainer(start) == pinned(port, B, C)
    assert trainer("opt.restored_from, step(), opt.close()")[:2] == (None, [0.625])

    moved = dns.command("job", "move", "run", f"--servers={NAME}:{port}", f"--to={NAME}:{port}")
    assert moved.returncode == 0, moved.stderr
    assert parameters_on(servers) == [2 << 18] * 3
    dns.resolve(A, B)
    assert trainer(start) == pinned(port, A, B, C)


def test_a_job_is_restored_on_servers_that_come_back_elsewhere(dns, trainer, serve, port, tmp_path):
    _, lost = serve(A), serve(B)
    start = f"start('{NAME}:{port}', job='run', resume='auto', checkpoint={checkpoint(tmp_path)})"
    dns.resolve(A, B)
    trainer(start)
    trainer("step(), opt.save(), step(), opt.close()")
    lost.kill()
    serve(D)
    dns.resolve(D, A)
    assert trainer(start) == pinned(port, A, D)
    assert trainer("step()") == [0.75]


def test_a_running_job_spreads_over_a_name_that_had_one_server(dns, trainer, serve, port):
    servers = [serve(A), serve(B)]
    dns.resolve(B)
    assert trainer(f"start('{NAME}:{port}', job='run')") == [f"{NAME}:{port}"]
    # New connections by name now reach the newcomer first.
    dns.resolve(A, B)
    move = ("job", "move", "run", f"--servers={NAME}:{port}", f"--to={NAME}:{port}")
    with subprocess.Popen([*dns.enter, "farstep", *move], stderr=subprocess.PIPE) as command:
        assert b"waiting" in command.stderr.readline()
        assert trainer("step()") == [0.875]
        assert command.wait(PATIENCE) == 0, command.stderr.read()
    assert trainer("opt.servers, step()") == (pinned(port, A, B), [0.75])
    assert parameters_on(servers) == [3 << 18] * 2


def test_other_ranks_reach_the_leaders_servers_whatever_they_resolve(dns, serve, port, tmp_path):
    servers = [serve(A), serve(B)]
    dns.resolve(A, B)
    program = f"""
import sys, torch, farstep
place = dict(rank=int(sys.argv[1]), world_size=2)
torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", **place)
p = torch.nn.Parameter(torch.ones(4 << 18, dtype=torch.bfloat16))
with farstep.AdamW([p], lr=0.125, weight_decay=0, servers="{NAME}:{port}", job="run") as opt:
    p.grad = torch.ones_like(p)
    opt.step()
    assert opt.servers == {pinned(port, A, B)} and p.unique().tolist() == [0.875]
"""
    other = Namespace(tmp_path / "hosts")
    other.resolve(C)
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [*TIED_TO_PARENT, *view.enter, sys.executable, "-c", program, rank], env=env
        )
        for view, rank in ((dns, "0"), (other, "1"))
    ]
    assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    assert parameters_on(servers) == [2 << 18] * 2


def test_a_name_that_only_the_systems_resolver_knows_is_reached(dns):
    # getaddrinfo reads 127.1 as 127.0.0.1. To gRPC it is a name, and here there is no DNS.
    script = """
        ip link set lo up
        farstep serve --listen=127.0.0.1:7070 --memory=1MiB >/dev/null &
        farstep status --servers=127.1:7070 --timeout=20
        result=$?
        kill $!
        exit $result
    """
    result = run_command("-c", script, program=(*dns.enter, "unshare", "--net", "sh"))
    assert result.returncode == 0, result.stdout + result.stderr
