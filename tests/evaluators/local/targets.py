"""Helpers that configure and query local classifier targets."""

from io import BytesIO

from PIL import Image

from sea_eval.evaluators.local.classifier import LocalClassifier, LocalSettings
from sea_eval.evaluators.secrets import Secrets

TINY_MODEL = "python:tests.helpers.tiny:target"
CORNER_MODEL = "python:tests.zoo.factories:create_corner_classifier"
NAN_FOR_RED_MODEL = "python:tests.zoo.factories:create_nan_for_red"


def create_settings(model=TINY_MODEL, audit_directory=None, **overrides):
    section = {"name": "shop", "kind": "local", "model": model, **overrides}
    context = {"directory": audit_directory} if audit_directory else None
    return LocalSettings.model_validate(section, context=context)


def connect_target(model=TINY_MODEL, **overrides):
    target = LocalClassifier(create_settings(model, **overrides))
    target.connect(Secrets())
    return target


def encode_image(content, size=(16, 16)):
    """Encode a pixel array, or an image of `size` in a single colour, as PNG."""
    is_colour = isinstance(content, str | tuple)
    image = Image.new("RGB", size, content) if is_colour else Image.fromarray(content)
    image.save(buffer := BytesIO(), "PNG")
    return buffer.getvalue()


def list_predictions(responses):
    """Return each response's top label, or its status if it has no label."""
    return [
        response.labels[0].name if response.labels else response.status for response in responses
    ]
