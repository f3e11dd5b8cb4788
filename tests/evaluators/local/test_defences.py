import pytest
from pydantic import ValidationError

from sea_eval.evaluators.local.classifier import LocalSettings
from sea_eval.evaluators.local.defences import DEFENCES
from sea_eval.evaluators.preprocessors import (
    Preprocessor,
)
from tests.evaluators.local.targets import (
    CORNER_MODEL,
    connect_target,
    create_settings,
    encode_image,
    list_predictions,
)


class Invert(Preprocessor):
    def apply(self, image):
        return 1 - image


def test_built_in_and_custom_defences_apply_in_order():
    image, invert = (
        encode_image((140, 250, 100)),
        "python:tests.evaluators.local.test_defences:Invert",
    )
    one_bit = {"name": "bit-depth", "bits": 1}
    assert list_predictions(connect_target(CORNER_MODEL).ask([image], None)) == ["1"]
    assert list_predictions(
        connect_target(CORNER_MODEL, defences=[one_bit]).ask([image], None)
    ) == ["0"]
    assert list_predictions(
        connect_target(CORNER_MODEL, defences=[one_bit, invert]).ask([image], None)
    ) == ["2"]


def test_serialized_defences_include_defaults_and_validate():
    settings = create_settings(defences=list(DEFENCES))
    serialized = settings.model_dump(mode="json")
    assert serialized["defences"][0] == {"name": "jpeg", "quality": 75}
    assert LocalSettings.model_validate(serialized) == settings
    assert all(len(defence_class.__doc__.splitlines()) == 1 for defence_class in DEFENCES.values())


@pytest.mark.parametrize(
    ("defences", "message"),
    [
        (["jpg"], "did you mean 'jpeg'"),
        (["HGD"], 'model = "folder:hgd"'),
        ([{"quality": 50}], "a defence is a name"),
        ([{"name": "jpeg", "qualty": 50}], "did you mean 'quality'"),
        ([{"name": "jpeg", "quality": 0}], "quality"),
        (["smoothing", "jpeg"], "must be the last"),
        ([{"name": "smoothing", "samples": 10}], "always abstain"),
        (["python:tests.helpers.tiny:Tiny"], "subclass"),
    ],
)
def test_invalid_defences_are_rejected(defences, message):
    with pytest.raises(ValidationError, match=message):
        create_settings(defences=defences)
