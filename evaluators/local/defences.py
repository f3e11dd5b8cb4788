"""The registry of defences, and validation of a local target's `defences` key."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, SerializeAsAny

from sea_eval import plugins
from sea_eval.errors import InputError
from sea_eval.evaluators.local.smoothing import Smoothing
from sea_eval.evaluators.preprocessors import BitDepth, Defence, Jpeg, Preprocessor, ResizePad
from sea_eval.zoo.checkpoints import CHECKPOINTS

DEFENCES: dict[str, type[Defence]] = {
    "jpeg": Jpeg,
    "bit-depth": BitDepth,
    "resize-pad": ResizePad,
    "smoothing": Smoothing,
}


def _parse_defence(entry: Any) -> Any:
    if isinstance(entry, Defence):
        return entry
    options = entry if isinstance(entry, dict) else {"name": entry}
    name = options.get("name")
    if not isinstance(name, str):
        raise InputError(
            'a defence is a name, or an inline table such as {name = "jpeg", quality = 50}; '
            f"got {entry!r}"
        )
    if name.lower() in CHECKPOINTS:
        raise InputError(f'{name} is a model, not a defence; write model = "folder:{name.lower()}"')
    defence_class = plugins.resolve_component(name, DEFENCES, "defence")
    if isinstance(defence_class, type) and issubclass(defence_class, Preprocessor | Smoothing):
        return defence_class.model_validate(options)
    raise InputError(f"{name} must be a subclass of {Preprocessor.__module__}.Preprocessor")


def _validate_order(defences: tuple[Defence, ...]) -> tuple[Defence, ...]:
    if any(isinstance(defence, Smoothing) for defence in defences[:-1]):
        raise InputError("smoothing makes the prediction, so it must be the last of the defences")
    return defences


Defences = Annotated[
    tuple[Annotated[SerializeAsAny[Defence], BeforeValidator(_parse_defence)], ...],
    BeforeValidator(lambda entries: [entries] if isinstance(entries, str | dict) else entries),
    AfterValidator(_validate_order),
]
