"""The chart: Helm's checks, Kubernetes' schemas, and real servers run as its pods describe."""

import base64
import json
import sys

import kubernetes_validate
import pytest
import tomllib
import yaml
from hosts import DEPLOY, GIB, REPOSITORY, attempt, run, shard_owners

CHART = DEPLOY / "helm/farstep"
SERVICE = "opt-farstep.ml.svc"
EVERYTHING = {
    "replicas": 5,
    "image": {"repository": "team/farstep", "tag": "1", "pullSecrets": ["pull"]},
    "memory": "2Ti",
    "extraResources": {"rdma/hca": 1},
    "port": 7171,
    "token": {"existingSecret": "word"},
    "readToken": {"existingSecret": "lesser-word"},
    "tls": {"existingSecret": "certificate", "mutual": True, "peers": True},
    "updateStrategy": "RollingUpdate",
    "checkpoints": {"enabled": True, "storageClass": "shared"},
    "spill": {"enabled": True, "storageClass": "nvme"},
    "podSecurityContext": {"seccompProfile": {"type": "Unconfined"}},
    "extraArgs": ["--ucx"],
    "extraEnv": [{"name": "UCX_NET_DEVICES", "value": "mlx5_0:1"}],
    "networkPolicy": {"enabled": True},
    "podAnnotations": {"team": "ml"},
    "priorityClassName": "high",
    "nodeSelector": {"memory": "large"},
    "tolerations": [{"key": "memory", "operator": "Exists"}],
    "affinity": {"podAffinity": {}},
}
LEAST = {
    "metrics": {"enabled": False},
    "blockEvictions": False,
    "separateNodes": True,
    "checkpoints": {"enabled": True, "existingClaim": "data"},
}
# What the kubelet does for each kind of probe.
PROBES = {
    "grpc": "import grpc, sys; from grpc_health.v1.health_pb2 import HealthCheckRequest as Request;"
    "from grpc_health.v1.health_pb2_grpc import HealthStub;"
    "stub = HealthStub(grpc.insecure_channel(':'.join(sys.argv[1:])));"
    "reply = stub.Check(Request(), timeout=60); assert reply.status == reply.SERVING",
    "tcpSocket": "import socket, sys; socket.create_connection(tuple(sys.argv[1:])).close()",
}


def template(values, release="opt"):
    command = ["helm", "template", release, CHART, "--namespace=ml", "--values=-"]
    return attempt(*command, input=json.dumps(values))


def render(values, release="opt"):
    result = template(values, release)
    assert result.returncode == 0, result.stderr
    return {item["kind"]: item for item in yaml.safe_load_all(result.stdout) if item}


def container_of(objects):
    (container,) = objects["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    return container


def start_pods(objects, image, network, volumes):
    """Probes each, and returns a way to run commands in one. `volumes` has their folders."""
    stateful_set, service = objects["StatefulSet"]["spec"], objects["Service"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == stateful_set["template"]["metadata"]["labels"]
    assert service["metadata"]["name"] == stateful_set["serviceName"]
    name = "{name}.{namespace}.svc".format(**service["metadata"])

    pod, container = stateful_set["template"]["spec"], container_of(objects)
    sources = {}
    for volume in pod["volumes"]:
        (source,) = (volume.get("secret") or volume["persistentVolumeClaim"]).values()
        sources[volume["name"]] = volumes[volume["name"], source]
    mounts = {mount["mountPath"]: sources[mount["name"]] for mount in container["volumeMounts"]}
    environment = {entry["name"]: entry["value"] for entry in container["env"]}
    user = pod["securityContext"]["runAsUser"], pod["securityContext"]["runAsGroup"]

    kubelet = network.add("kubelet")
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    ((kind, port),) = {(k, probe[k]["port"]) for probe in probes for k in PROBES if k in probe}
    hosts = [network.add(f"pod-{index}", name) for index in range(stateful_set["replicas"])]
    for host in hosts:
        image.serve(host, container["args"], environment, mounts, user)
        run(*kubelet.command(sys.executable, "-c", PROBES[kind], host.name, str(port)))

    def in_pod(*command, pod=0, how=run):
        return how(*image.command(hosts[pod], command, environment, mounts, user))

    return in_pod


@pytest.mark.parametrize("values", [{}, EVERYTHING, LEAST], ids=["defaults", "everything", "least"])
def test_the_chart_passes_lint_and_kubernetes_schemas(values):
    run("helm", "lint", "--strict", CHART, "--values=-", input=json.dumps(values))
    objects = render(values, release="a" * 53)
    assert len(objects["StatefulSet"]["metadata"]["name"]) <= 52
    oldest = yaml.safe_load((CHART / "Chart.yaml").read_text())["kubeVersion"][2:].split("-")[0]
    for item in objects.values():
        for version in (oldest, kubernetes_validate.utils.latest_version()):
            kubernetes_validate.validate(item, version, strict=True)


def test_the_read_only_token_is_mounted_where_the_server_looks_for_it():
    assert not any("read-token" in word for word in container_of(render({}))["args"])
    objects = render({"readToken": {"existingSecret": "lesser-word"}})
    container, pod = container_of(objects), objects["StatefulSet"]["spec"]["template"]["spec"]
    (name,) = (v["name"] for v in pod["volumes"] if v["secret"]["secretName"] == "lesser-word")
    (folder,) = (mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == name)
    assert f"--read-token-file={folder}/token" in container["args"]


def test_the_schemas_catch_a_misspelt_field():
    objects = render({})
    container_of(objects)["livenesProbe"] = {}
    version = kubernetes_validate.utils.latest_version()
    with pytest.raises(kubernetes_validate.ValidationError, match="livenesProbe"):
        kubernetes_validate.validate(objects["StatefulSet"], version, strict=True)


def test_the_chart_has_the_products_version():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    assert container_of(render({}))["image"] == f"farstep:{version}"
    manual = (REPOSITORY / "deploy/README.md").read_text()
    assert f"docker push REGISTRY/farstep:{version}" in manual


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replica": 3}, "replica"),
        ({"memory": "64GB"}, "memory"),
        ({"memory": "3Gi"}, "at least 4Gi"),
        ({"extraResources": {"memory": "1Gi"}}, "memory"),
        ({"tls": {"mutual": True}}, "tls.mutual needs tls.existingSecret"),
        ({"tls": {"peers": True}}, "tls.peers needs tls.existingSecret"),
        ({"updateStrategy": "RollingUpdate", "drain": {"enabled": False}}, "needs drain.enabled"),
        ({"spill": {"enabled": True}}, "spill needs io_uring"),
        ({**EVERYTHING, **LEAST}, "set podSecurityContext.fsGroup"),
        ({"readToken": {"existingSecret": "opt-farstep"}}, "readToken.existingSecret must not"),
        ({"port": 9070}, "metrics.port must differ"),
        ({"networkPolicy": {"enabled": True, "trainers": []}}, "trainers"),
    ],
)
def test_bad_values_are_refused_by_name(values, message):
    result = template(values)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize(("memory", "gib"), [("4Gi", 4), ("200Gi", 200), ("12Ti", 12 * 1024)])
def test_the_budget_leaves_room_within_the_pods_limit(memory, gib):
    container = container_of(render({"memory": memory}))
    assert container["resources"]["requests"] == container["resources"]["limits"]
    assert container["resources"]["limits"]["memory"] == memory
    (flag,) = (word for word in container["args"] if word.startswith("--memory="))
    budget = int(flag.removeprefix("--memory=").removesuffix("MiB")) / 1024
    assert budget == pytest.approx(gib * 0.99 - 3, abs=0.001)


@pytest.mark.parametrize(("values", "host"), [({}, "0.0.0.0"), ({"host": "[::]"}, "[::]")])
def test_metrics_can_listen_on_ipv6(values, host):
    assert f"--metrics-listen={host}:9070" in container_of(render({"metrics": values}))["args"]


def test_an_existing_claim_gets_no_fs_group_unless_one_is_given():
    def group(values):
        pod = render(values)["StatefulSet"]["spec"]["template"]["spec"]
        return pod["securityContext"].get("fsGroup")

    assert group(EVERYTHING) == 7070
    assert group(LEAST) is None
    assert group({**LEAST, "podSecurityContext": {"fsGroup": 1000}}) == 1000


def test_pods_are_evicted_one_at_a_time_and_have_time_to_drain():
    def allowed(values):
        return render(values).get("PodDisruptionBudget", {}).get("spec", {}).get("maxUnavailable")

    assert allowed({}) == 0
    assert allowed({"blockEvictions": False}) == 1
    assert allowed({"blockEvictions": False, "drain": {"enabled": False}}) is None
    assert "lifecycle" not in container_of(render({"drain": {"enabled": False}}))
    objects = render({"drain": {"seconds": 900}})
    assert "--wait=900" in container_of(objects)["lifecycle"]["preStop"]["exec"]["command"]
    assert objects["StatefulSet"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > 900


def test_the_network_policy_admits_the_servers_own_calls():
    trainers = {"podSelector": {"matchLabels": {"role": "trainer"}}}
    objects = render({"networkPolicy": {"enabled": True, "trainers": [trainers]}})
    own = {"podSelector": objects["StatefulSet"]["spec"]["selector"]}
    assert objects["NetworkPolicy"]["spec"]["ingress"][0]["from"] == [own, trainers]


def test_a_trainer_reaches_every_pod_by_the_services_name(image, network):
    objects = render({"memory": "5Gi", "cpus": 3, "checkpoints": {"enabled": True}})
    secret, claim = network.folder / "secret", network.folder / "claim"
    secret.mkdir()
    for key, value in objects["Secret"]["data"].items():
        (secret / key).write_bytes(base64.b64decode(value))
    assert render({})["Secret"]["data"] != objects["Secret"]["data"]
    # As the kubelet prepares a volume for `fsGroup`.
    group = objects["StatefulSet"]["spec"]["template"]["spec"]["securityContext"]["fsGroup"]
    run("install", "--directory", "--mode=2775", f"--group={group}", claim)
    volumes = {
        ("token", objects["Secret"]["metadata"]["name"]): secret,
        ("checkpoints", objects["PersistentVolumeClaim"]["metadata"]["name"]): claim,
    }
    in_pod = start_pods(objects, image, network, volumes)

    servers = json.loads(in_pod("farstep", "status", "--json"))["servers"]
    assert [server["threads"] for server in servers] == [3, 3]
    assert all(GIB < server["memory_budget"] < 2 * GIB for server in servers)
    trainer = network.add("trainer")
    client = {"FARSTEP_SERVERS": f"{SERVICE}:7070", "FARSTEP_TOKEN_FILE": secret / "token"}
    assert len(trainer.train(client, "--save=/checkpoints/a", mounts={"/checkpoints": claim})) == 2
    assert shard_owners(claim / "a") == [7070, 7070]
    port = objects["StatefulSet"]["spec"]["template"]["metadata"]["annotations"][
        "prometheus.io/port"
    ]
    assert "farstep_" in trainer.fetch(f"http://pod-1:{port}/metrics")


def start_pods_with_tls(image, network, token, replicas, **tls):
    """Returns the objects, a way to run commands in a pod, and the folder of the secrets."""
    values = {"memory": "4Gi", "replicas": replicas, "token": {"existingSecret": "word"}}
    objects = render({**values, "tls": {"existingSecret": "certificate", **tls}})
    assert "Secret" not in objects
    files = network.folder / "secret"
    files.mkdir()
    token.rename(files / "token")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2"
    signed = f"-CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:{SERVICE}"
    for name, flags in (("ca", ""), ("tls", signed)):
        command = f"{request} -subj /CN={name} -keyout {name}.key -out {name}.crt {flags}"
        run(*command.split(), cwd=files)
    (files / "tls.key").chmod(0o644)
    volumes = {("token", "word"): files, ("tls", "certificate"): files}
    return objects, start_pods(objects, image, network, volumes), files


def test_pods_with_mutual_tls_pass_their_probes_and_serve(image, network, token):
    _, in_pod, files = start_pods_with_tls(image, network, token, 2, mutual=True)
    assert len(json.loads(in_pod("farstep", "status", "--json"))["servers"]) == 2

    trainer = network.add("trainer")
    client = {"FARSTEP_SERVERS": f"{SERVICE}:7070", "FARSTEP_TOKEN_FILE": files / "token"}
    client["FARSTEP_TLS_CA"] = files / "ca.crt"
    assert attempt(*trainer.command("farstep", "status", environment=client)).returncode == 1
    client |= {"FARSTEP_TLS_CERT": files / "tls.crt", "FARSTEP_TLS_KEY": files / "tls.key"}
    assert len(trainer.status(client)) == 2


def test_pods_hand_their_jobs_on_before_they_stop_and_the_last_gives_up(image, network, token):
    objects, in_pod, files = start_pods_with_tls(image, network, token, 3, peers=True)
    client = {"FARSTEP_SERVERS": f"{SERVICE}:7070", "FARSTEP_TOKEN_FILE": files / "token"}
    client["FARSTEP_TLS_CA"] = files / "ca.crt"
    trainer = network.add("trainer")
    trainer.train(client, "--job=plain")
    trainer.train(client | {"FARSTEP_JOB_REPLICAS": "2"}, "--job=twice")
    hook = container_of(objects)["lifecycle"]["preStop"]["exec"]["command"]
    for pod, health in enumerate(["redundant", "degraded"]):
        in_pod(*hook, pod=pod)
        jobs = [server["jobs"] for server in trainer.status(client)]
        assert sorted(map(len, jobs)) == [0] * (pod + 1) + [2] * (2 - pod)
        assert sum(job["parameters"] for own in jobs for job in own) == 2 << 20
        assert max(jobs, key=len)[0]["step"] == 1
        assert health in in_pod("farstep", "status")
    last = in_pod(*hook, pod=2, how=attempt)
    assert last.returncode == 1
    assert "no server of --to takes jobs" in last.stderr
