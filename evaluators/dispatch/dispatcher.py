"""The interface for sending queries to a target, and its implementation for local models."""

# ruff: noqa: B027  (the empty methods of Dispatcher are optional hooks)

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from sea_eval.evaluators.adapter import Adapter
from sea_eval.evaluators.answers import Answer, Prompt, Query
from sea_eval.evaluators.faults import truncate_message

Responses = Sequence[tuple[Query, Answer]]
SaveResponses = Callable[[Responses], None]


class Dispatcher(ABC):
    """Sends queries to one connected target, and passes the responses to a callback.

    Attributes:
        is_remote: Whether queries wait for the network, and so can overlap with crafting.
        stop_reason: Why the target accepts no more queries, and the fix. None while it does.
    """

    is_remote: ClassVar[bool] = False
    stop_reason: str | None = None

    def probe_target(self, candidates: Iterable[Query]) -> None:
        """Check that the target responds, and set `stop_reason` if it does not.

        Args:
            candidates: Queries for distinct images, best first. Only the first few are consumed.
        """

    @abstractmethod
    def send_queries(self, queries: Iterable[Query]) -> None:
        """Send `queries` in order, and return once their responses are saved or the target stops.

        An error of the target sets `stop_reason`. An error of a callback is raised.
        """

    def confirm_rejections(self) -> None:
        """Finalize the responses that awaited a later one. Call once every query has been sent."""

    def cancel_requests(self) -> None:
        """Send no more requests, and make `send_queries` return on every thread."""

    def close(self) -> None:
        """Release the dispatcher's resources. The adapter stays open."""


class LocalDispatcher(Dispatcher):
    """Runs a local model on the calling thread, and saves the responses once per batch."""

    def __init__(self, adapter: Adapter[Any], save_responses: SaveResponses) -> None:
        self._adapter, self._save_responses = adapter, save_responses

    def send_queries(self, queries: Iterable[Query]) -> None:
        # The adapter reduces its batch size after an out-of-memory error.
        for batch in create_batches(queries, lambda: self._adapter.batch_size):
            try:
                answers = self._adapter.ask([query.png for query in batch], batch[0].prompt)
                responses = list(zip(batch, answers, strict=True))
            except Exception as error:  # a bug in the user's model must not stop other targets
                detail = truncate_message(f"{type(error).__name__}: {error}")
                self.stop_reason = (
                    f"the model raised an error ({detail}); fix the model or its settings"
                )
                return
            self._save_responses(responses)


def create_batches(
    queries: Iterable[Query], get_batch_size: Callable[[], int], max_bytes: float = math.inf
) -> Iterator[list[Query]]:
    """Lazily group `queries` into batches with one prompt each, keeping their order per prompt.

    Args:
        queries: The queries, possibly with interleaved prompts.
        get_batch_size: Returns the current maximum number of queries in a batch.
        max_bytes: The maximum total PNG size of a batch. A larger image forms its own batch.
    """
    open_batches: dict[Prompt | None, tuple[list[Query], int]] = {}
    for query in queries:
        batch, byte_count = open_batches.pop(query.prompt, ([], 0))
        if batch and byte_count + len(query.png) > max_bytes:
            yield batch
            batch, byte_count = [], 0
        batch.append(query)
        if len(batch) >= get_batch_size():
            yield batch
        else:
            open_batches[query.prompt] = batch, byte_count + len(query.png)
    yield from (batch for batch, _ in open_batches.values())
