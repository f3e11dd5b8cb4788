"""Stub adapters and thread helpers for the dispatch tests."""

import threading
import time

from sea_eval.evaluators.answers import Answer, Label
from sea_eval.evaluators.hosted import HostedAdapter, HostedSettings
from tests.helpers.emulators.server import EmulatedServiceError, rank_colours


class StubAdapter(HostedAdapter):
    """A custom target kind that records its batches and opens no connection."""

    def __init__(self, get_answer=lambda png: Answer(labels=(Label("cat"),)), **overrides):
        config = {"name": "stub", "kind": "python:x:y", "endpoint": "http://127.0.0.1:9"}
        config |= {"requests_per_second": 500, "backoff": 0.001}
        super().__init__(HostedSettings(**config | overrides))
        self.register_credential(str(time.monotonic_ns()))
        self.get_answer, self.batches = get_answer, []

    def ask(self, images, prompt):
        self.batches.append(images)
        return [self.get_answer(png) for png in images]


def fail_on_colours(fault, colours):
    """Return an emulator callback that raises `fault` for images of the dominant `colours`."""

    def classify_image(image, prompt):
        labels = rank_colours(image, prompt)
        if labels[0] in colours:
            raise EmulatedServiceError(fault)
        return labels

    return classify_image


def start_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def join_thread(thread):
    thread.join(30)
    assert not thread.is_alive()
