"""`sea-eval run` with one local target, beside its crafting and the target's passes alone."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from PIL import Image

from gpu_stages.workloads import DEFAULT, create_images, create_model, time_call
from sea_eval import Attack, ModelSpec, load_model
from sea_eval.cli.app import app

TARGET_ARCHITECTURE = "resnet50"
ARM_COUNT = 3  # clean, noise and attacked
TARGET_BATCH_SIZE = 128


def time_audit(options):
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        specs = [
            save_model(architecture, directory / f"{index}.pt", options.device)
            for index, architecture in enumerate(
                [TARGET_ARCHITECTURE, *DEFAULT.get_architectures(options)]
            )
        ]
        # The first audit loads the models; the second has other images, so it reuses no result.
        for name in ("cold", "warm"):
            images, labels = create_images(options.images, DEFAULT.image_size)
            audit_path = write_audit(directory / name, images, labels, specs, options)
            output_directory = directory / name / "run"
            arguments = ["run", str(audit_path), "--out", str(output_directory)]
            with redirect_stdout(io.StringIO()):
                seconds = time_call(partial(app, arguments, standalone_mode=False), options.device)
            report = json.loads((output_directory / "report.json").read_text(encoding="utf-8"))
            scored_count = min(result["scored"] for result in report["results"])
            print(f"{name} run: {seconds:.2f} s, {scored_count} images scored")
            if scored_count != options.images:
                raise RuntimeError(f"the audit scored {scored_count} of {options.images} images")
        target, *pool = map(load_model, specs)
    attack = Attack(pool, DEFAULT.resolve_settings(options), device=options.device)
    crafting_seconds = min(
        time_call(partial(attack, images, labels), options.device) for _ in range(2)
    )
    target_seconds = ARM_COUNT * time_target(target, images, options.device)
    print(
        f"alone, crafting takes {crafting_seconds:.2f} s and the target's passes"
        f" {target_seconds:.2f} s; the warm run less those passes is"
        f" {(seconds - target_seconds) / crafting_seconds:.2f}× the crafting"
    )


def save_model(architecture, path, device):
    torch.save(create_model(architecture, device).network.state_dict(), path)
    return ModelSpec(f"timm:{architecture}", weights=path)


def write_audit(directory, images, labels, specs, options):
    """Write the images as PNG files, their labels and an audit file, and return the last."""
    (directory / "images").mkdir(parents=True)

    def save_image(index):
        pixels = images[index].permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(directory / f"images/{index}.png")

    with ThreadPoolExecutor() as threads:
        list(threads.map(save_image, range(len(images))))
    rows = "".join(f"{index}.png,{label}\n" for index, label in enumerate(labels.tolist()))
    (directory / "labels.csv").write_text(f"filename,label\n{rows}", encoding="utf-8")
    target, *pool = (f"model = '{spec.name}', weights = '{spec.weights}'" for spec in specs)
    settings = DEFAULT.resolve_settings(options)
    lines = [
        f"device = '{options.device}'",
        f"targets = [{{name = 'target', kind = 'local', {target}}}]",
        "data = {images = 'images', labels = 'labels.csv', label_base = 0}",
        "[[attacks]]",
        f"surrogates = [{', '.join(f'{{{model}}}' for model in pool)}]",
        f"steps = {settings.steps}",
        f"compile = {json.dumps(settings.compile)}",
    ]
    (directory / "audit.toml").write_text("\n".join(lines), encoding="utf-8")
    return directory / "audit.toml"


@torch.inference_mode()
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def time_target(target, images, device):
    """Return the seconds for float32 passes over `images`, which are already on the device."""
    target, batches = target.to(device), (images.to(device) / 255).split(TARGET_BATCH_SIZE)
    return min(time_call(lambda: [target(batch) for batch in batches], device) for _ in range(2))
