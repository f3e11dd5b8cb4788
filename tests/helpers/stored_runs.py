"""Build run directories from fixed responses, so that scoring tests need no model."""

from contextlib import contextmanager

from sea_eval.evaluators.answers import Answer, Label, Query, Status
from sea_eval.files import hash_values
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring.scorer import score_run
from sea_eval.pipeline.storage.database import ImageRow, ImageVariantRow
from sea_eval.pipeline.storage.manifest import RUN_FORMAT, Arm, Manifest, TargetRecord
from sea_eval.pipeline.storage.run_directory import open_writable_run


def build_response(value, form):
    """Convert an error status, a text, a label name or a list of labels into an `Answer`."""
    if isinstance(value, Status):
        return Answer(value, detail="error detail")
    if form == "text":
        return Answer(text=value)
    labels = [value] if isinstance(value, str) else value
    return Answer(
        labels=tuple(label if isinstance(label, Label) else Label(label) for label in labels)
    )


@contextmanager
def create_stored_run(
    directory, responses, *, labels=None, distance=16, missing=(), target_class=None, **target_keys
):
    """Write a run with one target, "shop", and yield it open for writing.

    Args:
        directory: The run directory.
        responses: Each arm's responses in image order, in a form that `build_response` accepts.
            None is a query that was never sent. The noise arm defaults to the clean responses.
        labels: The ground truth, in image order.
        distance: The L∞ distance recorded for every image variant.
        missing: Names of images that the label file lists but that do not exist.
        target_class: If set, every attack is targeted at this class.
        target_keys: Fields of the `TargetRecord`.
    """
    image_count = len(responses["clean"])
    responses = {"noise": responses["clean"]} | responses
    defaults = {"form": "ranking", "prompts": (None,), "max_rate": None, "metric": None}
    target = TargetRecord("shop", "http", repeat="repeat" in responses, **defaults | target_keys)
    attack_names = [name for name in responses if name not in ("clean", "noise", "repeat")]
    targeted = target_class is not None
    manifest = Manifest(
        format=RUN_FORMAT,
        name="audit",
        created="2027-01-01T00:00:00+00:00",
        audit_file=None,
        settings={"seed": 0},
        identity={},
        libraries={},
        device="cpu",
        rules=ScoringConfig(),
        arms=[
            *(Arm(name, "attack", 16, name, "noise", targeted) for name in attack_names),
            Arm("noise", "noise", 16, "noise"),
        ],
        found=image_count,
        missing=list(missing),
        unlisted=[],
        notes=[],
        targets=[target],
    )
    directory.mkdir(parents=True, exist_ok=True)
    with open_writable_run(directory, manifest) as run:
        run.database.add_images(
            ImageRow(image_id, f"{image_id}.png", f"{image_id}.png", str(image_id), label)
            for image_id, label in enumerate(labels or [None] * image_count)
        )
        run.database.save_variants(
            ImageVariantRow(
                image_id, arm, hash_values(image_id, arm), "0" * 64, distance, target_class
            )
            for image_id in range(image_count)
            for arm in ("clean", "noise", *attack_names)
        )
        run.database.save_responses(
            "shop",
            [
                (Query(image_id, arm, b"", prompt), build_response(value, target.form))
                for prompt in target.prompts
                for arm, values in responses.items()
                for image_id, value in enumerate(values)
                if value is not None
            ],
        )
        yield run


def score_responses(directory, responses, **run_options):
    """Create a run as `create_stored_run` does, and return its report."""
    with create_stored_run(directory, responses, **run_options) as run:
        return score_run(run)


def generate_labels(count):
    """Return `count` labels that cycle through seven classes."""
    return [f"class {index % 7}" for index in range(count)]


def change_labels(clean, changed_count, failed_count=0):
    """Copy `clean`, changing the first `changed_count` and failing the last `failed_count`."""
    unchanged = clean[changed_count : len(clean) - failed_count]
    return ["other"] * changed_count + unchanged + [Status.FAILED] * failed_count
