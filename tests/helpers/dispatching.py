"""Connects an adapter to an emulator, and queries it through a hosted dispatcher."""

import hashlib
import math
import threading
from contextlib import closing, contextmanager
from io import BytesIO
from unittest.mock import patch

import numpy as np
from PIL import Image

from sea_eval.evaluators.answers import Query
from sea_eval.evaluators.dispatch.hosted_dispatcher import HostedDispatcher
from sea_eval.evaluators.registry import get_adapter_class
from sea_eval.evaluators.secrets import Secrets
from sea_eval.pipeline.scoring.free_text import normalize_text


def create_png(image_id, size=16):
    """Return a noisy PNG whose dominant colour is red, green or blue, by `image_id` modulo 3."""
    pixels = np.random.default_rng(image_id).integers(0, 200, (size, size, 3), dtype=np.uint8)
    pixels[..., image_id % 3] += 55
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def hash_query(query):
    return hashlib.sha256(query.png).hexdigest()


def create_adapter(target_config):
    adapter_class = get_adapter_class(target_config["kind"])
    return adapter_class(adapter_class.settings_type.model_validate(target_config))


class DispatchHarness:
    """A hosted dispatcher with an in-memory budget and response list."""

    def __init__(self, adapter, query_limit=math.inf):
        self.adapter, self.query_limit, self.reserved_count = adapter, query_limit, 0
        self.saved_responses = []
        self.target_info = None
        self._lock = threading.Lock()
        self.dispatcher = HostedDispatcher(
            adapter,
            self.reserve_queries,
            self.saved_responses.extend,
            batch_size=adapter.batch_size,
        )

    @property
    def responses(self):
        """The latest response to each image, by image ID."""
        return {query.image_id: answer for query, answer in self.saved_responses}

    @property
    def stop_reason(self):
        return self.dispatcher.stop_reason

    def reserve_queries(self, query_count):
        with self._lock:
            if self.reserved_count + query_count > self.query_limit:
                return f"the limit max_queries = {self.query_limit} is reached; increase it"
            self.reserved_count += query_count
            return None

    def create_queries(self, count, start=0, size=16):
        return [
            Query(image_id, "clean", create_png(image_id, size), self.adapter.prompts[0])
            for image_id in range(start, start + count)
        ]

    def send_queries(self, queries):
        """Send `queries`, or that many new ones, and return the responses by image ID."""
        self.dispatcher.send_queries(
            self.create_queries(queries) if isinstance(queries, int) else queries
        )
        self.dispatcher.confirm_rejections()
        return self.responses

    def probe_target(self, image_count=1):
        """Probe with `image_count` candidates, and return the response to the first, if any."""
        self.dispatcher.probe_target(self.create_queries(image_count))
        return self.responses.get(0)

    def close(self):
        self.dispatcher.close()


@contextmanager
def connect_emulator(emulator, *, query_limit=math.inf, secrets=None, **overrides):
    """Yield a `DispatchHarness` for `emulator`, with `overrides` applied to its target settings."""
    adapter = create_adapter(emulator.build_target_config(**overrides))
    assert adapter.has_loopback_endpoint
    # Real keys in the environment would take precedence over the dummy keys.
    secret_names = [*emulator.environment, "GOOGLE_APPLICATION_CREDENTIALS"]
    with patch.dict("os.environ", dict.fromkeys(secret_names, "")):
        secrets = Secrets(emulator.environment if secrets is None else secrets)
        adapter.resolve_settings(secrets)
        target_info = adapter.connect(secrets)
    with closing(adapter), closing(DispatchHarness(adapter, query_limit)) as harness:
        harness.target_info = target_info
        yield harness


def get_response_labels(answer):
    """Return the normalized text, or else the label names, of `answer` as a list."""
    return [normalize_text(answer.text)] if answer.text else [label.name for label in answer.labels]
