import pytest

from tests.contracts.support import copy_fixtures, start_emulator


@pytest.fixture
def emulator():
    with start_emulator() as server:
        yield server


@pytest.fixture
def copy_project(tmp_path, emulator):
    """Return a function that copies the project, and the named stored results, to `tmp_path`."""
    return lambda *names: copy_fixtures(tmp_path, emulator.host, "project", *names)
