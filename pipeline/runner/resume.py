"""Resuming a run: verifying that a directory contains the same audit, and restoring its state."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from sea_eval.attackers.recipes import resolve
from sea_eval.pipeline.config.attack import AttackConfig
from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.storage.cache_keys import UNHASHED_ATTACK_FIELDS, flatten_settings
from sea_eval.pipeline.storage.manifest import Manifest, TargetRecord
from sea_eval.pipeline.storage.run_directory import (
    DATABASE_FILE,
    RunMismatchError,
    count_sent_queries,
    open_stored_run,
    read_previous_manifest,
)
from sea_eval.pipeline.storage.series import get_series


def dump_audit_settings(audit: Audit) -> dict[str, Any]:
    """Return the manifest's `settings`: the audit, with each attack's resolved settings added."""
    settings = audit.model_dump(mode="json")
    for section, attack in zip(settings["attacks"], audit.attacks, strict=True):
        section["settings"] = asdict(attack.settings)
    return settings


def pin_attack_settings(audit: Audit, directory: Path) -> Audit:
    """Keep an audit's attacks unchanged when an upgrade changes a recipe's defaults.

    Returns:
        A copy of `audit`. An attack whose user-supplied keys match those of the previous attempt
        in `directory`, or else of a baseline, has the settings that were resolved there.
    """
    previous, series = read_previous_manifest(directory), get_series(audit)
    baselines = series.read_baseline_manifests() if not previous and directory in series else []
    manifests = [previous] if previous else baselines
    sections = [section for manifest in manifests for section in manifest.settings["attacks"]]
    attacks = tuple(_pin_attack(attack, sections) for attack in audit.attacks)
    return audit.model_copy(update={"attacks": attacks})


def find_resumable_attempt(
    directory: Path, identity: Mapping[str, Any], offline: bool
) -> Manifest | None:
    """Return the manifest of the unfinished run in `directory`, or None if there is no run.

    Raises:
        RunMismatchError: The run has a different `identity`, or has no target left to query.
        InputError: The run has a hosted target, and its database is damaged.
    """
    previous = read_previous_manifest(directory)
    if previous is None:
        return None
    for name in (target.name for target in previous.targets if target.host):
        count_sent_queries(directory, name)  # raises, because a lost count would reset max_queries
    # A target without responses may change, so that a run with a wrong URL can be resumed.
    names = [target.name for target in _find_queried_targets(directory, previous)]
    identity = replace(previous, identity=dict(identity)).identity  # masked like the stored one
    old_values, new_values = (
        dict(flatten_settings({**source, "targets": {n: source["targets"].get(n) for n in names}}))
        for source in (previous.identity, identity)
    )
    for key in old_values | new_values:
        if old_values.get(key) != new_values.get(key):
            raise _create_mismatch_error(directory, f"{key} differs")
    reachable = [target for target in previous.targets if not (offline and target.host)]
    states = {target.state for target in reachable or previous.targets}
    if states == {"finished"} or (not reachable and "finished" in states):
        raise RunMismatchError(
            f"{directory} contains a finished run; view it with `sea-eval report`, or set a"
            " different --out to query the targets again"
        )
    return previous


def merge_previous_attempt(
    directory: Path, previous: Manifest, manifest: Manifest, active_names: Collection[str]
) -> Manifest:
    """Combine the manifest of this attempt with the state of the previous one.

    Args:
        directory: The run directory.
        previous: The manifest of the previous attempt.
        manifest: The manifest of this attempt, with the fingerprints of its loaded models.
        active_names: The targets that this attempt queries. The others keep their stored state.

    Raises:
        RunMismatchError: The weights of a surrogate or of a queried target have changed.
    """
    for arm in manifest.arms:
        if arm.key not in {previous_arm.key for previous_arm in previous.arms}:
            difference = f"the weights of the surrogates of {arm.name} differ"
            raise _create_mismatch_error(directory, difference)
    fingerprints = {target.name: target.fingerprint for target in manifest.targets}
    for target in _find_queried_targets(directory, previous):
        if target.fingerprint and fingerprints.get(target.name) not in (None, target.fingerprint):
            subject = "resolved endpoints" if target.host else "weights"
            raise _create_mismatch_error(directory, f"the {subject} of {target.name} differ")
    inactive = {old.name: old for old in previous.targets if old.name not in active_names}
    targets = [
        _restore_target(target, inactive[target.name]) if target.name in inactive else target
        for target in manifest.targets
    ]
    return replace(manifest, created=previous.created, device=previous.device, targets=targets)


def _pin_attack(attack: AttackConfig, stored_sections: list[dict[str, Any]]) -> AttackConfig:
    user_keys = _get_user_keys(attack.model_dump(mode="json"))
    unhashed = {k: v for k, v in asdict(attack.settings).items() if k in UNHASHED_ATTACK_FIELDS}
    for section in stored_sections:
        if _get_user_keys(section) == user_keys:
            return attack.replace_settings(resolve("paper", section["settings"] | unhashed))
    return attack


def _get_user_keys(section: dict[str, Any]) -> tuple[Any, ...]:
    """Return the parts of a dumped `[[attacks]]` section that determine its resolved settings."""
    overrides = {k: v for k, v in section["overrides"].items() if k not in UNHASHED_ATTACK_FIELDS}
    return section["name"], section["recipe"], overrides, len(section["surrogates"])


def _restore_target(target: TargetRecord, previous: TargetRecord) -> TargetRecord:
    # The responses of a finished or stopped target are still scored, even by an offline attempt.
    source = previous if previous.state in ("finished", "stopped") else target
    return replace(
        target,
        classes=previous.classes,
        fingerprint=previous.fingerprint,
        state=source.state,
        reason=source.reason,
    )


def _find_queried_targets(directory: Path, manifest: Manifest) -> list[TargetRecord]:
    """Return the targets in `manifest` that have at least one final response."""
    if not (directory / DATABASE_FILE).exists():
        return []
    with open_stored_run(directory) as run:
        targets = manifest.targets if run.database.has_schema() else []
        return [target for target in targets if run.database.count_final_responses(target.name)]


def _create_mismatch_error(directory: Path, difference: str) -> RunMismatchError:
    return RunMismatchError(
        f"{directory} contains a run with other settings or inputs ({difference});"
        " set a different --out"
    )
