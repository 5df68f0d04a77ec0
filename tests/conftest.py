import gc
import os
import secrets
import sys
from pathlib import Path

import psycopg
import pytest
from hypothesis.internal.conjecture import providers

TESTS = Path(__file__).parent

# pytest explains a failed assertion in a helper module only if it is told of the module before its import.
pytest.register_assert_rewrite(
    *(
        ".".join(path.relative_to(TESTS.parent).with_suffix("").parts)
        for path in TESTS.rglob("*.py")
        if not path.name.startswith(("test_", "conftest"))
    )
)

from tests.support import models, shared_setup  # noqa: E402
from tests.support.drill import Drill  # noqa: E402
from tests.support.fork_server import ForkServers  # noqa: E402
from tests.support.model_server import ModelServer  # noqa: E402
from tests.support.outside import Outside  # noqa: E402
from tests.support.quick import select_quick  # noqa: E402
from tests.support.rig import Rig  # noqa: E402
from tests.support.sdk_clients import closing_sdk_clients  # noqa: E402
from tests.support.servers import nats_server, postgres_server  # noqa: E402

# With one of these, a test that names no model would find a real one, and be billed for it.
# With LangSmith's, the tests of LangChain agents would upload traces.
OUTSIDE_SERVICES = ("OPENAI_", "ANTHROPIC_", "AZURE_OPENAI_", "LANGSMITH_", "LANGCHAIN_")
for variable in [name for name in os.environ if name.startswith(OUTSIDE_SERVICES)]:
    del os.environ[variable]
# It takes seconds and a gigabyte to load, so only the tests that name it have it.
os.environ["PILOTHOUSE_READER"] = "false"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick tests, as `make check` does")
    parser.addoption("--cold-start", action="store_true", help="share no set-up between tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes over a second, so --quick leaves it out")
    config.addinivalue_line("markers", models.MARKER)
    config.addinivalue_line("markers", "cold_start: shares no set-up, and starts new interpreters, not forks")
    # The modules and the collected tests stay to the end, so looking for garbage among them is wasted.
    gc.set_threshold(50_000)
    # Hypothesis draws on the constants of imported modules, so a seed's cases would depend on earlier tests.
    pytest.MonkeyPatch().setattr(providers, "_get_local_constants", lambda: providers._local_constants)


def pytest_collection_modifyitems(config, items):
    models.allow_time(items)
    if config.option.quick:
        quick = set(select_quick(items))
        config.hook.pytest_deselected(items=[item for item in items if item not in quick])
        items[:] = [item for item in items if item in quick]


def pytest_collection_finish(session):
    if not session.config.option.collectonly:
        models.fetch_models(session.items)
    gc.freeze()


@pytest.fixture(scope="session")
def fork_servers():
    with ForkServers().installed() as servers:
        yield servers


@pytest.fixture(autouse=True)
def forget_user_modules(tmp_path_factory):
    """A config imports the modules beside it, and a later test may have others of the same names."""
    path, loaded = list(sys.path), set(sys.modules)
    yield
    sys.path[:] = path
    for name in sys.modules.keys() - loaded:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if file and Path(file).is_relative_to(tmp_path_factory.getbasetemp()):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def warm_start(fork_servers, request):
    """Lets a test use the imports, the encoder and the migrations that were done for others."""
    warm = not (request.config.option.cold_start or request.node.get_closest_marker("cold_start"))
    fork_servers.enabled = warm
    # Not the `monkeypatch` fixture, which a test may undo, and whose place in the teardown would change.
    with pytest.MonkeyPatch.context() as patches:
        if warm:
            shared_setup.share_encoder(patches)
        # Tests of the migrations themselves use none of these.
        if warm and not {"rig", "console", "judge"}.isdisjoint(request.fixturenames):
            shared_setup.share_migrations(patches)
        yield


@pytest.fixture(scope="session")
def postgres():
    with postgres_server(durable=False) as url:
        yield url


@pytest.fixture(scope="session")
def nats_url():
    with nats_server() as url:
        yield url


@pytest.fixture
def database_url(postgres):
    """An empty schema of its own."""
    schema = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
    return f"{postgres}?options=-csearch_path%3D{schema}"


@pytest.fixture
async def model():
    async with ModelServer() as server, closing_sdk_clients():
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    """A test for one store alone overrides it with `parametrize("store", [...])`."""
    return request.param


@pytest.fixture
async def rig(store, request, tmp_path, model):
    """Afterwards, checks that the requests that the model received are those rebuilt from the log."""
    urls = [
        request.getfixturevalue(name) if store == "postgres" else None
        for name in ("database_url", "nats_url")
    ]
    deployment = Rig(tmp_path, model, *urls)
    yield deployment
    await deployment.close()
    deployment.check()


@pytest.fixture
async def drill(rig):
    """The rig, with tools whose effects can be seen and held, and the means to break things."""
    async with Outside(rig.workspace) as outside:
        made = Drill(rig, outside)
        yield made
        outside.finish_all()
        await made.close()
