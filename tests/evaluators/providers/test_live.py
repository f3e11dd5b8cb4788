"""Sends one photograph to each real service whose API keys are set. This can cost money.

SEA_EVAL_LIVE=1 pytest -m live --force-enable-socket
"""

import os
from io import BytesIO
from pathlib import Path

import pytest
from PIL import Image
from skimage import data

from sea_eval.errors import InputError
from sea_eval.evaluators.answers import Query
from sea_eval.evaluators.secrets import load_secrets
from tests.helpers.dispatching import DispatchHarness, create_adapter, get_response_labels

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(os.environ.get("SEA_EVAL_LIVE") != "1", reason="needs SEA_EVAL_LIVE=1"),
]


@pytest.mark.parametrize("kind", ["google", "baidu", "qwen", "chatglm"])
def test_live_service_recognises_cat(kind):
    adapter = create_adapter({"name": kind, "kind": kind})
    try:
        adapter.connect(load_secrets(Path.cwd()))
    except InputError as error:
        pytest.skip(str(error))
    buffer = BytesIO()
    Image.fromarray(data.chelsea()).save(buffer, "PNG")
    harness = DispatchHarness(adapter, query_limit=3)
    responses = harness.send_queries([Query(0, "clean", buffer.getvalue(), adapter.prompts[0])])
    harness.close()
    adapter.close()
    assert harness.stop_reason is None
    text = " ".join(get_response_labels(responses[0])).lower()
    assert any(word in text for word in ("cat", "kitten", "tabby", "猫"))
