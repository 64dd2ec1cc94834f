"""Hosts on a private network, each a set of namespaces on this machine. Needs root."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
DEPLOY = REPOSITORY / "deploy"
TRAINER = Path(__file__).with_name("trainer.py")
GIB = 1 << 30
# No passing test waits this long: it only turns a hang into a failure.
PATIENCE = 240
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
OWN_PROCESSES = ["--dev", "/dev", "--proc", "/proc", "--unshare-pid", "--die-with-parent"]
# One by one, so that a host can have mount points which this machine lacks.
OWN_FILES = {path: path for path in Path("/").iterdir() if path.is_dir()}


def binds(mounts):
    return [word for target, source in mounts.items() for word in ("--bind", source, target)]


def attempt(*command, **options):
    options = {"timeout": PATIENCE, **options}
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result.stdout.strip()


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)
    return result


def online(root, *command):
    """The command in another root, with this machine's network, for apt."""
    mounts = binds({"/": root, "/etc/hosts": "/etc/hosts", "/etc/resolv.conf": "/etc/resolv.conf"})
    environment = [f"PATH={SYSTEM_PATH}", "DEBIAN_FRONTEND=noninteractive"]
    return ["bwrap", *mounts, *OWN_PROCESSES, "env", *environment, *command]


class Network(ExitStack):
    """Has no way out. Leaving it stops all that its hosts have started."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.names = folder / "hosts"
        self.names.write_text("127.0.0.1 localhost\n")
        self._hosts = 0
        self._switch = self._namespace("switch")
        run("ip", "-n", self._switch, "link", "add", "switch", "up", "type", "bridge")

    def _namespace(self, name):
        namespace = f"farstep-{os.getpid()}-{self.folder.name}-{name}"
        run("ip", "netns", "add", namespace)
        self.callback(run, "ip", "netns", "delete", namespace)
        return namespace

    def add(self, name, *aliases):
        """An alias that several hosts have resolves to all of them."""
        self._hosts += 1
        address, port = f"192.0.2.{self._hosts}", f"port{self._hosts}"
        namespace = self._namespace(name)
        wire = f"link add {port} up master switch type veth peer name eth0 netns {namespace}"
        run("ip", "-n", self._switch, *wire.split())
        setup = f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
        run("ip", "-n", namespace, "-batch", "-", input=setup)
        with self.names.open("a") as file:
            print(address, name, *aliases, file=file)
        return Host(self, name, namespace)


class Host:
    def __init__(self, network, name, namespace):
        self.network = network
        self.name = name
        self.namespace = namespace
        self.log = network.folder / f"{name}.log"

    def command(self, *command, mounts=None, environment=None):
        """`mounts` are bubblewrap's arguments. By default, the host has this machine's files."""
        mounts = mounts or binds(OWN_FILES)
        variables = {"PATH": os.environ["PATH"], **(environment or {})}
        return [
            *("ip", "netns", "exec", self.namespace, "bwrap", *mounts, *OWN_PROCESSES),
            *("--ro-bind", "/sys", "/sys", "--ro-bind", self.network.names, "/etc/hosts"),
            *("--unshare-uts", "--hostname", self.name, "--chdir", "/"),
            *("env", "-i", *(f"{name}={value}" for name, value in variables.items()), *command),
        ]

    def start(self, command):
        with self.log.open("a") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.network.callback(lambda: print(f"--- {self.name}\n{self.log.read_text()}"))
        self.network.callback(process.wait)
        self.network.callback(process.terminate)
        return process

    def status(self, environment):
        """Waits for servers that are still starting."""
        command = self.command("farstep", "status", "--json", environment=environment)
        wait_until(lambda: attempt(*command).returncode == 0, f"{environment} answer")
        return json.loads(run(*command))["servers"]

    def train(self, environment, *arguments, mounts=None):
        """Returns the servers that held the job. `mounts` maps the host's paths to ours."""
        command = self.command(
            *(sys.executable, "-B", TRAINER, *arguments),
            mounts=binds(OWN_FILES | (mounts or {})),
            environment=environment,
        )
        return json.loads(run(*command))["servers"]

    def fetch(self, url):
        program = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
        return run(*self.command(sys.executable, "-c", program, url))


class Image:
    """An image's files and settings, to be run as an engine would."""

    def __init__(self, root, config):
        self.root = root
        self.config = config

    def command(self, host, command, environment, mounts, user=None):
        """With a read-only root and no capabilities. `mounts` maps its paths to ours."""
        for target in mounts:
            # bubblewrap would make them for root alone.
            Path(f"{self.root}{target}").parent.mkdir(parents=True, exist_ok=True)
        uid, gid = user or self.config["User"].split(":")
        drop = f"setpriv --reuid={uid} --regid={gid} --clear-groups --bounding-set=-all"
        own = dict(setting.split("=", 1) for setting in self.config["Env"])
        return host.command(
            *(*drop.split(), "--no-new-privs", *command),
            mounts=[*binds({"/": self.root, **mounts}), "--remount-ro", "/"],
            environment={"PATH": SYSTEM_PATH, **own, **environment},
        )

    def serve(self, host, arguments, environment, mounts, user=None):
        command = [*self.config["Entrypoint"], *(arguments or self.config["Cmd"])]
        process = host.start(self.command(host, command, environment, mounts, user))
        wait_until(
            lambda: "listening on " in host.log.read_text() or process.poll() is not None,
            f"{host.name} listens",
        )
        assert process.poll() is None, host.log.read_text()


def shard_owners(checkpoint):
    return [path.stat().st_uid for path in checkpoint.glob("*.safetensors")]
