"""Metrics, with a real Prometheus; the dashboard and the alerts; `farstep status --watch`."""

import json
import math
import re
import signal
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import farstep
from relay import Relay
from servers import CHUNK, MIB, PATIENCE, TIED_TO_PARENT, run_command, wait_until
from tensors import ones, step_with

ROOT = Path(__file__).resolve().parents[3]
MONITORING = ROOT / "deploy/monitoring"
HOSTILE = 'a"} 1 # \\n{{ é'


def get(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=PATIENCE) as reply:
        return reply.read().decode()


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def figures(server):
    """Of a server with at most one job. A phase's time goes by the phase's name."""
    found = {}
    for line in get(server.metrics).splitlines():
        if not line.startswith("farstep_"):
            continue
        name = re.search(r'phase="(\w+)"', line) or re.match(r"farstep_(\w+)", line)
        found[name[1]] = float(line.split()[-1])
    return found


@pytest.fixture
def monitored(start_server):
    def start(*flags, **options):
        server = start_server("--metrics-listen=127.0.0.1:0", *flags, **options)
        server.metrics = server.process.stdout.readline().removeprefix("metrics on ").strip()
        return server

    return start


@pytest.fixture(scope="module")
def tools():
    fetch = [ROOT / "tools/fetch_prometheus.sh"]
    result = subprocess.run(fetch, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        pytest.skip(f"needs Prometheus on the PATH, or from apt: {result.stderr}")
    return Path(result.stdout.strip())


@pytest.fixture
def prometheus(tools, monitored, tmp_path):
    """Yields two servers, and a function that asks a Prometheus which scrapes them."""
    servers = [monitored(), monitored()]
    targets = [urllib.parse.urlsplit(server.metrics).netloc for server in servers]
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(MONITORING / "alerts.yml")],
        "scrape_configs": [{"job_name": "servers", "static_configs": [{"targets": targets}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = [*TIED_TO_PARENT, tools / "prometheus", *flags, "--web.listen-address=127.0.0.1:0"]
    log = tmp_path / "log"
    with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, stderr=output) as process:
        try:
            wait_until(lambda: "ready to receive" in log.read_text(), "Prometheus is ready")
            address = re.search(r'"Listening on".* address=(\S+)', log.read_text())[1]

            def ask(path, **arguments):
                query = urllib.parse.urlencode(arguments)
                return json.loads(get(f"http://{address}/api/v1/{path}?{query}"))["data"]

            yield servers, ask
        finally:
            process.kill()


def test_metrics_count_what_the_trainer_did(adamw, monitored):
    server = monitored()
    opt = adamw(
        [ones(4 * CHUNK)], servers=server.address, lr=1e-5, loss_scale="dynamic", delta=True
    )
    before, began = figures(server), time.monotonic()
    pushed = pulled = 0
    for gradient in (1.0, math.inf, 1.0, 1.0, math.nan, math.nan):
        step_with(opt, gradient)
        pushed += opt.last_step.bytes_pushed
        pulled += opt.last_step.bytes_pulled
    elapsed, after = time.monotonic() - began, figures(server)

    counts = ("step", "steps_total", "skips_total", "skips_in_a_row", "retries_total")
    assert [after[f"job_{name}"] for name in counts] == [3, 3, 3, 2, 0]
    assert after["job_loss_scale"] == opt.last_step.loss_scale / 2
    assert after["job_pushed_bytes_total"] == pushed == 6 * 8 * CHUNK
    assert after["job_pulled_bytes_total"] - before.get("job_pulled_bytes_total", 0) == pulled
    assert pulled < 3 * 8 * CHUNK
    assert all(0 < after[phase] < elapsed for phase in ("push", "decide", "update", "pull"))
    assert after["job_memory_bytes"] == after["memory_used_bytes"] == server.status()["memory_used"]
    assert after["memory_budget_bytes"] == 1024 * MIB
    assert after["job_parameters"] == 4 * CHUNK

    opt.close()
    assert not [name for name in figures(server) if name.startswith("job_")]


def test_a_message_whose_reply_is_lost_counts_as_a_retry(adamw, monitored):
    def cut():
        raise ConnectionError

    server = monitored("--no-shm")
    with closing(Relay(server.address)) as relay:
        opt = adamw([ones(8)], servers=relay.address)
        steps = 0

        def retried():
            nonlocal steps
            step_with(opt, 1.0)
            steps += 1
            # The reply that is cut off may be another call's.
            relay.after("pull", 1, cut)
            return figures(server)["job_retries_total"] > 0

        wait_until(retried, "a push has been repeated")
        assert figures(server)["job_steps_total"] == steps
        assert figures(server)["job_pushed_bytes_total"] == 16 * steps
        opt.close()


@pytest.mark.parametrize("writer", ["servers", "rank 0"])
def test_only_a_whole_checkpoint_renews_the_age(adamw, monitored, tmp_path, writer):
    servers = [monitored(*[f"--data-dir={tmp_path}"] * (writer == "servers")) for _ in range(2)]
    opt = adamw([ones(2 * CHUNK)], servers=[server.address for server in servers])
    step_with(opt, 1.0)
    assert "job_checkpoint_age_seconds" not in figures(servers[0])
    began = time.monotonic()
    opt.save(tmp_path / "good")
    saved = time.monotonic()
    step_with(opt, 1.0)
    # Every shard is written, and then the manifest cannot take its place.
    (tmp_path / "bad/manifest.json/occupied").mkdir(parents=True)
    with pytest.raises(farstep.CheckpointError):
        opt.save(tmp_path / "bad")
    for server in servers:
        least, found = time.monotonic() - saved, figures(server)
        assert least <= found["job_checkpoint_age_seconds"] <= time.monotonic() - began
        assert (found["job_checkpoint_step"], found["job_failed_saves_total"]) == (1, 1)
    opt.save(tmp_path / "good")
    assert [figures(server)["job_checkpoint_step"] for server in servers] == [2, 2]


def test_status_and_the_metrics_show_readers_and_their_lag(adamw, monitored):
    server = monitored()
    opt = adamw([("w", ones(8))], servers=server.address, job="run", publish_every=2)
    step_with(opt, 1.0)
    assert server.jobs()[0]["published_step"] is None
    assert "PUBLISHED" not in run_command("status", "--servers", server.address).stdout

    with ExitStack() as stack:

        def snapshot(label):
            reader = stack.enter_context(farstep.Reader(server.address, job="run", label=label))
            reader.wait(after=opt.last_step.step - 2)
            return stack.enter_context(reader.snapshot())

        step_with(opt, 1.0)
        snapshot(HOSTILE), snapshot("twin")
        for _ in range(2):
            step_with(opt, 1.0)
        list(snapshot("twin"))
        snapshot("held")
        for _ in range(3):
            step_with(opt, 1.0)
        for index in range(20):
            list(snapshot(f"quick {index}"))

        (job,) = server.jobs()
        assert (job["step"], job["published_step"]) == (7, 6)
        assert (job["reader_bytes"], job["leases_lost"]) == (21 * 16, 2)
        seen = sorted((each["label"], each["step"], each["lag"]) for each in job["readers"])
        assert seen[:3] == [(HOSTILE, 2, 4), ("held", 4, 2), ("quick 0", 6, 0)]
        assert seen[-2:] == [("twin", 2, 4), ("twin", 4, 2)]

        text = run_command("status", "--servers", server.address).stdout
        assert re.search(r"\nrun +6 +24 +336 B +2\n", text), text
        assert re.search(r"\nheld +run +4 +2 +\d+ s ago, reading\n", text), text

        found = figures(server)
        names = ("published_step", "readers", "reader_bytes_total", "leases_lost_total")
        assert [found[f"job_{name}"] for name in names] == [6, 24, 21 * 16, 2]
        lags = dict(re.findall(r'lag_steps{.*reader="(.*)"} (\d+)', get(server.metrics)))
        assert (len(lags), lags["twin"], lags["held"]) == (16, "4", "2")


def test_a_taken_metrics_port_stops_the_server_before_it_is_ready(server):
    result = run_command("serve", "--listen=127.0.0.1:0", f"--metrics-listen={server.address}")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot serve metrics on {server.address}" in result.stderr


@pytest.mark.skipif(not has_ipv6(), reason="this host has no IPv6")
@pytest.mark.parametrize("host", ["[::1]", "localhost"])
def test_metrics_are_served_on_ipv6_and_by_name_with_those_of_the_scrapes(start_server, host):
    server = start_server(f"--metrics-listen={host}:0")
    url = server.process.stdout.readline().split()[-1]
    assert url.startswith(f"http://{host}:")
    first, second = get(url), get(url)
    assert "\nfarstep_jobs 0\n" in second
    assert "\nexposer_scrapes_total 1\n" in second
    assert f"\nexposer_transferred_bytes_total {len(first)}\n" in second
    assert "\nexposer_request_latencies_count 1\n" in second


def test_silent_connections_do_not_hold_up_a_scrape(monitored):
    server = monitored()
    port = urllib.parse.urlsplit(server.metrics).port
    with ExitStack() as stack:
        for _ in range(20):
            silent = stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
        assert figures(server)["jobs"] == 0
        assert silent.recv(1) == b""


def test_the_alerts_pass_their_unit_tests(tools):
    result = run_command(
        "test", "rules", MONITORING / "alerts_test.yml", program=[tools / "promtool"]
    )
    assert result.returncode == 0, result.stdout + result.stderr
    alerts = re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text())
    tested = re.findall(r'alertname="(\w+)"', (MONITORING / "alerts_test.yml").read_text())
    assert set(alerts) == set(tested)


def test_prometheus_answers_every_query_of_the_dashboard(adamw, prometheus, tools, tmp_path):
    servers, ask = prometheus
    addresses = [server.address for server in servers]
    opt = adamw([ones(2 * CHUNK)], servers=addresses, job=HOSTILE, early_weights=True)
    step_with(opt, 1.0)
    opt.publish()
    reader = farstep.Reader(addresses, job=HOSTILE, label=HOSTILE)
    list(reader.snapshot())
    opt.save(tmp_path / "saved")

    def query(expression):
        values = {"$__rate_interval": "1m", "$instance": ".*", "$job_name": ".*"}
        expression = re.sub(r"\$\w+", lambda variable: values[variable[0]], expression)
        return ask("query", query=expression)["result"]

    def trained():
        step_with(opt, 1.0)
        return len(query("rate(farstep_job_steps_total[1m]) > 0")) == 2

    wait_until(trained, "Prometheus has seen both servers step")
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            series = query(target["expr"])
            assert series, target["expr"]
            assert all(math.isfinite(float(one["value"][1])) for one in series)
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(series[0]["metric"])
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert ask(f"label/{label}/values", **{"match[]": metric})
    # As `farstep status` shows it.
    assert ask("label/job_name/values") == [HOSTILE.replace("\\", "\\\\").replace('"', '\\"')]

    served = {name for name in ask("label/__name__/values") if name.startswith("farstep_")}
    assert set(re.findall(r"farstep_\w+", (MONITORING / "alerts.yml").read_text())) <= served
    assert set(re.findall(r"farstep_\w+", (MONITORING / "README.md").read_text())) == served
    assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}
    lint = [tools / "promtool", "check", "metrics"]
    # The exposer's series have prometheus-cpp's names.
    own = [line for line in get(servers[0].metrics).splitlines(True) if "farstep_" in line]
    subprocess.run(lint, input="".join(own), text=True, check=True)

    reader.close()
    opt.close(delete=True)
    wait_until(lambda: not query('{job_name!=""}'), "the job's series have ended")


@pytest.fixture
def watch():
    processes = []

    def start(server, *flags):
        command = ["farstep", "status", "--watch", "--interval=0.05", "--timeout=0.5", *flags]
        command += ["--servers", server.address]
        processes.append(
            subprocess.Popen([*TIED_TO_PARENT, *command], stdout=subprocess.PIPE, text=True)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_watch_shows_a_jobs_pace_and_ends_on_an_interrupt(adamw, start_server, watch):
    server = start_server()
    opt = adamw([ones(8)], servers=server.address, job="paced")
    process = watch(server)
    for line in process.stdout:
        if re.match(r"paced .* [\d.]+ s +\d+ s ago$", line):
            break
        step_with(opt, 1.0)
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 0


def test_watch_prints_json_lines_through_a_servers_restart(start_server, watch):
    server = start_server()
    looks = (json.loads(line)["servers"][0] for line in watch(server, "--json").stdout)
    assert next(looks)["jobs"] == []
    server.kill()
    assert any("error" in look for look in looks)
    start_server("--threads=7", listen=server.address)
    assert any(look.get("threads") == 7 for look in looks)
