import pytest

from tests.helpers.emulators.services import HttpEmulator


@pytest.fixture
def service():
    with HttpEmulator() as emulator:
        yield emulator
