"""Programs written against the release still find all that it offered. Additions are fine."""

import importlib
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import interface
import pytest
from stored import DATA, ROOT, batch, make_engine, make_model

import farstep
from servers import run_command


def recorded(part):
    facts = set((DATA / f"{part}.txt").read_text().splitlines())
    assert facts
    return facts


def subject(fact):
    return re.split(r" (?:takes|requires|exists)\b", fact)[0]


@pytest.mark.parametrize(
    ("part", "facts"),
    [
        ("python", lambda: interface.python_facts(inherited=True)),
        ("commands", interface.command_facts),
        ("rpcs", lambda: interface.rpc_facts(ROOT)),
    ],
)
def test_nothing_is_gone_changed_or_newly_required(part, facts):
    released, today = recorded(part), set(facts())
    assert sorted(released - today) == []
    known = set(map(subject, released))
    assert [
        fact for fact in today - released if " requires " in fact and subject(fact) in known
    ] == []


def test_each_message_between_ranks_keeps_its_wire_form_under_some_name():
    def by_message(facts):
        messages = defaultdict(set)
        for name, path in (fact.split(" ", 1) for fact in facts):
            messages[name].add(path)
        return messages

    today = by_message(interface.rank_facts(ROOT)).values()
    for name, paths in by_message(recorded("ranks")).items():
        assert min((paths - other for other in today), key=len) == set(), name


def test_the_frameworks_take_the_same_options():
    unset = ("servers", "job", "checkpoint", "credentials", "loss_scale", "spill", "init_from")
    engine = make_engine(
        **dict.fromkeys((*unset, "timeline", "delay_after", "gradient_memory")),
        resume=False,
        max_skips=7,
        timeout=60,
        pin_memory=False,
        transport="auto",
        delta="auto",
        accumulate_on="trainer",
        device_memory="1MiB",
        gather=True,
    )
    with engine.optimizer:
        engine.backward(engine(batch()).sum())
        engine.step()
        assert engine.optimizer.last_step.step == 1


def test_the_private_modules_that_cannot_move_still_import():
    errors = importlib.import_module("farstep._errors")
    names = re.findall(r"farstep exports (\w*(?:Error|Warning))", "\n".join(recorded("python")))
    assert len(names) == 10
    for name in names:
        assert getattr(errors, name) is getattr(farstep, name)
    assert importlib.import_module("farstep._native").CHUNK == 262_144


@pytest.mark.parametrize(
    "program", [("farstep", "checkpoint", "import"), (sys.executable, "-m", "farstep._zero")]
)
def test_the_importer_takes_a_source_and_then_a_new_folder(program, tmp_path):
    result = run_command(tmp_path / "absent", tmp_path / "out", program=program)
    assert result.returncode == 1
    assert str(tmp_path / "absent") in result.stderr


def test_the_released_command_finds_the_importer(tmp_path, capsys):
    from farstep._zero.command import main

    assert main([str(tmp_path / "absent"), str(tmp_path / "out")]) == 1
    assert str(tmp_path / "absent") in capsys.readouterr().err


def test_a_server_reads_each_setting_from_its_variable_and_from_a_file(tmp_path):
    flags = re.findall(r"farstep serve --(\S+) takes", "\n".join(recorded("commands")))
    keys = set(flags) - {"help", "config"}
    assert len(keys) == 18
    file = tmp_path / "server.toml"
    # Only a setting that is read can be refused for being empty.
    for key in keys:
        variable = "FARSTEP_SERVE_" + key.upper().replace("-", "_")
        file.write_text(f'{key} = ""')
        for env, named in (({variable: ""}, variable), ({"FARSTEP_CONFIG": str(file)}, key)):
            result = run_command("serve", *["--listen=127.0.0.1:0"] * (key != "listen"), env=env)
            assert result.returncode == 1
            assert re.search(f"{named}.* empty", result.stderr)


@pytest.mark.parametrize("name", ["TOKEN_FILE", "TLS_CA", "TLS_CERT", "TLS_KEY"])
def test_a_trainer_reads_its_credentials_from_the_same_variables(
    name, server, monkeypatch, tmp_path
):
    if name in ("TLS_CERT", "TLS_KEY"):
        present = tmp_path / "present"
        present.write_text("-----BEGIN CERTIFICATE-----")
        for other in ("TLS_CA", "TLS_CERT", "TLS_KEY"):
            monkeypatch.setenv(f"FARSTEP_{other}", str(present))
    monkeypatch.setenv(f"FARSTEP_{name}", str(tmp_path / "absent"))
    with pytest.raises(farstep.Error, match="/absent"):
        farstep.AdamW(make_model().parameters(), servers=server.address, timeout=1)


def compile_against_the_headers(source, *flags):
    compiler = os.environ.get("CXX", "c++")
    result = run_command("-std=c++20", "-I", ROOT / "include", source, *flags, program=(compiler,))
    assert result.returncode == 0, result.stderr


def test_the_headers_keep_their_names_types_order_and_defaults(tmp_path):
    compile_against_the_headers(Path(__file__).with_name("headers.cc"), "-o", tmp_path / "check")
    result = run_command(program=(tmp_path / "check",))
    assert (result.stdout, result.returncode) == ("", 0)


def test_the_released_example_compiles():
    compile_against_the_headers(DATA / "train.cc", "-fsyntax-only")
