import contextlib
import os
import shutil

import pytest

from support import ROOT, configs, downloads, pipelines, triton
from support.clients import CLIENTS
from support.server import Server, run

# When tests run in several processes, each file stays in one. So do these, which share the examples' folders.
TOGETHER = dict.fromkeys(["test_images", "test_ocr", "test_status_page"], "examples")
# The longest files start first, so that no process is left to finish one of them alone.
LONGEST = {*TOGETHER, "test_packages", "test_independence", "test_embedding", "test_prepare", "test_examples"}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="add the tests with very large downloads or long run times")
    parser.addoption("--gpu", action="store_true", help="add the tests that need a real GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(TOGETHER.get(item.path.stem, item.path.stem)))
    for marker in (name for name in ("full", "gpu") if not config.getoption(f"--{name}")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(scope="session")
def need():
    """need(program, ...) skips the test by name without them; in CI it fails instead."""

    def check(*programs):
        if missing := [program for program in programs if not shutil.which(program)]:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {' and '.join(missing)} on PATH")

    return check


@pytest.fixture(scope="session")
def stock_python(need):
    need("micromamba", "cc")
    return downloads.stock_python()


@pytest.fixture
def samples():
    folder = ROOT.parent / "shared/samples"
    if not folder.is_dir():
        pytest.skip("needs other people's sample files in ../shared/samples")
    return folder


@pytest.fixture
def start(tmp_path):
    """start(flag, ...) runs a server in the test's folder until the test ends."""
    servers = []

    def start(*arguments, cwd=tmp_path, **options):
        servers.append(Server(*arguments, cwd=cwd, **options))
        return servers[-1]

    yield start
    logs = [server.log for server in servers]
    for server in servers:
        server.close()
    print(*logs)
    assert not any("panicked" in log for log in logs)


@pytest.fixture
def serve(start, tmp_path):
    """serve(models, flag, ..., engine=...) writes a config tree and starts a server on it."""
    return lambda models, *flags, **options: start(configs.write(tmp_path, models, **options), *flags)


@pytest.fixture(params=CLIENTS, ids=lambda kind: kind.__name__)
def connect(request):
    """connect(server) gives a client; the test runs once for each protocol."""
    clients = []

    def connect(server, **options):
        clients.append(request.param(server.port, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def repository(start, tmp_path):
    """repository({name: (config, model or {version: model})}, flag, ...) writes one and starts a server on it."""
    return lambda models, *flags, **env: start(triton.write(tmp_path, models), "--reload_settle_ms=50", *flags, **env)


@pytest.fixture(params=triton.CLIENTS, ids=lambda kind: kind.__name__)
def kserve(request):
    """kserve(server) gives a tritonclient; the test runs once over HTTP and once over gRPC."""
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(request.param(server.port))


@pytest.fixture(scope="session")
def example():
    with Server("--flagfile=conf/proj.conf", cwd=ROOT) as server:
        yield server


@pytest.fixture
def check_repository(tmp_path):
    """Writes a repository, and returns what `serving check` says of it."""

    def check(all_models, *flags, fails=True, **env):
        triton.write(tmp_path, all_models)
        done = run("check", "--model-repository=models", *flags, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", **env)
        assert done.returncode == int(fails) and "panicked" not in done.stdout, done.stdout
        return done.stdout

    return check


@pytest.fixture
def script(start, tmp_path):
    """script(code, last, key=value, ...) serves Python ops, with those keys in config.yml."""
    return lambda *code, **config: start(
        command=pipelines.write_script(tmp_path, *code, **config), **pipelines.ENVIRONMENT
    )
