"""The contents of manifest.json: a run's settings, arms and targets.

The field names of these classes are serialized, and are part of the run format.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sea_eval.evaluators.adapter import AnswerForm
from sea_eval.evaluators.answers import Prompt
from sea_eval.evaluators.masking import mask_identity, mask_settings
from sea_eval.pipeline.config.arm_names import CLEAN, REPEAT
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.zoo.classes import ClassList

RUN_FORMAT = 1


@dataclass(frozen=True)
class Arm:
    """An attack or a noise control: one variant of every image, besides the clean image."""

    name: str
    role: Literal["attack", "noise"]
    epsilon: int
    key: str  # arms with equal keys generate equal variants from equal images
    control: str | None = None  # the name of an attack's noise arm
    targeted: bool = False
    surrogates: list[tuple[str, str]] = field(default_factory=list)  # names and weight hashes


@dataclass(frozen=True)
class TargetRecord:
    """A target's description and state. `resolve_target_state` computes state transitions."""

    name: str
    kind: str
    form: AnswerForm
    prompts: tuple[Prompt | None, ...]
    repeat: bool
    max_rate: float | None
    metric: str | None  # a name in the registry `METRICS`
    host: str | None = None  # None for a local target
    price_per_1000: float | None = None
    fingerprint: str | None = None
    classes: ClassList | None = None
    state: Literal["waiting", "skipped", "stopped", "finished"] = "waiting"
    reason: str = ""  # why the target was skipped or stopped
    baseline: str | None = None  # the name of a directory under baselines/
    source_classes: tuple[str, ...] = ()  # the classes whose images are judged; empty for all

    @property
    def is_resumable(self) -> bool:
        """Whether resuming the run would send further queries to this target."""
        return self.state in ("waiting", "stopped")


@dataclass(frozen=True)
class Manifest:
    """The metadata needed to resume or rescore a run."""

    format: int
    name: str
    created: str
    audit_file: str | None
    settings: dict[str, Any]  # resolved, including defaults
    identity: dict[str, Any]  # the settings and input hashes that must match to resume the run
    libraries: dict[str, str]
    device: str
    rules: ScoringConfig
    arms: list[Arm]
    found: int  # number of images before `data.limit` applies
    missing: list[str]  # in the label file but not in the image directory
    unlisted: list[str]  # in the image directory but not in the label file
    notes: list[str]
    targets: list[TargetRecord]
    ended: bool = False  # whether the last attempt wrote its reports

    def __post_init__(self) -> None:
        # Also applies on reading, because earlier releases stored the targets' settings verbatim.
        if sections := self.settings.get("targets"):
            self.settings["targets"] = [mask_settings(section) for section in sections]
        if sections := self.identity.get("targets"):
            self.identity["targets"] = {k: mask_identity(v) for k, v in sections.items()}

    @property
    def attacks(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.role == "attack"]

    def get_queried_arms(self, target: TargetRecord) -> list[str]:
        """Return the names of the arms that `target` is queried on, starting with `clean`."""
        return [CLEAN, *(arm.name for arm in self.arms), *([REPEAT] if target.repeat else [])]


def resolve_target_state(
    target: TargetRecord,
    *,
    is_complete: bool = False,
    stop_reason: str | None = None,
    is_conclusive: bool = False,
) -> TargetRecord:
    """Compute the state of a target after an attempt to query it.

    Args:
        target: The record. Only the state `waiting` has transitions.
        is_complete: Whether a final response is stored for every planned query.
        stop_reason: Why querying stopped early, if it did.
        is_conclusive: Whether the stored responses already decide the verdict. Such a target is
            finished despite a few retryable failures; otherwise every resume would repeat the
            old verdict.

    Returns:
        `target`, or a copy with a new `state` and `reason`.
    """
    if target.state != "waiting":
        return target
    if stop_reason and not is_complete:
        return replace(target, state="stopped", reason=stop_reason)
    return replace(target, state="finished") if is_complete or is_conclusive else target
