"""Alerts when an audit's outcome changes, and heartbeats for a monitor of its schedule."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from logging import getLogger
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import httpx
from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.events import emit_event
from pydantic import BaseModel, ValidationError
from tenacity import Retrying, retry_if_not_exception_type, stop_after_attempt, wait_exponential

from sea_eval.errors import InputError
from sea_eval.evaluators.hosted import is_loopback
from sea_eval.evaluators.redaction import register_secret
from sea_eval.evaluators.secrets import load_secrets
from sea_eval.files import expand_user_path, hash_values
from sea_eval.flows.escaping import escape_chat_line
from sea_eval.flows.private_files import get_private_path, write_private_file
from sea_eval.pipeline.config.audit import AuditBaseConfig
from sea_eval.pipeline.config.loader import read_audit_file
from sea_eval.pipeline.reporting.tables import list_findings
from sea_eval.pipeline.scoring.results import Report, Verdict
from sea_eval.pipeline.storage.atomic_io import write_file
from sea_eval.settings import validate_settings

_STATE_FILE = "alerted.json"  # in the audit's series directory
_logger = getLogger("prefect.sea_eval")


class AlertState(BaseModel):
    """The outcome that was last delivered. The field names are the keys of alerted.json."""

    verdicts: dict[str, Verdict] = {}  # by target name
    trouble: str | None = None  # the outcome of a run in which no target got a verdict
    skipping: bool = False  # whether skipped runs have already been reported


class Notifier:
    """Emits a Prefect event for every outcome of a run, and an alert when the outcome changes.

    Args:
        audit_file: The audit file. Only its name, `runs` and `[alerts]` are read, so that an audit
            that has become invalid still sends its alert.
        offline: Whether to contact only loopback URLs.
    """

    def __init__(self, audit_file: Path, offline: bool) -> None:
        self._audit_file = expand_user_path(audit_file).absolute()
        self._directory = self._audit_file.parent.resolve()
        self._offline, self._has_skipped = offline, False
        try:
            self._config = self._validate_config(read_audit_file(self._audit_file))
        except Exception:  # the run fails with the same error, and `notify_crash` reports it
            self._config = self._validate_config({"name": "unreadable"})

    @property
    def _state_path(self) -> Path:
        return self._config.runs / self._config.name / _STATE_FILE

    def save_config(self) -> None:
        """Save the alert settings of a valid audit file, for when the file no longer has them."""
        values = {
            "name": self._config.name,
            "runs": str(self._config.runs),
            "alerts": self._config.alerts.model_dump(exclude_none=True),
        }
        try:
            write_private_file(self._get_saved_config_path(), json.dumps(values))
        except OSError as error:
            _logger.warning("Could not save the [alerts] settings (%s)", error)

    def load_saved_config(self) -> AuditBaseConfig | None:
        """Return the settings that `save_config` last saved, if they have a webhook or a block."""
        with suppress(OSError, ValueError):
            config = self._validate_config(json.loads(self._get_saved_config_path().read_bytes()))
            if config.alerts.webhook or config.alerts.block:
                return config
        return None

    def validate_urls(self) -> None:
        """Raise `InputError` if the webhook or heartbeat is a missing secret or not an HTTP URL."""
        for value in filter(None, (self._config.alerts.webhook, self._config.alerts.heartbeat)):
            self._resolve_url(value)

    def notify_report(self, report: Report, target_names: Collection[str]) -> None:
        """Handle a completed run, and send the heartbeat.

        Args:
            report: The run's report.
            target_names: All targets of the audit. The run may have queried only some; the others
                keep their previous verdicts.
        """
        previous = self._read_state()
        current = {target.name: target.verdict for target in report.targets if target.verdict}
        unqueried = set(target_names) - set(current)
        retained = {name: v for name, v in previous.verdicts.items() if name in unqueried}
        lines = [report.summary, *list_findings(report)]
        lines += (f"{name}: not queried; its last verdict was {v}." for name, v in retained.items())
        text = "\n".join(map(escape_chat_line, [*lines, str(Path(report.folder, "report.html"))]))
        self._emit_event(report.verdict, text)
        state = AlertState(
            verdicts=retained | current,
            trouble=None if current else report.verdict,
            skipping=previous.skipping and self._has_skipped,
        )
        # A target's first verdict counts as a change only if it is a failure.
        expected = {name: v for name, v in current.items() if not v.exit_status} | previous.verdicts
        has_changed = state.trouble != previous.trouble or not current.items() <= expected.items()
        worst = next(v for v in Verdict if v in (report.verdict, *retained.values()))
        self._send_alert(state, has_changed, worst, text)
        if heartbeat := self._config.alerts.heartbeat:
            _send_with_retries("heartbeat", partial(self._send_request, "GET", heartbeat))

    def notify_crash(self, cause: str) -> None:
        """Handle a run that failed without a report. Consecutive crashes send one alert."""
        # The file may be missing or unparsable, or its [alerts] section may be misspelled.
        if not (self._config.alerts.webhook or self._config.alerts.block):
            self._config = self.load_saved_config() or self._config
        self._emit_event("crash", cause := escape_chat_line(cause))
        previous = self._read_state()
        state = previous.model_copy(update={"trouble": "crash"})
        self._send_alert(state, previous.trouble != "crash", "crash", cause)

    def notify_skip(self, cause: str) -> None:
        """Handle skipped runs. One alert is sent until a run completes without skipping any."""
        self._emit_event("skipped", cause := escape_chat_line(cause))
        self._has_skipped, previous = True, self._read_state()
        state = previous.model_copy(update={"skipping": True})
        self._send_alert(state, not previous.skipping, "skipped", cause)

    def _validate_config(self, sections: dict[str, Any]) -> AuditBaseConfig:
        values = {key: sections[key] for key in AuditBaseConfig.model_fields if key in sections}
        return validate_settings(AuditBaseConfig, values, self._directory, self._audit_file)

    def _get_saved_config_path(self) -> Path:
        # Not in the series directory: `runs` is unknown without the file, and a URL is a secret.
        key = hash_values(str(self._directory / self._audit_file.name))
        return get_private_path(f"alerts-{key[:16]}.json")

    def _emit_event(self, outcome: str, text: str) -> None:
        resource = {"prefect.resource.id": f"sea-eval.audit.{self._config.name}"}
        emit_event(f"sea-eval.{outcome}", resource, payload={"text": text})

    def _read_state(self) -> AlertState:
        try:
            return AlertState.model_validate_json(self._state_path.read_bytes())
        except (OSError, ValidationError):
            return AlertState()

    def _send_alert(self, state: AlertState, has_changed: bool, outcome: str, text: str) -> None:
        """Send `text` on every channel if `has_changed`, then save `state`."""
        alerts, name = self._config.alerts, self._config.name
        title, channels = f"sea-eval {name}: {outcome}", {}
        if alerts.webhook:
            body = {"audit": name, "verdict": outcome, "targets": state.verdicts}
            body["text"] = f"{title}\n{text}"
            channels["webhook"] = partial(self._send_request, "POST", alerts.webhook, body)
        if alerts.block and not self._offline:
            channels["block"] = partial(_notify_block, alerts.block, title, text)
        delivered = [not has_changed or _send_with_retries(*item) for item in channels.items()]
        # After a failed delivery the state is not saved, so the next run sends the alert again.
        if delivered and all(delivered):
            with suppress(OSError):  # the alert may be about a full disk
                self._state_path.parent.mkdir(parents=True, exist_ok=True)
                write_file(self._state_path, state.model_dump_json().encode())

    def _resolve_url(self, value: str) -> str:
        """Return `value` if it is a URL, or else the secret that it names."""
        url = value if "://" in value else load_secrets(self._directory).require(value)
        register_secret(url)
        if not url.startswith(("http://", "https://")):
            raise InputError(f"alerts: the secret {value} must contain an http or https URL")
        return url

    def _send_request(self, method: str, value: str, body: dict[str, Any] | None = None) -> None:
        url = self._resolve_url(value)
        if self._offline and not is_loopback(urlsplit(url).hostname or ""):
            raise InputError("this run is offline")
        httpx.request(method, url, json=body, timeout=10).raise_for_status()


def _notify_block(slug: str, title: str, text: str) -> None:
    cast(NotificationBlock, Block.load(slug)).notify(text, title)  # type: ignore[unused-coroutine]


def _send_with_retries(channel: str, send: Callable[[], None]) -> bool:
    """Call `send` up to three times. Return whether it succeeded, and log a failure."""
    try:
        Retrying(
            retry=retry_if_not_exception_type(InputError),
            stop=stop_after_attempt(3),
            wait=wait_exponential(0.5),
            reraise=True,
        )(send)
    except Exception as error:
        # A third-party error message may contain the URL, which may contain a token.
        cause = error if isinstance(error, InputError) else type(error).__name__
        _logger.warning("alerts.%s was not delivered (%s)", channel, cause)
        return False
    return True
