"""Audit a vision system against transfer attacks. The public names are imported lazily."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sea_eval.attackers.attack import Attack as Attack
    from sea_eval.attackers.settings import AttackSettings as AttackSettings
    from sea_eval.errors import InputError as InputError
    from sea_eval.evaluators.adapter import Adapter as Adapter
    from sea_eval.evaluators.answers import Answer as Answer
    from sea_eval.evaluators.answers import Label as Label
    from sea_eval.evaluators.hosted import HostedAdapter as HostedAdapter
    from sea_eval.pipeline.config.loader import load_audit as load_audit
    from sea_eval.pipeline.reporting.writer import rescore as rescore
    from sea_eval.pipeline.runner.audit_runner import craft_audit as craft_audit
    from sea_eval.pipeline.runner.audit_runner import run_audit as run_audit
    from sea_eval.pipeline.scoring.results import Report as Report
    from sea_eval.zoo.models import load_model as load_model
    from sea_eval.zoo.pools import POOLS as POOLS
    from sea_eval.zoo.spec import ModelSpec as ModelSpec

_MODULE_BY_NAME = {
    "Adapter": "evaluators.adapter",
    "Answer": "evaluators.answers",
    "Attack": "attackers.attack",
    "AttackSettings": "attackers.settings",
    "HostedAdapter": "evaluators.hosted",
    "InputError": "errors",
    "Label": "evaluators.answers",
    "ModelSpec": "zoo.spec",
    "POOLS": "zoo.pools",
    "Report": "pipeline.scoring.results",
    "craft_audit": "pipeline.runner.audit_runner",
    "load_audit": "pipeline.config.loader",
    "load_model": "zoo.models",
    "rescore": "pipeline.reporting.writer",
    "run_audit": "pipeline.runner.audit_runner",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
