"""`./dev test-deploy` runs this folder, as root and with the tools on the PATH."""

import json
import secrets
import shutil
import tempfile
from pathlib import Path

import pytest
from hosts import DEPLOY, REPOSITORY, Image, Network, online, run


def pytest_addoption(parser):
    parser.addoption("--deb", type=Path, help="the package under test")
    parser.addoption("--bare-system", type=Path, help="the archive of a root file system")


@pytest.fixture(scope="session")
def deb(pytestconfig):
    return pytestconfig.getoption("--deb") or pytest.skip("needs ./dev test-deploy")


@pytest.fixture(scope="session")
def scratch():
    """In memory, since whole systems are copied here."""
    with tempfile.TemporaryDirectory(prefix="farstep-deploy-") as folder:
        run("mount", "--types=tmpfs", "--options=mode=700", "scratch", folder)
        yield Path(folder)
        run("umount", "--lazy", folder)


@pytest.fixture(scope="session")
def bare_system(pytestconfig, scratch, deb):
    """Has the package in /opt, and what it depends on in apt's cache. Use a copy."""
    root = scratch / "bare"
    root.mkdir()
    run("tar", "--extract", "--file", pytestconfig.getoption("--bare-system"), "--directory", root)
    shutil.copy(deb, root / "opt/farstep.deb")
    run(*online(root, "apt-get", "update"))
    download = "apt-get install -y --download-only --no-install-recommends /opt/farstep.deb"
    run(*online(root, *download.split()))
    return root


@pytest.fixture(scope="session")
def build_image(pytestconfig, scratch):
    """Builds deploy/Dockerfile with Buildah, on the bare system instead of a registry's image."""
    store = scratch / "images"
    buildah = ["buildah", "--storage-driver=vfs", f"--root={store}", f"--runroot={store}-run"]
    base = run(*buildah, "from", "scratch")
    run(*buildah, "add", base, pytestconfig.getoption("--bare-system"), "/")
    run(*buildah, "commit", "--rm", base, "localhost/bare")

    def build(*flags, **options):
        run(
            *(*buildah, "build", "--isolation=chroot", "--pull-never", "--tag=localhost/farstep"),
            *("--build-arg=BASE=localhost/bare", f"--file={DEPLOY}/Dockerfile", *flags, REPOSITORY),
            **options,
        )
        container = run(*buildah, "from", "--pull-never", "localhost/farstep")
        config = json.loads(run(*buildah, "inspect", container))["OCIv1"]["config"]
        root = Path(run(*buildah, "mount", container))
        (root / "etc/hosts").touch()
        return Image(root, config)

    return build


@pytest.fixture(scope="session")
def image(deb, scratch, build_image):
    """The package under test stands in for the Dockerfile's first stage, which would compile it."""
    stage = scratch / "stage"
    (stage / "src/dist").mkdir(parents=True)
    shutil.copy(deb, stage / "src/dist")
    return build_image(f"--build-context=build={stage}")


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


@pytest.fixture
def token(tmp_path):
    (tmp_path / "token").write_text(secrets.token_hex(32))
    return tmp_path / "token"
