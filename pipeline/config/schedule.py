"""The `[schedule]` and `[alerts]` sections, which only `sea-eval serve` uses."""

import re
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import Any, Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import ConfigDict, Field, field_validator, model_validator

from sea_eval.errors import create_unknown_name_error
from sea_eval.settings import Settings

DEFAULT_SKIP_AFTER = timedelta(hours=6)
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class ScheduleConfig(Settings):
    """The `[schedule]` section. Exactly one of `cron` and `interval` is set.

    Attributes:
        cron: A five-field cron expression.
        interval: The time between runs.
        timezone: The IANA time zone in which `cron` is evaluated.
        skip_after: A scheduled run that is later than this is skipped.
    """

    cron: str | None = None
    interval: timedelta | None = Field(default=None, ge=timedelta(seconds=1))
    timezone: str = "UTC"
    skip_after: timedelta = Field(default=DEFAULT_SKIP_AFTER, ge=timedelta(minutes=1))

    def count_monthly_runs(self) -> int:
        """Return the number of scheduled runs in the next 31 days."""
        now, month = datetime.now(UTC), timedelta(days=31)
        if self.interval:
            return month // self.interval
        start_times = CronSim(str(self.cron), now.astimezone(ZoneInfo(self.timezone)))
        return sum(1 for _ in takewhile(lambda time: time <= now + month, start_times))

    @field_validator("interval", "skip_after", mode="before")
    @classmethod
    def _parse_duration(cls, value: Any) -> Any:
        if not isinstance(value, str | bool):
            return value
        units = r"s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?"
        if match := re.fullmatch(rf"(\d+) *({units})", str(value).strip().lower()):
            return int(match[1]) * _SECONDS_PER_UNIT[match[2][0]]
        raise ValueError(
            f'must be a number of seconds, or a duration such as "30m", "6h" or "1d"; got {value!r}'
        )

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        if name not in (timezones := available_timezones()):
            raise create_unknown_name_error("time zone", name, timezones)
        return name

    @field_validator("cron")
    @classmethod
    def _validate_cron(cls, cron: str) -> str:
        hint = f'must have five fields, such as "0 3 * * *" for 03:00 every day; got {cron!r}'
        if len(cron.split()) != 5:
            raise ValueError(hint)
        try:
            CronSim(cron, datetime.now(UTC))
        except CronSimError as error:
            raise ValueError(f"{error}; the expression {hint}") from None
        return cron

    @model_validator(mode="after")
    def _validate_trigger(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("set exactly one of cron and interval")
        return self


class AlertsConfig(Settings):
    """The `[alerts]` section. A URL may contain a token, so it is never stored or printed.

    Attributes:
        webhook: The URL that receives alerts, or the name of a secret that contains it.
        heartbeat: The URL of a heartbeat monitor, or the name of a secret that contains it.
        block: A Prefect notification block, as `type/name`.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    webhook: str | None = None
    heartbeat: str | None = None
    block: str | None = Field(default=None, pattern=r"^[\w-]+/[\w-]+$")

    @field_validator("webhook", "heartbeat")
    @classmethod
    def _validate_url_or_secret_name(cls, value: str) -> str:
        if not re.fullmatch(r"https?://\S+|\w+", value):
            raise ValueError("must start with https:// or http://, or be the name of a secret")
        return value
