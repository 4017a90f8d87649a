import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["SEGSERVE_PROVIDER"] = os.environ.setdefault("TEST_PROVIDER", "cpu")
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin in each of hundreds of processes.

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import settings

pytest.register_assert_rewrite("parts")

from parts import GOLDEN, PORTRAIT, graphs  # noqa: E402
from parts.graphs import UNSCALED, Net, built_for  # noqa: E402
from parts.server import Server  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_of_shared_fixtures(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory):
    """Each test starts with an empty cache, which is not in the user's home."""
    with (
        TemporaryDirectory(dir=tmp_path_factory.getbasetemp(), ignore_cleanup_errors=True) as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("XDG_CACHE_HOME", home)
        yield Path(home)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    for folder in (*(GOLDEN / "models").iterdir(), PORTRAIT):
        (root / folder.name).symlink_to(folder.absolute())
    Net().mix().argmax().save(root / "rgb", labels=["red", "green", "blue"])
    Net().mix().save(root / "道路 1", labels=["<img src=x onerror=alert(1)>", "车道", "a, b"])
    Net().mix(np.eye(3)).save(root / "echo", [UNSCALED], scores="multilabel")
    Net().mix([[4, 0, 0]]).save(root / "one")
    Net().mix().save(root / "multi", scores="multilabel", labels=["red", "green", "blue"])
    graphs.many_classes(300).argmax().save(root / "wide")
    graphs.labels_only().save(root / "labels")
    graphs.bad_adaptive_pool().save(root / "broken")
    return root


@pytest.fixture(scope="session")
def server(store):
    """Shared by every test that needs no settings of its own."""
    running = Server(store)
    yield running
    running.stop()


@pytest.fixture
def serve():
    started = []

    def start(*arguments, **options):
        started.append(Server(*arguments, **options))
        return started[-1]

    yield start
    for running in started:
        running.stop()


@pytest.fixture
def work(tmp_path):
    """A folder whose store has one model: red, green, blue, and a class that never wins."""
    net = Net().mix(np.vstack([np.eye(3), -np.ones(3)]), [0, 0, 0, -9])
    net.save(tmp_path / "model_store/road")
    return tmp_path


@pytest.fixture(scope="session")
def outside():
    # A browser refuses to upload a path that holds "..".
    return Path(os.environ["OUTSIDE_DATA"]).resolve()


def pytest_runtest_setup(item):
    for name, node in (("cuda", "/dev/nvidiactl"), ("cann", "/dev/davinci_manager")):
        if item.get_closest_marker(name) and not (Path(node).exists() and built_for(name)):
            pytest.skip(f"needs a {name} device, and the onnxruntime for it")
