"""The frozen import paths, members, signatures and extension hooks."""

import inspect
import logging
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from pkgutil import resolve_name
from typing import ClassVar

import pytest
import torch

import sea_eval
from sea_eval import POOLS, Attack, AttackSettings, ModelSpec, load_model, run_audit
from sea_eval.attackers.diversity import measure_diversity
from sea_eval.attackers.losses import Loss
from sea_eval.attackers.options import Share
from sea_eval.attackers.run import Run
from sea_eval.attackers.selections import Selection
from sea_eval.attackers.strategies import Strategy
from sea_eval.attackers.techniques import Technique, Transform
from sea_eval.evaluators.adapter import TargetFacts
from sea_eval.evaluators.answers import Label, ranking
from sea_eval.evaluators.faults import Fault, ServiceError
from sea_eval.evaluators.preprocessors import Preprocessor
from sea_eval.evaluators.transport import WiredAdapter
from tests.contracts.golden import create_models
from tests.contracts.support import CLASSES, SURROGATES, create_images

TOP_LEVEL_NAMES = """
    Adapter Answer Attack AttackSettings HostedAdapter InputError Label ModelSpec POOLS Report
    craft_audit load_audit load_model rescore run_audit
"""
IMPORT_PATHS = """
    attackers.attack:Attack attackers.settings:AttackSettings attackers.recipes:resolve
    attackers.options:Share attackers.run:Run attackers.diversity:measure_diversity
    attackers.techniques:Technique attackers.techniques:Transform attackers.strategies:Strategy
    attackers.selections:Selection attackers.losses:Loss
    evaluators.adapter:TargetFacts evaluators.answers:Label evaluators.answers:ranking
    evaluators.transport:WiredAdapter evaluators.faults:ServiceError evaluators.faults:Fault
    evaluators.preprocessors:Preprocessor
    zoo.models:load_model zoo.pools:POOLS flows.audit:audit_flow cli:main
"""
# The positional parameters in order, then after `*` those that callers pass by keyword.
SIGNATURES = {
    ":run_audit": "audit out * offline",
    ":craft_audit": "audit out",
    ":rescore": "folder * max_rate metric semantic_model label_threshold description_threshold",
    ":load_audit": "path * limit targets",
    ":Attack": "surrogates settings * device batch_size",
    ":Attack.__call__": "self images labels targets * on_step",
    ":Attack.predict": "self images",
    ":Attack.choose_targets": "self images labels targets",
    ":AttackSettings": "per_step selection strategy techniques loss targeted epsilon steps"
    " step_size momentum seed precision",
    ":ModelSpec": "name weights classes size mean std folder",
    ":Report.result": "self target arm prompt",
    ":Answer": "status labels text detail",
    ":Label": "name id score",
    ":Adapter.connect": "self secrets",
    ":Adapter.ask": "self images prompt",
    ".attackers.recipes:resolve": "recipe overrides",
    ".attackers.diversity:measure_diversity": "attack images labels targets * on_step",
    ".attackers.techniques:Transform.transform": "self run points",
    ".attackers.techniques:Technique.gradient": "self run points inner",
    ".attackers.techniques:Technique.model": "self run model",
    ".attackers.techniques:Technique.forward": "self run model points inner",
    ".attackers.techniques:Technique.smooth": "self run gradient",
    ".attackers.techniques:Technique.finish": "self run images",
    ".attackers.strategies:Strategy.fuse": "self run logits",
    ".attackers.strategies:Strategy.direction": "self run",
    ".attackers.selections:Selection.schedule": "self pool per_step rng group",
    ".attackers.losses:Loss.__call__": "self logits classes",
    ".evaluators.adapter:TargetFacts": "classes fingerprint",
    ".evaluators.faults:ServiceError": "fault detail retry_after",
    ".evaluators.preprocessors:Preprocessor.apply": "self image",
    ".flows.audit:audit_flow.fn": "audit out offline limit targets",
}
RUN_MEMBERS = """
    draws draws.numbers draws.uniform draws.normal fused images clean classes momentum epsilon step
    step_size settings models logits all_logits loss gradient project
"""

called_hooks = set()


@pytest.fixture(autouse=True)
def _clear_called_hooks():
    called_hooks.clear()


@dataclass
class CustomTechnique(Technique):
    share: Share = 0.5

    def gradient(self, run, points, *, inner):
        called_hooks.add(f"gradient(share={self.share})")
        assert isinstance(run, Run)
        attrgetter(*RUN_MEMBERS.split())(run)
        return inner(run.project(points))

    def model(self, run, model):
        called_hooks.add("model")
        return model

    def forward(self, run, model, points, *, inner):
        called_hooks.add("forward")
        return inner(points)

    def smooth(self, run, gradient):
        called_hooks.add("smooth")
        return gradient

    def finish(self, run, images):
        called_hooks.add("finish")
        return images


class CustomTransform(Transform):
    def transform(self, run, points):
        called_hooks.add("transform")
        assert len(run.draws.numbers("custom", 2)) == len(points)
        noise = run.draws.uniform("custom", points) + run.draws.normal("custom", points)
        return points + run.epsilon * noise


class FusingStrategy(Strategy):
    def fuse(self, run, logits):
        called_hooks.add("fuse")
        return run.loss(logits.mean(0))


class DirectingStrategy(Strategy):
    def direction(self, run):
        called_hooks.add("direction")
        assert len(run.all_logits(run.images)) == len(run.models)
        index = next(iter(run.models))
        return run.gradient(lambda x: run.fused(run.loss(run.logits(index, x))), run.images)


class CustomSelection(Selection):
    def schedule(self, pool, per_step, rng, group):
        called_hooks.add("schedule")
        while True:
            yield rng.permutation(pool)[:per_step].tolist()


class CustomLoss(Loss):
    def __call__(self, logits, classes):
        called_hooks.add("loss")
        return -logits.gather(1, classes[:, None])[:, 0]


class CustomDefence(Preprocessor):
    def apply(self, image):
        called_hooks.add("apply")
        return image


class CustomAdapter(WiredAdapter):
    form = "ranking"
    timeouts: ClassVar[list] = []

    def connect(self, secrets):
        self.wire.headers["Authorization"] = secrets.require("CONTRACT_TOKEN")
        self.timeouts.append(self.settings.timeout)
        return TargetFacts()

    def ask(self, images, prompt):
        [png] = images
        [prediction] = self.wire.post(self.settings.endpoint, content=png).json()["predictions"]
        return [ranking([Label(prediction["label"], score=prediction["score"])])]


def format_reference(component):
    return f"python:{__name__}:{component.__name__}"


@pytest.mark.parametrize("name", TOP_LEVEL_NAMES.split())
def test_top_level_name_is_exported(name):
    assert name in sea_eval.__all__
    assert getattr(sea_eval, name) is not None


@pytest.mark.parametrize("path", IMPORT_PATHS.split())
def test_import_path_resolves(path):
    component = resolve_name(f"sea_eval.{path}")
    assert component is getattr(sea_eval, path.partition(":")[2], component)


@pytest.mark.parametrize(("path", "expected"), SIGNATURES.items())
def test_signature_keeps_its_parameters(path, expected):
    positional, _, keywords = (part.split() for part in expected.partition("*"))
    parameters = inspect.signature(resolve_name(f"sea_eval{path}")).parameters
    assert list(parameters)[: len(positional)] == positional
    assert all(parameters[name].kind.name == "POSITIONAL_OR_KEYWORD" for name in positional)
    assert set(keywords) <= set(parameters)


def test_fault_keeps_its_members():
    members = "PASSING THROTTLED UNREACHABLE REJECTED MODERATED QUOTA CREDENTIALS SETUP"
    assert set(members.split()) <= set(Fault.__members__)
    assert ServiceError(Fault.QUOTA, "no credit").fault is Fault.QUOTA


def test_exported_types_keep_their_bases():
    assert issubclass(sea_eval.InputError, ValueError)
    assert issubclass(WiredAdapter, sea_eval.HostedAdapter)
    assert issubclass(sea_eval.HostedAdapter, sea_eval.Adapter)


def test_model_preparation_logger_keeps_its_name():
    import_module("sea_eval.attackers.prepare")
    assert "sea_eval.attackers.prepare" in logging.root.manager.loggerDict


def test_loaded_model_exposes_class_names():
    spec = ModelSpec(f"python:{__name__}:create_network", classes=tuple(CLASSES))
    assert list(load_model(spec).classes.names) == CLASSES
    assert all(isinstance(name, str) for name in POOLS["small"])


def create_network():
    return create_models(1)[0]


@pytest.mark.parametrize(
    ("strategy", "strategy_hook"), [(FusingStrategy, "fuse"), (DirectingStrategy, "direction")]
)
def test_attack_calls_every_hook_of_custom_components(strategy, strategy_hook):
    settings = AttackSettings(
        steps=2,
        selection=format_reference(CustomSelection),
        strategy=format_reference(strategy),
        techniques=[
            {"name": format_reference(CustomTechnique), "share": 0.25},
            format_reference(CustomTransform),
        ],
        loss=format_reference(CustomLoss),
    )
    attack = Attack(surrogates=create_models(3), settings=settings, device="cpu", batch_size=2)
    images, progress = create_images(2), []

    adversarial = attack(images=images, labels=attack.predict(images), on_step=progress.append)

    assert not torch.equal(adversarial, images)
    assert progress[-1] == len(images)
    expected = "gradient(share=0.25) model forward smooth finish transform schedule loss"
    assert called_hooks == {*expected.split(), strategy_hook}


def test_diversity_result_keeps_its_fields():
    attack = Attack(create_models(3), AttackSettings(per_step=2, steps=2), device="cpu")
    diversity = measure_diversity(attack, create_images(1))
    fields = "within within_signs across across_signs expected_models realised_models"
    assert None not in attrgetter(*fields.split())(diversity)


def test_audit_calls_every_hook_of_custom_adapter_and_defence(copy_project, emulator, monkeypatch):
    monkeypatch.chdir(copy_project())
    monkeypatch.setenv("CONTRACT_TOKEN", "contract-test-token")
    hosted = {"name": "custom", "kind": format_reference(CustomAdapter), "timeout": 60}
    hosted |= {"endpoint": f"http://{emulator.host}/classify", "requests_per_second": 1000}
    local = {"name": "local", "kind": "local", "model": "python:exact_models:target"}
    local |= {"classes": CLASSES, "defences": [format_reference(CustomDefence)]}
    audit = {
        "data": {"images": "photos", "size": 16},
        "attacks": [{"recipe": "paper", "surrogates": SURROGATES, "steps": 1}],
        "targets": [hosted, local],
    }

    report = run_audit(audit=audit, out="run", offline=False)

    assert isinstance(report, sea_eval.Report)
    assert report.result(target="custom", arm="sea").scored == 6
    assert (CustomAdapter.timeouts[-1], called_hooks) == (60, {"apply"})
