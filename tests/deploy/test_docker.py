"""The Dockerfile and the Compose file, without a Docker engine."""

import json
import os

import pytest
from hosts import DEPLOY, GIB, REPOSITORY, attempt, run, shard_owners

COMPOSE = ["docker-compose", f"--file={DEPLOY}/compose.yaml", "config", "--format=json"]


def compose(**variables):
    return attempt(*COMPOSE, env={"PATH": os.environ["PATH"], **variables})


def test_the_image_holds_no_token_and_does_not_serve_without_one(image, network):
    assert not (image.root / "etc/farstep").exists()
    assert not (image.root / "usr/bin/gcc").exists()
    default = [*image.config["Entrypoint"], *image.config["Cmd"]]
    result = attempt(*image.command(network.add("container"), default, {}, {}))
    assert result.returncode == 1
    assert "whoever can reach 0.0.0.0:7070" in result.stderr


def test_compose_asks_for_a_token():
    result = compose()
    assert result.returncode != 0
    assert "FARSTEP_TOKEN_FILE" in result.stderr


def test_a_second_file_adds_the_read_only_token():
    command = [*COMPOSE[:2], f"--file={DEPLOY}/compose.readers.yaml", *COMPOSE[2:]]
    files = {"FARSTEP_TOKEN_FILE": "/full", "FARSTEP_READ_TOKEN_FILE": "/lesser"}
    project = json.loads(run(*command, env={"PATH": os.environ["PATH"], **files}))
    (service,) = project["services"].values()
    mounted = {s["target"]: project["secrets"][s["source"]]["file"] for s in service["secrets"]}
    assert mounted[service["environment"]["FARSTEP_SERVE_TOKEN_FILE"]] == "/full"
    assert mounted[service["environment"]["FARSTEP_SERVE_READ_TOKEN_FILE"]] == "/lesser"


def test_a_trainer_reaches_every_replica_by_the_services_name(image, network, token):
    result = compose(FARSTEP_TOKEN_FILE=token, FARSTEP_REPLICAS="3", FARSTEP_MEMORY_LIMIT="5g")
    assert (result.returncode, result.stderr) == (0, "")
    project = json.loads(result.stdout)
    ((name, service),) = project["services"].items()
    assert service["build"] == {"context": str(REPOSITORY), "dockerfile": "deploy/Dockerfile"}
    assert int(service["mem_limit"]) == int(service["memswap_limit"]) == 5 * GIB
    assert service["environment"]["FARSTEP_SERVE_RESERVE"] == "3GiB"  # As in the chart.

    # A new volume starts as a copy of the image's folder.
    (path,) = (volume["target"] for volume in service["volumes"])
    volume = network.folder / "volume"
    run("cp", "--archive", f"{image.root}{path}", volume)
    mounts = {path: volume}
    for secret in service["secrets"]:
        mounts[secret["target"]] = project["secrets"][secret["source"]]["file"]
    for index in range(service["deploy"]["replicas"]):
        host = network.add(f"replica-{index}", name)
        image.serve(host, service["command"], service["environment"], mounts)
        run(
            *image.command(host, service["healthcheck"]["test"][1:], service["environment"], mounts)
        )

    trainer = network.add("trainer")
    volume.chmod(0o2775)
    client = {"FARSTEP_SERVERS": f"{name}:7070", "FARSTEP_TOKEN_FILE": token}
    assert len(trainer.train(client, f"--save={path}/a", mounts={path: volume})) == 3
    assert shard_owners(volume / "a") == [7070] * 3
    assert "farstep_" in trainer.fetch("http://replica-0:9070/metrics")


@pytest.mark.large
@pytest.mark.timeout(3600)
def test_the_whole_dockerfile_builds_an_image_that_serves(build_image, network, token):
    cache = run("ccache", "--get-config", "cache_dir")
    image = build_image(f"--volume={cache}:/root/.cache/ccache", timeout=3000)
    image.serve(network.add("server"), ["serve", "--token-file=/token"], {}, {"/token": token})
    client = {"FARSTEP_SERVERS": "server:7070", "FARSTEP_TOKEN_FILE": token}
    assert network.add("trainer").train(client) == ["server:7070"]
