"""Stores a hosted target's responses, and decides when the rejection of an image is final."""

import math
import threading
from dataclasses import replace

from sea_eval.evaluators.answers import Answer, Query, Status
from sea_eval.evaluators.dispatch.dispatcher import Responses, SaveResponses

# Consecutive rejected images that stop a target, before and after its first successful response.
MAX_INITIAL_REJECTIONS, MAX_CONSECUTIVE_REJECTIONS = 5, 20


class ResponseRecorder:
    """Passes responses from several threads to a callback, one call at a time.

    A rejection may be caused by its image, or by a condition that fails every image. It is
    therefore pending until a later request succeeds, and is stored as UNREACHED meanwhile, so that
    a resumed run repeats the query. Until the first successful response, empty responses and
    refusals count as rejections too, because wrong settings can cause them for every image.

    Attributes:
        has_succeeded: Whether the target has returned a successful response in this run.
        pending_rejections: The response and send time of each pending query, oldest first.
    """

    def __init__(self, save_responses: SaveResponses, has_succeeded: bool) -> None:
        self.has_succeeded, self._callback = has_succeeded, save_responses
        self.pending_rejections: dict[Query, tuple[Answer, float]] = {}
        self._lock, self._is_closed = threading.RLock(), False

    @property
    def latest_rejection(self) -> Answer:
        return next(reversed(self.pending_rejections.values()))[0]

    def record_responses(self, responses: Responses, sent_at: float) -> Answer | None:
        """Store the `responses` to a request, with the earlier rejections that they confirm.

        Args:
            responses: The resolved queries of one request. None has the status UNREACHED.
            sent_at: The monotonic time at which the request was sent.

        Returns:
            The latest rejection if so many are pending that the target must stop, otherwise None.
        """
        with self._lock:
            self.has_succeeded |= any(answer.status is Status.OK for _, answer in responses)
            final, pending = [], []
            for query, answer in responses:
                if self.has_succeeded and answer.status is not Status.FAILED:
                    self.pending_rejections.pop(query, None)
                    final.append((query, answer))
                else:
                    self.pending_rejections[query] = answer, sent_at
                    pending.append((query, replace(answer, status=Status.UNREACHED)))
            self.save_responses(
                [*final, *pending, *(self._pop_confirmed(sent_at) if final else ())]
            )
            limit = MAX_CONSECUTIVE_REJECTIONS if self.has_succeeded else MAX_INITIAL_REJECTIONS
            return self.latest_rejection if self._count_pending_images() >= limit else None

    def confirm_last_rejection(self) -> None:
        """Finalize the rejections of a single image, for which no later request will follow."""
        with self._lock:
            if self.has_succeeded and self._count_pending_images() == 1:
                self.save_responses(self._pop_confirmed(math.inf))

    def save_responses(self, responses: Responses) -> None:
        """Store `responses` unchanged, unless the recorder is closed."""
        with self._lock:
            if responses and not self._is_closed:
                self._callback(responses)

    def close(self) -> None:
        """Wait for a running callback, and discard all later responses."""
        with self._lock:
            self._is_closed = True

    def _count_pending_images(self) -> int:
        return len({query.image_id for query in self.pending_rejections})

    def _pop_confirmed(self, succeeded_at: float) -> Responses:
        """Remove the rejections sent before `succeeded_at`, and return those that are final."""
        rejections = self.pending_rejections
        earlier = [query for query, (_, sent_at) in rejections.items() if sent_at < succeeded_at]
        confirmed = [(query, rejections.pop(query)[0]) for query in earlier]
        # A long sequence indicates a temporary service error, so those queries stay retryable.
        return (
            confirmed if len({query.image_id for query in earlier}) < MAX_INITIAL_REJECTIONS else []
        )
