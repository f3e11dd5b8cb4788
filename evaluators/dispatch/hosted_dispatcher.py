"""Sends queries to a hosted target from a fixed pool of worker threads."""

import queue
import random
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

from sea_eval.evaluators.answers import Answer, Query, Status
from sea_eval.evaluators.dispatch import retry_policy, stop_reasons
from sea_eval.evaluators.dispatch.circuit_breaker import MIN_FAILED_IMAGES, CircuitBreaker
from sea_eval.evaluators.dispatch.dispatcher import (
    Dispatcher,
    Responses,
    SaveResponses,
    create_batches,
)
from sea_eval.evaluators.dispatch.rate_limiter import get_rate_limiter
from sea_eval.evaluators.dispatch.recorder import MAX_INITIAL_REJECTIONS, ResponseRecorder
from sea_eval.evaluators.dispatch.request import Request, send_request
from sea_eval.evaluators.faults import Fault, ServiceError
from sea_eval.evaluators.hosted import HostedAdapter, before_write
from sea_eval.evaluators.redaction import redact_secrets

SHUTDOWN_TIMEOUT_SECONDS = 2.0  # for the responses in flight after a cancellation
SPARE_WORKER_COUNT = 8  # so that requests in backoff do not block the others


class HostedDispatcher(Dispatcher):
    """Queries a hosted target within its rate limit and query limit, retrying transient errors.

    Every attempt needs the circuit breaker's consent, a rate limiter permit and a reservation in
    the budget, in that order. The public methods may be called from several threads.

    Args:
        adapter: The connected adapter.
        reserve_queries: Counts that many queries against the query limits and returns None, or
            counts nothing and returns the stop reason.
        save_responses: Stores responses. Calls never overlap. A pending rejection is passed as
            UNREACHED, and again if it becomes final.
        batch_size: The maximum number of images in a request.
        has_succeeded: Whether an earlier attempt of this run stored a final response.
        exhausted_image_ids: The images that exhausted their retries in earlier attempts.
    """

    is_remote = True

    def __init__(
        self,
        adapter: HostedAdapter[Any],
        reserve_queries: Callable[[int], str | None],
        save_responses: SaveResponses,
        *,
        batch_size: int,
        has_succeeded: bool = False,
        exhausted_image_ids: Collection[int] = (),
    ) -> None:
        self._adapter, self._batch_size, self._is_resumed = adapter, batch_size, has_succeeded
        self._reserve_queries = reserve_queries
        self._recorder = ResponseRecorder(save_responses, has_succeeded)
        # Until some query succeeds, a failure cannot be attributed to its image.
        self._exhausted_image_ids = set(exhausted_image_ids if has_succeeded else ())
        self._last_service_error: ServiceError | None = None
        self._exception: BaseException | None = None
        self._was_throttled = self._is_cancelled = False
        self._halted = threading.Event()  # stopped or cancelled: no new attempt starts

        self._condition = threading.Condition()  # guards the breaker and the unfinished requests
        self._breaker = CircuitBreaker(adapter.settings.backoff)
        self._unfinished: set[Request] = set()
        self._limiter = get_rate_limiter(adapter.rate_limit_key)
        self._limiter.register_client(
            self, adapter.settings.requests_per_second, adapter.concurrency
        )
        self._queue: queue.Queue[Request | None] = queue.Queue()
        self._dequeue_lock = threading.Lock()
        for _ in range(adapter.concurrency + SPARE_WORKER_COUNT):
            # A daemon thread, so that a hanging request cannot keep the process alive.
            threading.Thread(target=self._run_worker, daemon=True).start()

    def probe_target(self, candidates: Iterable[Query]) -> None:
        queries = list(islice(candidates, MAX_INITIAL_REJECTIONS))
        if self._is_resumed and len(queries) < MIN_FAILED_IMAGES:
            return  # failures on so few images would not show that a working target is down
        while queries and not self._halted.is_set():
            self._run_requests([Request(queries[:1], cycle([*queries[1:], queries[0]]))])
            if not (rejections := self._recorder.pending_rejections):
                return
            queries = [query for query in queries if query not in rejections]
            if not (queries or self._recorder.has_succeeded):
                rejection = self._recorder.latest_rejection
                self._stop_target(stop_reasons.describe_rejections(self._adapter.host, rejection))

    def send_queries(self, queries: Iterable[Query]) -> None:
        if not self._halted.is_set():
            batches = create_batches(
                queries, lambda: self._batch_size, self._adapter.max_batch_bytes
            )
            self._run_requests([Request(batch) for batch in batches])

    def confirm_rejections(self) -> None:
        self._recorder.confirm_last_rejection()

    def cancel_requests(self) -> None:
        self._is_cancelled = True
        self._halt_requests()

    def close(self) -> None:
        self.cancel_requests()
        self._limiter.unregister_client(self)
        self._queue.put(None)

    def _run_requests(self, requests: Sequence[Request]) -> None:
        """Enqueue `requests`, wait for them, and raise any exception of a callback."""
        with self._cancel_on_exception(), self._condition:
            if not self._unfinished:
                self._breaker.reset_timeout()
            for request in requests:
                self._unfinished.add(request)
                self._queue.put(request)
            self._condition.wait_for(
                lambda: self._is_cancelled or self._unfinished.isdisjoint(requests)
            )
        if self._is_cancelled:
            with self._condition:
                self._condition.wait_for(lambda: not self._unfinished, SHUTDOWN_TIMEOUT_SECONDS)
            if self._unfinished:  # the caller may close the database once this method returns
                self._recorder.close()
        if self._exception:
            raise self._exception

    def _run_worker(self) -> None:
        before_write.set(self._limiter.wait_before_write)
        while True:
            # Held until the request is admitted, so that first attempts start in queue order.
            with self._dequeue_lock:
                if (request := self._queue.get()) is None:
                    self._queue.put(None)  # the next worker exits too
                    return
                is_admitted = self._admit_request(request)
            if is_admitted:
                with self._cancel_on_exception():
                    self._send_request_with_retries(request)
            with self._condition:
                self._unfinished.remove(request)
                self._condition.notify_all()

    def _admit_request(self, request: Request) -> bool:
        """Wait until an attempt may start. If the result is True, `request` holds a permit."""
        with self._cancel_on_exception():
            if self._halted.is_set() or not self._check_size(request.queries[0]):
                return False
        with self._condition:
            while not (self._halted.is_set() or self._breaker.allow_request(time.monotonic())):
                self._condition.wait(self._breaker.next_probe_at - time.monotonic())
        request.admitted_at = time.monotonic()
        if self._limiter.acquire_permit(self._halted):
            with self._cancel_on_exception():
                if self._reserve_budget(request):
                    return True
            self._limiter.release_permit()
        return False

    def _check_size(self, query: Query) -> bool:
        """Return whether the service accepts the image's size. If not, record a rejection."""
        size, limit = len(query.png), self._adapter.max_batch_bytes
        if size > limit:
            detail = f"the PNG has {size} bytes, above the service's limit of {limit / 1e6:.1f} MB"
            self._record_responses(
                [(query, Answer(Status.FAILED, detail=detail))], time.monotonic()
            )
        return size <= limit

    def _reserve_budget(self, request: Request) -> bool:
        """Reserve as many of the queries as fit, drop the rest, and return whether any remain."""
        stop_reason = None
        while request.queries and (reason := self._reserve_queries(len(request.queries))):
            request.queries, stop_reason = request.queries[:-1], reason
        if stop_reason:
            self._stop_target(
                stop_reasons.describe_query_limit(
                    stop_reason, self._was_throttled, self._last_service_error
                )
            )
        return bool(request.queries)

    def _send_request_with_retries(self, request: Request) -> None:
        """Send an admitted `request`, then its retries and resends in the order they are due."""
        pending: list[Request] = []
        is_admitted = True
        while True:
            if is_admitted and self._send_attempt(request):
                pending += self._schedule_retries(request)
            pending += request.pop_resends()
            if not pending:
                return
            pending.remove(request := min(pending, key=lambda request: request.due_at))
            self._halted.wait(request.due_at - time.monotonic())
            is_admitted = self._admit_request(request)

    def _schedule_retries(self, request: Request) -> list[Request]:
        """Return the requests that repeat the failed `request` after its backoff."""
        base_seconds = self._adapter.settings.backoff * random.uniform(0.5, 1)
        request.due_at = time.monotonic() + retry_policy.compute_retry_delay(
            request.errors, base_seconds, is_probe=bool(request.alternates)
        )
        if request.alternates:
            request.queries = [next(request.alternates)]
        # One image can fail a whole batch, and each attempt counts all its images as queries.
        return request.split_batch() if request.errors[-1].fault is Fault.PASSING else [request]

    def _send_attempt(self, request: Request) -> bool:
        """Send an admitted `request` once, release its permit, and return whether to retry it."""
        should_retry, sent_at = False, time.monotonic()
        with self._cancel_on_exception():
            responses, error = send_request(self._adapter, request.queries)
            self._last_service_error = error or self._last_service_error
            self._handle_responses(request, responses, sent_at)
            if error and request.queries:
                should_retry = self._handle_error(request, error, sent_at)
        # Released last, so that at most `concurrency` paid responses are ever unsaved.
        self._limiter.release_permit()
        return should_retry

    def _handle_responses(self, request: Request, responses: Responses, sent_at: float) -> None:
        """Record the responses, leaving only the unresolved queries in `request`."""
        if any(answer.status not in (Status.FAILED, Status.UNREACHED) for _, answer in responses):
            self._limiter.record_success()
            with self._condition:
                self._breaker.record_success(time.monotonic())
                self._condition.notify_all()
        # One image can fail a whole batch, and Google's rejections can be transient.
        can_resend = self._adapter.batch_size > 1 and not request.is_resend
        request.queries, resolved = [], []
        for query, answer in responses:
            if answer.status is Status.UNREACHED:
                request.queries.append(query)
            elif answer.status is Status.FAILED and can_resend:
                request.rejected_queries.append(query)
            else:
                resolved.append((query, answer))
        self._record_responses(resolved, sent_at)

    def _handle_error(self, request: Request, error: ServiceError, sent_at: float) -> bool:
        """Apply the retry policy to a failed attempt, and return whether to retry it."""
        request.errors.append(error)
        image_ids = [query.image_id for query in request.queries]
        # A failure of images that are known to fail is no evidence about the service.
        is_repeat = error.fault is Fault.PASSING and self._exhausted_image_ids.issuperset(image_ids)
        is_outage = False
        if retry_policy.is_retryable(error) and not is_repeat:
            if error.fault is Fault.THROTTLED:
                self._was_throttled = True
                self._limiter.record_throttling(sent_at, error.retry_after)
            with self._condition:
                is_outage = self._breaker.record_failure(
                    error.fault, image_ids[0], request.admitted_at, time.monotonic()
                )
        action = retry_policy.choose_action(
            request.errors,
            is_probe=bool(request.alternates),
            is_repeat_failure=is_repeat,
            is_outage=is_outage,
        )
        if retry_policy.Action.STOP in action:
            self._stop_target(stop_reasons.describe_error(self._adapter, error))
        if retry_policy.Action.RECORD in action:
            self._exhausted_image_ids.update(image_ids)
            answer = Answer(Status.UNREACHED, detail=str(error))
            self._recorder.save_responses([(query, answer) for query in request.queries])
        if is_outage:  # the other requests in flight would only time out
            self.cancel_requests()
        return action is retry_policy.Action.RETRY

    def _record_responses(self, responses: Responses, sent_at: float) -> None:
        if rejection := self._recorder.record_responses(responses, sent_at):
            self._stop_target(stop_reasons.describe_rejections(self._adapter.host, rejection))

    def _stop_target(self, reason: str) -> None:
        """Start no new attempt. Unlike a cancellation, this waits for the requests in flight."""
        self.stop_reason = self.stop_reason or redact_secrets(reason)
        self._halt_requests()

    def _halt_requests(self) -> None:
        self._halted.set()
        self._limiter.notify_waiters()
        with self._condition:
            self._condition.notify_all()

    @contextmanager
    def _cancel_on_exception(self) -> Iterator[None]:
        """Cancel on an exception such as a full disk or Ctrl-C, and keep it for `_run_requests`."""
        try:
            yield
        except BaseException as exception:
            self._exception = self._exception or exception
            self.cancel_requests()
