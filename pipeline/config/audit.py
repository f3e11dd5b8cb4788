"""The top level of an audit file, and its `[cluster]` section."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sea_eval.evaluators.adapter import TargetSettings
from sea_eval.evaluators.registry import get_adapter_class
from sea_eval.pipeline.config.arm_names import CLEAN, NOISE, REPEAT
from sea_eval.pipeline.config.attack import AttackConfig, DirectoryName
from sea_eval.pipeline.config.data import DataConfig
from sea_eval.pipeline.config.schedule import AlertsConfig, ScheduleConfig
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.settings import AuditPath, Settings


def _validate_target(entry: Any, info: ValidationInfo) -> Any:
    """Validate a `[[targets]]` entry with the settings class of its `kind`."""
    if not isinstance(entry, dict):
        return entry
    if not isinstance(entry.get("kind"), str):
        raise ValueError('kind is required and must be a string, such as kind = "local"')
    settings_type = get_adapter_class(entry["kind"]).settings_type
    defaults = {"device": info.data.get("device")} if "device" in settings_type.model_fields else {}
    return settings_type.model_validate(defaults | entry, context=info.context)


_TargetEntry = Annotated[SerializeAsAny[TargetSettings], BeforeValidator(_validate_target)]


class ClusterConfig(Settings):
    """The `[cluster]` section. At most one key is set.

    Attributes:
        scheduler: The address of a running Dask scheduler.
        workers: The number of local workers to start. The default is one per GPU.
    """

    scheduler: str | None = None
    workers: PositiveInt | Literal["gpus"] | None = None

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        if self.scheduler and self.workers:
            raise ValueError("scheduler and workers are mutually exclusive; remove one")
        return self


class AuditBaseConfig(Settings):
    """The keys needed to send an alert even if the rest of the audit file is invalid.

    Attributes:
        name: The name of the audit, and of its directory under `runs`.
        runs: The parent directory of all series of runs.
        alerts: The `[alerts]` section.
    """

    name: DirectoryName
    runs: AuditPath = Field(default=Path("runs"), validate_default=True)
    alerts: AlertsConfig = Field(default=AlertsConfig(), exclude=True, repr=False)


class Audit(AuditBaseConfig):
    """A validated audit file. Create one with `load_audit`.

    Attributes:
        seed: The seed of the image sample and the noise, and the default seed of the attacks.
        note: Free text that the reports display.
        device: The default device of the attacks and the local targets.
        shard_size: Images per crafting job. None selects it automatically.
    """

    seed: int = Field(default=0, ge=0, lt=2**63, strict=True)
    note: str | None = None
    device: str = "auto"
    shard_size: int | None = Field(default=None, ge=1, strict=True)
    data: DataConfig
    attacks: tuple[AttackConfig, ...] = Field(default=(), validate_default=True)
    targets: tuple[_TargetEntry, ...] = ()
    scoring: ScoringConfig = ScoringConfig()
    schedule: ScheduleConfig | None = None
    cluster: ClusterConfig | None = None

    _file: Path | None = PrivateAttr()
    _directory: Path = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._file = (context or {}).get("file")
        self._directory = (context or {}).get("directory", Path.cwd())

    @property
    def file(self) -> Path | None:
        """The path of the audit file, or None if the audit was loaded from a mapping."""
        return self._file

    @property
    def directory(self) -> Path:
        """The base of relative paths, which also contains the secrets file and plugin modules."""
        return self._directory

    @field_validator("attacks", mode="before")
    @classmethod
    def _apply_attack_defaults(cls, attacks: Any, info: ValidationInfo) -> Any:
        if not isinstance(attacks, list | tuple):
            return attacks
        defaults = {key: info.data[key] for key in ("seed", "device") if key in info.data}
        return [defaults | entry if isinstance(entry, dict) else entry for entry in attacks or [{}]]

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        # Attack names become directory names, and a file system may be case-insensitive.
        attack_names = [attack.name.casefold() for attack in self.attacks]
        for name in attack_names:
            if re.fullmatch(rf"{CLEAN}|{REPEAT}|{NOISE}(-\d+)?", name):
                raise ValueError(f"attacks: {name!r} is the name of a control; rename the attack")
        target_names = [target.name for target in self.targets]
        for key, names in (("attacks", attack_names), ("targets", target_names)):
            for name, count in Counter(names).items():
                if count > 1:
                    raise ValueError(f"{key}: {count} are named {name!r}; use unique names")
        return self


def get_noise_arm_names(audit: Audit) -> dict[int, str]:
    """Map each ε of the attacks to its noise arm: `noise` for the largest, else `noise-<ε>`."""
    largest, *others = sorted({attack.settings.epsilon for attack in audit.attacks}, reverse=True)
    return {largest: NOISE} | {epsilon: f"{NOISE}-{epsilon}" for epsilon in others}
