"""Cache keys and seeds equal those of the first release.

A failure means that users' baselines, cached images or interrupted runs would become unusable.
Fix the source; do not update golden.json.
"""

import pytest

from tests.contracts import golden
from tests.contracts.support import FORMAT_1, HOST_PLACEHOLDER, copy_fixtures, read_json

EXPECTED = read_json(FORMAT_1 / "golden.json")


@pytest.fixture(scope="module")
def cache_keys(tmp_path_factory):
    project = copy_fixtures(tmp_path_factory.mktemp("project"), HOST_PLACEHOLDER, "project")
    return golden.compute_cache_keys(project)


@pytest.fixture(scope="module")
def seeded_values():
    return golden.compute_seeded_values()


@pytest.mark.parametrize("name", EXPECTED["cache_keys"])
def test_cache_keys_match_format_1(cache_keys, name):
    assert cache_keys[name] == EXPECTED["cache_keys"][name]


def test_study_keys_match_format_1(copy_project):
    assert golden.compute_study_keys(copy_project()) == EXPECTED["study_keys"]


@pytest.mark.parametrize("name", EXPECTED["seeded_values"])
def test_seeded_values_match_format_1(seeded_values, name):
    assert seeded_values[name] == EXPECTED["seeded_values"][name]
