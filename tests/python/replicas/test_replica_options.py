"""How `replicas`, `spares` and `failover` get to a job, and which values are refused."""

import json

import pytest
from replicated import Model, Run, is_redundant_on

import farstep
from farstep._frameworks import command
from farstep._run.arguments import parse
from ranks.launch import launch
from tensors import ones


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"replicas": value}, "replicas must be 1 or 2") for value in (0, 3, True, 2.0, "2")),
        *(({"failover": value}, "failover must be") for value in (0, -1, True, None, "3")),
        ({"spares": 7070}, "spares must be"),
        ({"spares": "127.0.0.1:1"}, "pass replicas=2"),
        ({"replicas": 2}, "embedded server.*pass servers="),
    ],
)
def test_mistakes_are_refused_with_the_fix(options, message):
    with pytest.raises(farstep.UsageError, match=message):
        farstep.AdamW([ones(1)], **options)


def test_one_server_is_too_few(adamw, server):
    with pytest.raises(farstep.UsageError, match="at least two servers"):
        adamw([ones(1)], servers=server.address, replicas=2)
    assert server.jobs() == []


def test_the_environment_gives_what_the_script_leaves_out(cluster, start_run, adamw, monkeypatch):
    servers = cluster.start(3)
    monkeypatch.setenv("FARSTEP_JOB_REPLICAS", "yes")
    with pytest.raises(
        farstep.UsageError, match=r"\$FARSTEP_JOB_REPLICAS must be 1 or 2, not 'yes'"
    ):
        adamw([ones(1)])
    monkeypatch.setenv("FARSTEP_JOB_REPLICAS", "2")
    monkeypatch.setenv("FARSTEP_SPARES", f" {servers[2]},")
    assert adamw([ones(1)], replicas=1).servers == []
    run = start_run(servers[:2], replicas=None)
    run.train(fault=cluster[0].kill)
    run.rebuild(servers[1:])


@pytest.mark.parametrize("source", ["arguments", "environment"])
def test_an_integration_passes_them_on(cluster, source, monkeypatch):
    servers, model = cluster.start(3), Model()
    options = {"replicas": 2, "spares": servers[2]}
    if source == "environment":
        monkeypatch.setenv("FARSTEP_JOB_REPLICAS", str(options.pop("replicas")))
        monkeypatch.setenv("FARSTEP_SPARES", options.pop("spares"))
    own = farstep.AdamW(model.parameters(), servers=servers[:2])
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    engine = farstep.from_deepspeed_config(
        model, config, optimizer=own, servers=servers[:2], failover=0.5, **options
    )
    with engine.optimizer as optimizer:
        cluster[0].kill()
        while not is_redundant_on(servers[1:]):
            engine.backward(engine(0))
            engine.step()
        assert (optimizer.servers, optimizer._settings.failover) == (servers[1:], 0.5)


def test_farstep_run_has_them(capsys, monkeypatch):
    words = "--servers a:1,b:1 --replicas 2 --spares c:1,d:1 --failover 1.5 -mtrain"
    options = parse(words.split()).options
    listed = {"servers": ["a:1", "b:1"], "spares": ["c:1", "d:1"]}
    assert options == {"replicas": 2, "failover": 1.5, **listed}
    monkeypatch.setenv(command.VARIABLE, json.dumps({"options": options}))
    assert command.with_options({"spares": "c:1, d:1"}) == options
    with pytest.raises(farstep.UsageError, match="the script passes replicas=1"):
        command.with_options({"replicas": 1})
    for mistake, said in (("2", "pass --servers"), ("3", "must be 1 or 2")):
        with pytest.raises(SystemExit):
            parse(["--replicas", mistake, "-mtrain"])
        assert said in capsys.readouterr().err


def disagree(rank, servers):
    for name in ("replicas", "failover"):
        with pytest.raises(farstep.UsageError, match=f"{name}=.*give every rank the same"):
            Run(servers, **{name: 1 + rank})


def test_ranks_must_agree(cluster):
    outcomes = launch(disagree, [2], options={"servers": cluster.start(2)})
    assert [outcome.trace or outcome.error for outcome in outcomes.values()] == ["", ""]
