"""The registry of target kinds. An adapter's module is imported only when its kind is used."""

from pkgutil import resolve_name
from typing import Any

from sea_eval import plugins
from sea_eval.errors import InputError
from sea_eval.evaluators.adapter import Adapter

TARGET_KINDS = {
    "local": "sea_eval.evaluators.local.classifier:LocalClassifier",
    "local-vlm": "sea_eval.evaluators.local.vlm:LocalVlm",
    "google": "sea_eval.evaluators.providers.google:GoogleVision",
    "baidu": "sea_eval.evaluators.providers.baidu:BaiduVision",
    "qwen": "sea_eval.evaluators.providers.qwen:Qwen",
    "chatglm": "sea_eval.evaluators.providers.chatglm:ChatGlm",
    "openai": "sea_eval.evaluators.providers.openai:OpenAiCompatible",
    "http": "sea_eval.evaluators.providers.http:HttpClassifier",
}


def get_adapter_class(kind: str) -> type[Adapter[Any]]:
    """Return the adapter class of a target kind.

    Args:
        kind: A key of `TARGET_KINDS`, or a plugin reference `python:module:name`.

    Raises:
        InputError: `kind` is unknown, or does not refer to a subclass of `Adapter`.
    """
    entry = plugins.resolve_component(kind, TARGET_KINDS, "target kind")
    adapter_class = resolve_name(entry) if kind in TARGET_KINDS else entry
    if not (isinstance(adapter_class, type) and issubclass(adapter_class, Adapter)):
        raise InputError(f"kind {kind!r} must be a subclass of sea_eval.Adapter")
    return adapter_class
