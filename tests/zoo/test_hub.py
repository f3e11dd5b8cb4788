from unittest import mock

import pytest

from sea_eval.errors import InputError
from sea_eval.zoo.hub import load_cache_first

CACHE_ONLY = mock.call("owner/model", local_files_only=True, trust_remote_code=False)
ONLINE = mock.call("owner/model", local_files_only=False, trust_remote_code=False)


def test_load_cache_first_does_not_download_cached_model():
    load, download = mock.Mock(return_value="model"), mock.Mock()
    assert load_cache_first("owner/model", load, download) == "model"
    assert (load.mock_calls, download.mock_calls) == ([CACHE_ONLY], [])


@pytest.mark.parametrize("error", [OSError, ValueError])
def test_load_cache_first_retries_online_after_cache_miss(error):
    load = mock.Mock(side_effect=[error, "model"])
    assert load_cache_first("owner/model", load) == "model"
    assert load.mock_calls == [CACHE_ONLY, ONLINE]


def test_load_cache_first_loads_from_cache_after_custom_download():
    load, download = mock.Mock(side_effect=[OSError, "model"]), mock.Mock()
    assert load_cache_first("owner/model", load, download) == "model"
    assert load.mock_calls == [CACHE_ONLY, CACHE_ONLY]
    download.assert_called_once_with("owner/model")


def test_load_cache_first_does_not_retry_invalid_model():
    load = mock.Mock(side_effect=InputError("not a classifier"))
    with pytest.raises(InputError, match="not a classifier"):
        load_cache_first("owner/model", load)
    assert load.call_count == 1


def test_load_cache_first_does_not_retry_local_directory(tmp_path):
    load = mock.Mock(side_effect=OSError("no config.json"))
    with pytest.raises(OSError, match=r"no config\.json"):
        load_cache_first(str(tmp_path), load)
    assert load.call_count == 1
