"""The flags of `farstep serve` from the environment and from a file, and its JSON log."""

import json
import os
import re
from datetime import datetime, timezone

import pytest

from servers import MIB, PATIENCE, run_command
from tensors import ones

ANY_PORT = ("--listen", "127.0.0.1:0")


def variable(key):
    return "FARSTEP_SERVE_" + key.upper().replace("-", "_")


@pytest.fixture
def config(tmp_path):
    def write(text, name="my server.toml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(path)

    return write


def refusal(*args, env=None):
    result = run_command("serve", *args, env=env)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def test_every_flag_in_the_help_is_read_from_both_sources(config):
    keys = set(re.findall(r"^ +--([a-z-]+)", run_command("serve", "--help").stdout, re.MULTILINE))
    assert {"listen", "no-shm", "metrics-listen", "config"} <= keys
    # No flag takes this: it is no number, address, choice or truth value, nor a path that works.
    bad = "/dev/null/bad"
    for key in keys - {"config", "failure-domain"}:  # Any text names a domain.
        others = ["--tls-key", "/dev/null"] * (key == "tls-cert")
        if key == "tls-key":
            others = ["--tls-cert", config("-----BEGIN CERTIFICATE-----", "cert.pem")]
        others += ANY_PORT * (key != "listen")
        assert "/dev/null" in refusal(*others, env={variable(key): bad}), key
        assert variable(key) + ": the value is empty" in refusal(env={variable(key): ""})
        said = refusal(*others, "--config", config(f'{key} = "{bad}"'))
        assert "/dev/null" in said, key
        assert "no key" not in said


def test_the_command_line_beats_the_environment_which_beats_the_file(start_server, config):
    path = config('threads = 1\nmemory = "64MiB"\nisa = "scalar"\nno-shm = true\nucx = true\n')
    env = {
        "FARSTEP_CONFIG": path,
        "FARSTEP_SERVE_THREADS": "2",
        "FARSTEP_SERVE_MEMORY": "128MiB",
        "FARSTEP_SERVE_UCX": "false",
    }
    entry = start_server("--threads=3", memory=None, env=env).status()
    assert (entry["threads"], entry["memory_budget"], entry["isa"]) == (3, 128 * MIB, "scalar")
    assert entry["transports"] == ["grpc"]


def test_the_flag_names_the_file_before_the_variable_does(start_server, config):
    server = start_server("--config", config("threads = 5"), env={"FARSTEP_CONFIG": "absent"})
    assert server.status()["threads"] == 5


@pytest.mark.parametrize(
    ("threads", "memory"),
    [("010", "2_000_000_000"), ("1_0", "2e9"), ("10.0", "2_000MB"), ("0xA", "+02000000000")],
)
def test_numbers_read_as_people_write_them_from_every_source(start_server, config, threads, memory):
    values = {"threads": threads, "memory": memory, "abandon-after": "1_000"}
    for flags, env in (
        ([f"--{key}={value}" for key, value in values.items()], {}),
        ([], {variable(key): value for key, value in values.items()}),
        (["--config", config("\n".join(f"{key} = {value}" for key, value in values.items()))], {}),
    ):
        entry = start_server(*flags, memory=None, env=env).status()
        assert (entry["threads"], entry["memory_budget"]) == (10, 2_000_000_000)


def test_the_other_commands_read_numbers_alike():
    flags = ("--nodes", "--gpus", "--micro-batches", "--server-count", "--step-time")
    plain, padded, grouped = (
        run_command("plan", "7B", "--json", f"--link={ten}Gb/s", *(f"{f}={ten}" for f in flags))
        for ten in ("10", "010", "1_0")
    )
    assert plain.returncode == 0, plain.stderr
    assert plain.stdout == padded.stdout == grouped.stdout


def test_a_file_from_windows_with_comments_reads_as_a_clean_one(start_server, config, tmp_path):
    folder = tmp_path / "run #1, é = x"
    text = f"\ufeff# It's ours\r\n\r\n\t\"data-dir\"='{folder}' # \"here\r\nmemory = 1048576#\r\n"
    assert start_server("--config", config(text), memory=None).status()["memory_budget"] == MIB
    assert folder.is_dir()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("\n\ntoken_file = 't'", "line 3: there is no key 'token_file'; the keys are .*token-file"),
        ("config = 'other.toml'", "there is no key 'config'"),
        ("[serve]\nthreads = 1", "line 1: .* in no table"),
        ("insecure", "'insecure' is not KEY = VALUE"),
        ("threads = 1\nthreads = 2", "line 2: threads is given twice"),
        ("threads = 0", "line 1: threads: .*0"),
        ("threads = 1.5", "line 1: threads: .*1.5"),
        ("threads = 1__0", "line 1: threads: .*1__0"),
        ("memory = nan", "nan is not a size"),
        ("memory = 2 GiB", "memory takes one value"),
        ("insecure = 'perhaps'", "insecure: 'perhaps' is not true or false"),
        ('token-file = ""', "token-file: the value is empty"),
        ('data-dir = "a\\tb"', "escapes are not read"),
        ("data-dir = \u201ca\u201d", "column 12 has a curly quote"),
        ('data-dir = "a', "a quote is not closed"),
        ('\ndata-dir = """a"""', "line 2: triple quotes are not read"),
        ("data-dir = '''\na'''", "line 1: triple quotes are not read"),
        ('data-dir = "~/a"', "line 1: data-dir: only a shell expands the ~ of '~/a'"),
        ("threads = 1".encode("utf-16"), "is not in UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_place(config, text, said):
    assert re.search(f"my server.toml.*{said}", refusal(*ANY_PORT, "--config", config(text)))


def test_a_missing_file_is_an_error():
    assert "absent.toml" in refusal(*ANY_PORT, env={"FARSTEP_CONFIG": "absent.toml"})


def test_a_bad_variable_is_named_and_bothers_no_other_command(server):
    env = {"FARSTEP_SERVE_THREADS": "0"}
    assert "FARSTEP_SERVE_THREADS" in refusal(*ANY_PORT, env=env)
    assert run_command("status", "--servers", server.address, env=env).returncode == 0


def test_a_data_folder_that_cannot_be_written_is_a_warning(start_server, tmp_path):
    # Root would write anywhere.
    plain = ("setpriv", "--bounding-set=-dac_override") * (os.geteuid() == 0)
    for mode, warned in ((0o555, True), (0o700, False)):
        tmp_path.chmod(mode)
        server = start_server(f"--data-dir={tmp_path}", program=(*plain, "farstep"))
        assert ("cannot be written" in server.log()) == warned


def test_false_does_not_turn_insecure_on():
    assert "--token-file" in refusal("--listen=0.0.0.0:0", env={"FARSTEP_SERVE_INSECURE": "false"})


def test_the_json_log_has_one_object_a_line(adamw, start_server):
    env = {"FARSTEP_SERVE_MEMROY": "1GiB", "TZ": "XYZ-9"}
    server = start_server("--log-format=json", env=env)
    adamw([ones(1)], servers=server.address, job='a "b" \\ {c} %v é').close()
    server.process.terminate()
    server.process.wait(PATIENCE)
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert all(list(line) == ["time", "level", "message"] for line in lines)
    assert lines[0]["level"] == "warning"
    assert "FARSTEP_SERVE_MEMROY is set, but names no flag" in lines[0]["message"]
    assert any("{c} %v é': created" in line["message"] for line in lines)
    logged = datetime.strptime(lines[-1]["time"], "%Y-%m-%dT%H:%M:%S.%f%z")
    assert abs((datetime.now(timezone.utc) - logged).total_seconds()) < 3600
