"""The package's whole life, on a bare system that systemd has booted."""

import json
import re
from pathlib import Path

import pytest
from hosts import SYSTEM_PATH, attempt, run, shard_owners, wait_until

INSTALL = "apt-get install -y --no-install-recommends /opt/farstep.deb"
# The project has no licence file or manual page, and the package is not bound for an archive.
NOT_APPLICABLE = (
    "no-copyright-file,no-manual-page,bogus-mail-host,bogus-mail-host-in-debian-changelog"
)


class NodeReducer:
    def __init__(self, network, root):
        self.root = root
        self.host = network.add("node")
        # Where systemd runs this machine, it gives the container a unit.
        unit = [] if Path("/run/systemd/system").exists() else ["--keep-unit"]
        boot = ["--boot", "--register=no", "--console=pipe", "--link-journal=no", *unit]
        wire = f"--network-namespace-path=/run/netns/{self.host.namespace}"
        nspawn = self.host.start(["systemd-nspawn", f"--directory={root}", wire, *boot])

        def find_init():
            assert nspawn.poll() is None, self.host.log.read_text()
            return attempt("pgrep", f"--parent={nspawn.pid}", "--exact", "systemd").stdout.strip()

        self._init = wait_until(find_init, "systemd starts")
        state = self.shell("systemctl is-system-running --wait")
        wait_until(lambda: re.match("running|degraded", attempt(*state).stdout), "it has booted")

    def shell(self, line):
        enter = ["nsenter", "--all", f"--target={self._init}"]
        return [*enter, "env", "-i", f"PATH={SYSTEM_PATH}", "sh", "-ec", line]

    def run(self, line):
        return run(*self.shell(line))

    def service(self, name):
        return self.run(f"systemctl show farstep --value --property={name}")

    def status(self):
        line = "farstep status --json --token-file /etc/farstep/token"
        wait_until(lambda: attempt(*self.shell(line)).returncode == 0, "the service answers")
        return json.loads(self.run(line))["servers"][0]


@pytest.fixture
def node(bare_system, scratch, network):
    root = scratch / "node"
    run("cp", "--archive", bare_system, root)
    return NodeReducer(network, root)


def test_lintian_has_no_complaint(deb):
    run(
        "lintian", "--allow-root", "--fail-on=error,warning", "--suppress-tags", NOT_APPLICABLE, deb
    )


def test_install_serve_upgrade_crash_and_purge(node, network):
    node.run(INSTALL)
    assert node.status()["jobs"] == []
    assert node.service("UnitFileState") == "enabled"
    assert node.run("systemd-analyze verify farstep.service 2>&1") == ""
    assert node.run("stat -c '%U %G %a' /etc/farstep/token") == "root farstep 640"
    assert node.run(f"stat -c %U /proc/{node.service('MainPID')}") == "farstep"
    assert node.service("OOMScoreAdjust") == "-900"
    assert node.service("LimitMEMLOCK") == "infinity"

    # At first it admits neither its own host without the token, nor another host with it.
    assert "token" in attempt(*node.shell("farstep status 2>&1")).stdout
    trainer = network.add("trainer")
    token = node.root / "etc/farstep/token"
    client = {"FARSTEP_SERVERS": "node:7070", "FARSTEP_TOKEN_FILE": token}
    assert attempt(*trainer.command("farstep", "status", environment=client)).returncode == 1

    # The changes that deploy/README.md describes.
    config = node.root / "etc/farstep/server.toml"
    edited = config.read_text().replace('"127.0.0.1:7070"', '"0.0.0.0:7070"')
    edited = re.sub(r"#(?=memory|data-dir|metrics-listen|log-format)", "", edited)
    config.write_text(edited)
    node.run(
        "install -d -m 2775 -g farstep /shared/checkpoints;"
        "cd /etc/systemd/system; mkdir farstep.service.d;"
        "printf '[Service]\\nReadWritePaths=/shared/checkpoints' > farstep.service.d/override.conf;"
        "systemctl daemon-reload; systemctl restart farstep"
    )
    shared = node.root / "shared"
    trainer.train(client, "--job=kept", "--save=/shared/checkpoints/a", mounts={"/shared": shared})
    assert shard_owners(shared / "checkpoints/a") == [int(node.run("id -u farstep"))]
    assert "farstep_" in trainer.fetch("http://node:9070/metrics")

    word = token.read_text()
    assert "runs until: systemctl restart farstep" in node.run(f"{INSTALL} --reinstall")
    assert (config.read_text(), token.read_text()) == (edited, word)
    assert [job["name"] for job in node.status()["jobs"]] == ["kept"]

    node.run("systemctl kill --signal=KILL farstep")
    assert node.status()["jobs"] == []
    assert node.service("NRestarts") == "1"

    node.run("apt-get remove -y farstep-server")
    assert node.service("ActiveState") == "inactive"
    assert config.read_text() == edited
    node.run("rm -r /etc/systemd/system/farstep.service.d; apt-get purge -y farstep-server")
    assert node.run("find /etc /usr /var/lib -name '*farstep*'") == ""
    assert shard_owners(shared / "checkpoints/a")
