"""An audit's targets. `Target` and `HostedTarget` hold all that differs between the two types."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any

from sea_eval.errors import InputError
from sea_eval.evaluators.adapter import Adapter, TargetFacts
from sea_eval.evaluators.dispatch.dispatcher import Dispatcher, LocalDispatcher, SaveResponses
from sea_eval.evaluators.hosted import HostedAdapter
from sea_eval.evaluators.masking import hash_private_value
from sea_eval.evaluators.registry import get_adapter_class
from sea_eval.evaluators.secrets import Secrets, load_secrets
from sea_eval.pipeline.config.audit import Audit, get_noise_arm_names
from sea_eval.pipeline.querying import budget
from sea_eval.pipeline.scoring.formatting import format_duration
from sea_eval.pipeline.scoring.metrics import validate_metric
from sea_eval.pipeline.storage.database import RunDatabase
from sea_eval.pipeline.storage.manifest import TargetRecord
from sea_eval.pipeline.storage.series import get_series

# A service may change after this long, and the change would be counted as a successful attack.
MAX_RESPONSE_AGE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Target:
    """A target that runs locally, and so has no query limit."""

    adapter: Adapter[Any]
    record: TargetRecord

    def connect_adapter(self, secrets: Secrets) -> TargetFacts:
        """Connect the adapter, or raise `InputError`."""
        return self.adapter.connect(secrets)

    def count_arms(self, audit: Audit) -> int:
        """Count the versions of each image that the target receives, including the clean one."""
        return 1 + len(audit.attacks) + len(get_noise_arm_names(audit)) + self.record.repeat

    def count_planned_queries(self, audit: Audit, image_count: int) -> int:
        """Count the queries for `image_count` images, excluding retries."""
        return image_count * self.count_arms(audit) * len(self.record.prompts)

    def validate_query_limit(self, planned_count: int) -> None:
        """Raise `InputError` if `planned_count` queries require an explicit `max_queries`."""

    def describe_queries(self, audit: Audit, planned_count: int) -> list[str]:
        """Return the dry run's lines on the destination, cost and limits of the queries."""
        return [f"{planned_count} queries, on this machine"]

    def create_dispatcher(
        self, audit: Audit, database: RunDatabase, planned_count: int, save_responses: SaveResponses
    ) -> Dispatcher:
        """Create the dispatcher of the connected target. The caller must close it.

        Args:
            audit: The audit that defines the target.
            database: Holds the query count and the responses of earlier attempts.
            planned_count: The number of queries, which sets the default query limit.
            save_responses: Stores responses as they arrive.
        """
        return LocalDispatcher(self.adapter, save_responses)


@dataclass(frozen=True)
class HostedTarget(Target):
    """A target that is queried over the network, within a budget."""

    adapter: HostedAdapter[Any]

    def connect_adapter(self, secrets: Secrets) -> TargetFacts:
        self.adapter.resolve_settings(secrets)
        target_info = self.adapter.connect(secrets)
        if (host := self.adapter.resolved_host) == self.adapter.host:
            return target_info
        # The settings do not show the host, and a resumed run must not mix two services.
        return replace(target_info, fingerprint=target_info.fingerprint or hash_private_value(host))

    def validate_query_limit(self, planned_count: int) -> None:
        budget.resolve_query_limit(self.adapter, planned_count)

    def describe_queries(self, audit: Audit, planned_count: int) -> list[str]:
        settings = self.adapter.settings
        rate, price = settings.requests_per_second, settings.price_per_1000
        batch_size = budget.choose_batch_size(self.adapter, planned_count)

        def format_queries(count: int) -> str:
            cost = "" if price is None else f", cost {count * price / 1000:.2f}"
            return f"{count} queries{cost}"

        lines = [
            f"images are sent to {self.adapter.host}",
            format_queries(planned_count),
            f"at least {format_duration(math.ceil(planned_count / batch_size) / rate)} at {rate:g}"
            " requests per second, concurrently with crafting",
        ]
        try:
            limit = budget.resolve_query_limit(self.adapter, planned_count)
            warning = ": too few to finish" if limit < planned_count else ""
            lines.append(f"query limit, including retries: {format_queries(limit)}{warning}")
        except InputError as error:
            lines.append(f"the run would be rejected: {error}")
        if monthly_limit := settings.max_queries_per_month:
            sent_count = budget.count_monthly_queries(get_series(audit), settings.name)
            remaining = max(0, monthly_limit - sent_count)
            warning = ": too few to finish" if remaining < planned_count else ""
            lines.append(f"{remaining} queries remain this month{warning}")
        if audit.schedule:
            run_count = audit.schedule.count_monthly_runs()
            is_over_limit = run_count * planned_count > (monthly_limit or math.inf)
            lines.append(
                f"a month of {run_count} scheduled runs: "
                f"{format_queries(run_count * planned_count)}"
                + (f", above max_queries_per_month = {monthly_limit}" if is_over_limit else "")
            )
        return lines

    def create_dispatcher(
        self, audit: Audit, database: RunDatabase, planned_count: int, save_responses: SaveResponses
    ) -> Dispatcher:
        # Imported here, so that a run with only local targets does not load the rate limiter.
        from sea_eval.evaluators.dispatch.hosted_dispatcher import HostedDispatcher

        name, stale_before = self.record.name, time.time() - MAX_RESPONSE_AGE_SECONDS
        database.supersede_incomplete_responses(name, self.count_arms(audit), stale_before)
        return HostedDispatcher(
            self.adapter,
            budget.Budget(database, self.adapter, planned_count, get_series(audit)).reserve_queries,
            save_responses,
            batch_size=budget.choose_batch_size(self.adapter, planned_count),
            has_succeeded=database.count_final_responses(name) > 0,
            exhausted_image_ids=database.get_retryable_image_ids(name),
        )


def create_targets(audit: Audit, offline: bool) -> list[Target]:
    """Create the audit's targets without connecting them. If `offline`, hosted ones are skipped.

    Raises:
        InputError: A target's `metric` does not apply to its responses.
    """
    targets, all_targeted = [], all(attack.settings.targeted for attack in audit.attacks)
    for settings in audit.targets:
        adapter = get_adapter_class(settings.kind)(settings)
        record = TargetRecord(
            name=settings.name,
            kind=settings.kind,
            form=adapter.form,
            prompts=adapter.prompts,
            repeat=not adapter.deterministic if settings.repeat is None else settings.repeat,
            max_rate=settings.max_rate,
            metric=settings.metric,
            source_classes=settings.source_classes or (),
        )
        validate_metric(record, all_targeted=all_targeted)
        targets.append(_create_target(adapter, record, offline))
    return targets


def validate_query_limits(audit: Audit, targets: Sequence[Target], image_count: int) -> None:
    """Raise `InputError` if a target needs an explicit `max_queries` for `image_count` images."""
    for target in targets:
        target.validate_query_limit(target.count_planned_queries(audit, image_count))


@contextmanager
def connect_targets(audit: Audit, targets: Sequence[Target]) -> Iterator[list[Target]]:
    """Connect the adapters of `targets`, and close them on exit.

    Yields:
        The targets in the same order, with their classes and fingerprints in their records.

    Raises:
        InputError: A secret is missing or a model cannot be loaded.
    """
    has_hosted_target = any(target.record.host for target in targets)
    secrets = load_secrets(audit.directory) if has_hosted_target else Secrets()
    records = {}
    with ExitStack() as stack:
        # Hosted targets come first, so that a missing key is reported before any model loads.
        for target in sorted(targets, key=lambda target: not target.record.host):
            try:
                target_info = target.connect_adapter(secrets)
            except InputError as error:
                raise InputError(f"target {target.record.name!r}: {error}") from None
            stack.callback(target.adapter.close)
            records[target.record.name] = replace(
                target.record, classes=target_info.classes, fingerprint=target_info.fingerprint
            )
        yield [replace(target, record=records[target.record.name]) for target in targets]


@singledispatch
def _create_target(adapter: Adapter[Any], record: TargetRecord, offline: bool) -> Target:
    return Target(adapter, record)


@_create_target.register(HostedAdapter)
def _create_hosted_target(
    adapter: HostedAdapter[Any], record: TargetRecord, offline: bool
) -> Target:
    if offline:
        record = replace(record, state="skipped", reason="Skipped, because this run is offline.")
    price = adapter.settings.price_per_1000
    return HostedTarget(adapter, replace(record, host=adapter.host, price_per_1000=price))
