"""The settings that, together with the surrogate pool, determine an attack's output."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

from sea_eval import plugins
from sea_eval.attackers.losses import LOSSES, Loss
from sea_eval.attackers.options import (
    Count,
    NonNegativeFloat,
    Range,
    build_component,
    serialize_component,
    validate_value,
)
from sea_eval.attackers.selections import SELECTIONS, Selection
from sea_eval.attackers.strategies import STRATEGIES, Strategy
from sea_eval.attackers.techniques import TECHNIQUES, Technique
from sea_eval.errors import InputError

# A component's name, or a dict of its `name` and its settings.
ComponentSpec = str | dict[str, Any]


class AttackComponents(NamedTuple):
    """The components of one batch. They may be stateful, so batches do not share them."""

    selection: Selection
    strategy: Strategy
    techniques: tuple[Technique, ...]
    loss: Loss


@dataclass(frozen=True)
class AttackSettings:
    """Validated attack settings. The defaults are the paper's Algorithm 1.

    A component is named by its registry key or by `python:module:name`. On creation, `strategy`
    and `techniques` are normalized to dicts that list every setting, and `techniques` is sorted
    into application order.

    Args:
        per_step: Surrogates per step, the paper's m. None means half the pool, from 1 to 4.
        selection: The component that chooses each step's surrogates.
        strategy: The component that combines them: a name, or a dict of `name` and its settings.
        techniques: Transfer techniques in any order, each a name or such a dict.
        loss: The loss function.
        targeted: Whether to move toward a target class instead of away from the label.
        epsilon: The L-infinity bound on the perturbation, in 8-bit levels.
        steps: The number of iterations.
        step_size: In 8-bit levels. None means the strategy's default.
        momentum: The decay factor of the accumulated gradient.
        seed: Seeds all of the attack's random numbers.
        precision: "auto" uses half precision where it is fast; "float32" disables it.
        compile: Whether to compile each surrogate's pass with `torch.compile`.

    Raises:
        InputError: A value is invalid, or two settings conflict.
    """

    per_step: Count | None = None
    selection: str = "random"
    strategy: ComponentSpec = "mean"
    techniques: Sequence[ComponentSpec] = ()
    loss: str = "ce"
    targeted: bool = False
    epsilon: Annotated[int, Range(0, 255)] = 16
    steps: Count = 10
    step_size: NonNegativeFloat | None = None
    momentum: NonNegativeFloat = 1.0
    seed: Annotated[int, Range(0)] = 0
    precision: Literal["auto", "float32"] = "auto"
    compile: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.epsilon, float) and 0 < self.epsilon < 1:
            raise InputError(
                f"epsilon must be an integer number of 8-bit levels; for {self.epsilon:g} of the"
                f" pixel range, write epsilon = {max(1, round(self.epsilon * 255))}"
            )
        if not isinstance(self.techniques, list | tuple):
            raise InputError(f"techniques must be a list, such as [{self.techniques!r}]")
        # The dataclass is frozen, so normalized values are assigned through `vars`.
        for key, annotation in get_type_hints(type(self), include_extras=True).items():
            vars(self)[key] = validate_value(key, getattr(self, key), annotation)
        self._normalize_components()
        self._validate_combination()

    def __eq__(self, other: object) -> bool:
        """Compare by value, so that `ResolvedSettings` can equal `AttackSettings`."""
        return asdict(self) == asdict(other) if isinstance(other, AttackSettings) else False

    def __hash__(self) -> int:
        return hash(json.dumps(asdict(self), sort_keys=True))

    def resolve_for_pool(self, pool_size: int) -> "ResolvedSettings":
        """Fill in the defaults of `per_step` and `step_size` for `pool_size` surrogates.

        Raises:
            InputError: The pool is empty, or smaller than `per_step`.
        """
        if pool_size < 1:
            raise InputError("surrogates is empty; list at least one model")
        per_step = self.per_step or min(4, max(1, pool_size // 2))
        if per_step > pool_size:
            raise InputError(
                f"per_step = {per_step} exceeds the number of surrogates, {pool_size};"
                " lower per_step or add surrogates"
            )
        step_size = self.step_size or self.build_components().strategy.get_default_step_size(
            self.epsilon, self.steps
        )
        values: dict[str, Any] = asdict(self) | {"per_step": per_step, "step_size": step_size}
        return ResolvedSettings(**values)

    def build_components(self) -> AttackComponents:
        """Create new instances of the selection, strategy, techniques and loss."""
        return AttackComponents(
            build_component(self.selection, SELECTIONS, Selection),
            build_component(self.strategy, STRATEGIES, Strategy),
            tuple(build_component(spec, TECHNIQUES, Technique) for spec in self.techniques),
            build_component(self.loss, LOSSES, Loss),
        )

    def list_eager_components(self) -> list[str]:
        """List the components that may access a surrogate's layers, which a static graph lacks."""
        names = map(_get_name, (self.strategy, *self.techniques))
        return [name for name in names if name == "ghost" or name.startswith(plugins.PREFIX)]

    def _normalize_components(self) -> None:
        """Make component defaults explicit, sort the techniques and apply implied settings."""
        selection, strategy, techniques, loss = self.build_components()
        pairs = sorted(
            zip(self.techniques, techniques, strict=True), key=lambda pair: pair[1].order
        )
        vars(self).update(
            selection=serialize_component(self.selection, selection)["name"],
            loss=serialize_component(self.loss, loss)["name"],
            strategy=serialize_component(self.strategy, strategy),
            techniques=tuple(serialize_component(spec, technique) for spec, technique in pairs),
        )
        for spec, technique in pairs:
            for key, value in technique.implied_settings.items():
                if getattr(self, key) not in (value, getattr(AttackSettings, key)):
                    raise InputError(
                        f"technique {_get_name(spec)!r} implies {key} = {value}, but {key} ="
                        f" {getattr(self, key)}; set {key} = {value} or remove the technique"
                    )
                vars(self)[key] = value

    def _validate_combination(self) -> None:
        components = self.build_components()
        strategy_name, names = _get_name(self.strategy), list(map(_get_name, self.techniques))
        for name, technique in zip(names, components.techniques, strict=True):
            if names.count(name) > 1:
                raise InputError(f"techniques lists {name!r} twice; remove the duplicate")
            if technique.requires_momentum and not self.momentum:
                raise InputError(
                    f"technique {name!r} requires momentum above 0, but momentum = 0; raise"
                    " momentum, and remove 'fgsm' and 'i-fgsm', which set it to 0"
                )
            if technique.requires_single_gradient and components.strategy.has_inner_steps:
                raise InputError(
                    f"technique {name!r} requires one gradient per step, but strategy"
                    f" {strategy_name!r} computes several; remove the technique or change strategy"
                )
        if self.compile and (eager_names := self.list_eager_components()):
            raise InputError(
                f"compile = true excludes {eager_names[0]!r}, which may need a surrogate's layers;"
                " set compile = false or remove that component"
            )
        if self.compile and strategy_name == "adaea":
            raise InputError(
                "compile = true excludes 'adaea', which runs two backward passes through one"
                " forward pass; set compile = false or change strategy"
            )
        if self.loss in components.strategy.excluded_losses:
            raise InputError(
                f"loss {self.loss!r} is undefined for strategy {strategy_name!r};"
                " change loss or strategy"
            )
        if self.epsilon and self.step_size is not None and self.step_size * self.steps < 0.99:
            raise InputError(
                f"step_size is in 8-bit levels, and {self.steps} steps of {self.step_size:g}"
                " change a pixel by less than one level; for 2/255, write step_size = 2"
            )


@dataclass(frozen=True, eq=False)
class ResolvedSettings(AttackSettings):
    """Attack settings for a specific pool, in which `per_step` and `step_size` are required."""

    per_step: Count = field(kw_only=True)
    step_size: NonNegativeFloat = field(kw_only=True)


def _get_name(spec: ComponentSpec) -> str:
    return spec if isinstance(spec, str) else str(spec["name"])
