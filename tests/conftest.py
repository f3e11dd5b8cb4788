import os
import signal
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

import sea_eval.flows  # noqa: F401  disables Prefect's analytics before any test imports it

os.environ["NO_GCE_CHECK"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Isolate the tests from the developer's Prefect server and database.
_prefect_home = TemporaryDirectory()
os.environ["PREFECT_HOME"] = _prefect_home.name
for _name in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING"):
    os.environ.pop(_name, None)
# Tests use the weights that `make test` has cached, and never contact the hub.
os.environ["HF_HUB_OFFLINE"] = "1"

# A background job ignores SIGINT, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Return a function that runs the CLI in-process in `tmp_path`, giving (exit code, output)."""
    from sea_eval.cli import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["sea-eval", *map(str, arguments)])
        with pytest.raises(SystemExit) as system_exit:
            main()
        return system_exit.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run_command


@pytest.fixture
def frozen_clock(monkeypatch):
    """Freeze the pipeline's clock, so that all runs start in the same second and month."""
    frozen_time = datetime.now(UTC)

    class FrozenDatetime(datetime):
        now = staticmethod(lambda timezone: frozen_time)

    for module in ("querying.budget", "runner.preflight", "storage.series"):
        monkeypatch.setattr(f"sea_eval.pipeline.{module}.datetime", FrozenDatetime)


@pytest.fixture
def start_emulator(monkeypatch):
    """Return a function that starts an emulator for this test and exports its credentials."""
    with ExitStack() as stack:

        def start_emulator(emulator):
            stack.enter_context(emulator)
            for name, key in emulator.environment.items():
                monkeypatch.setenv(name, key)
            return emulator

        yield start_emulator
