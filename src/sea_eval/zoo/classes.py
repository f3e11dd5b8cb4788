"""The class names of a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from sea_eval.errors import InputError

# The names that TensorFlow's label files give to output 0 of a 1,001-way ImageNet head.
_BACKGROUND_NAMES = {"background", "dummy"}


@dataclass(frozen=True)
class ClassList:
    """A model's classes in output order. Lookups ignore case, underscores and extra whitespace."""

    names: tuple[str, ...]  # the display name of each class
    aliases: tuple[tuple[str, ...], ...] = ()  # other names of each class, such as its synset

    def __len__(self) -> int:
        return len(self.names)

    def find_index(self, label: str) -> int | None:
        """Return the index of the class named `label`, or None unless exactly one matches."""
        indices = self.find_matching_indices(label)
        return indices[0] if len(indices) == 1 else None

    def find_matching_indices(self, label: str) -> list[int]:
        """Return the indices of the classes named `label`. Names take precedence over aliases."""
        return self._indices_by_label.get(normalize_label(label), [])

    def get_unique_name(self, index: int) -> str:
        """Return an unambiguous name of the class, by which other class lists can also find it."""
        labels = (self.names[index], *(self.aliases[index] if self.aliases else ()))
        return next((label for label in labels if self.find_index(label) == index), labels[0])

    @cached_property
    def _indices_by_label(self) -> dict[str, list[int]]:
        return _index_labels(self.aliases) | _index_labels([(name,) for name in self.names])


@cache
def load_imagenet_classes() -> ClassList:
    """Return ImageNet's 1,000 classes, with synsets, full descriptions and synonyms as aliases."""
    from timm.data.imagenet_info import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    synsets = info.label_names()  # type: ignore[no-untyped-call]
    descriptions = [info.label_name_to_description(synset, detailed=False) for synset in synsets]
    return ClassList(
        names=tuple(description.split(", ")[0] for description in descriptions),
        aliases=tuple(
            (synset, description, *description.split(", "))
            for synset, description in zip(synsets, descriptions, strict=True)
        ),
    )


def resolve_classes(model_name: str, output_count: int, names: Sequence[str] | None) -> ClassList:
    """Return a model's classes, excluding ImageNet's background class.

    Args:
        model_name: For error messages.
        output_count: The width of the model's head.
        names: The class names. If None, 1,000 or 1,001 outputs mean ImageNet, and any other
            outputs are named by their indices.

    Raises:
        InputError: There are fewer than two outputs, or `names` has another length.
    """
    if output_count < 2:
        raise InputError(
            f"{model_name} has {output_count} output(s); a classifier needs one for each class"
        )
    if names is None:
        is_imagenet = output_count in (1000, 1001)
        return (
            load_imagenet_classes()
            if is_imagenet
            else ClassList(tuple(map(str, range(output_count))))
        )
    if len(names) == output_count == 1001 and normalize_label(names[0]) in _BACKGROUND_NAMES:
        names = names[1:]
    if len(names) != output_count and (len(names), output_count) != (1000, 1001):
        raise InputError(
            f"classes has {len(names)} names, but {model_name} has {output_count} outputs;"
            " list one name for each output"
        )
    return load_imagenet_classes() if _is_imagenet(names) else ClassList(tuple(names))


def _is_imagenet(names: Sequence[str]) -> bool:
    """Published lists rename a few classes, so allow unknown names but none at a wrong index."""
    if len(names) != 1000:
        return False
    classes = load_imagenet_classes()
    mismatches = [
        name
        for name, aliases in zip(names, classes.aliases, strict=True)
        if normalize_label(name) not in map(normalize_label, aliases)
    ]
    return len(mismatches) <= 50 and not any(map(classes.find_matching_indices, mismatches))


def normalize_label(label: str) -> str:
    """Return the form in which class names are compared: case-folded, with single spaces."""
    return " ".join(label.replace("_", " ").casefold().split())


def _index_labels(labels_by_class: Sequence[Sequence[str]]) -> dict[str, list[int]]:
    indices: dict[str, list[int]] = {}
    for index, labels in enumerate(labels_by_class):
        for label in set(map(normalize_label, labels)):
            indices.setdefault(label, []).append(index)
    return indices
