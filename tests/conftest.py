import gc
import os
import signal
from unittest import mock

import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
gc.set_threshold(100_000, 50, 100)  # Tracing makes many small objects, and few cycles.
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts deaf to Ctrl-C.


def pytest_collection_modifyitems(items):
    """The longest test starts first, so that it is not the straggler."""
    items.sort(key=lambda item: item.name != "test_breakout")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """`make test` turns the optimiser off. Tests that train get it back."""
    import jax

    switch = "jax_disable_most_optimizations"
    trains = item.get_closest_marker("trains")
    if not (trains and os.environ.get(switch.upper()) == "1"):
        return (yield)
    with mock.patch.dict(os.environ, {switch.upper(): "0"}):  # for the processes that it starts
        jax.config.update(switch, False)
        try:
            return (yield)
        finally:
            jax.config.update(switch, True)


@pytest.fixture(autouse=True, scope="session")
def _compilation_cache(request):
    """Tests, and the commands they start, share a cache in the checkout and leave the user's alone."""
    from jaxrl_course.backends import startup

    os.environ["XDG_CACHE_HOME"] = str(request.config.rootpath / ".jax_cache")
    startup.use_compilation_cache()


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each compiled program maps many pages, and a process may map only so many."""
    yield
    import jax

    jax.clear_caches()


@pytest.fixture
def jaxrl(capsys):
    """Run the command in this process; returns (status, standard output, standard error)."""
    from jaxrl_course.cli.main import main

    def call(*arguments):
        try:
            status = main([str(x) for x in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call
