"""Every component against the CPU, and recovery from lack of memory and float16 overflow."""

import copy
import warnings
from unittest.mock import patch

import torch
from torch import nn

from gpu_stages.workloads import create_images, create_model, release_memory
from sea_eval import Attack, AttackSettings
from sea_eval.attackers import rng
from sea_eval.attackers.losses import LOSSES
from sea_eval.attackers.recipes import resolve
from sea_eval.attackers.selections import SELECTIONS
from sea_eval.attackers.strategies import STRATEGIES
from sea_eval.attackers.techniques import TECHNIQUES

ARCHITECTURES = ["resnet18", "mobilenetv3_small_100", "densenet121"]
IMAGE_SIZE = 224
# The sign magnifies rounding, so some pixels differ. A wrong formula leaves about half equal.
MIN_EQUAL_FRACTION = 0.9
_FEW_COPIES = {"vt": {"copies": 2}, "pgn": {"copies": 1}, "ssa": {"copies": 2}, "si": {"copies": 2}}
_FEW_ROUNDS = {"svre": {"rounds": 1}, "smer": {"rounds": 1}}


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
@patch.object(rng, "COUNTER_BASED_DEVICE_TYPES", ("cpu", "cuda"))  # the same noise on both
def check_components(options):
    pool = [create_model(name, options.device) for name in options.architectures or ARCHITECTURES]
    images, labels = create_images(min(2, options.images), IMAGE_SIZE)
    failures, is_cuda = [], options.device.type == "cuda"

    def compare_images(name, attacked, expected):
        fraction = (attacked == expected).float().mean().item()
        distance = (attacked.int() - images.int()).abs().max().item()
        print(f"{name:24} {fraction:7.2%} of pixels equal, largest change {distance}")
        if fraction < MIN_EQUAL_FRACTION or not 0 < distance <= AttackSettings.epsilon:
            failures.append(name)

    for name, settings in list_cases(min(2, len(pool)), options.steps or 2).items():
        attack = Attack(pool, settings, device=options.device)
        expected = Attack(pool, settings, device="cpu")(images, labels)
        compare_images(name, attack(images, labels), expected)
        # Selection "learned" reads each step's loss on the host.
        if (
            is_cuda
            and name != "learned"
            and (count := count_synchronizations(attack, images, labels))
        ):
            failures.append(f"{name} ({count} synchronizations)")
    if is_cuda:  # the unit tests simulate these on a CPU
        for craft_pair in (craft_out_of_memory, craft_offloaded, craft_with_overflow):
            release_memory()
            compare_images(craft_pair.__name__, *craft_pair(pool, images, labels, options.device))
    if failures:
        raise RuntimeError(f"these cases failed: {', '.join(failures)}")


def list_cases(per_step, steps):
    """Return float32 settings for each component, by name."""
    common = {"per_step": per_step, "steps": steps, "precision": "float32"}
    changes = {
        **{
            name: {"techniques": [{"name": name} | _FEW_COPIES.get(name, {})]}
            for name in TECHNIQUES
        },
        **{name: {"strategy": {"name": name} | _FEW_ROUNDS.get(name, {})} for name in STRATEGIES},
        **{name: {"selection": name} for name in SELECTIONS},
        **{name: {"loss": name} for name in LOSSES},
        "targeted": {"targeted": True},
    }
    changes["fgsm"]["steps"] = 1
    cases = {name: AttackSettings(**common | change) for name, change in changes.items()}
    return cases | {"strong": resolve("strong", common)}


def count_synchronizations(attack, images, labels):
    """Return how often the host waits for the GPU within the steps of a warm `attack`."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        attack(
            images,
            labels,
            observer=lambda run: torch.cuda.set_sync_debug_mode("warn"),
            on_step=lambda progress: torch.cuda.set_sync_debug_mode("default"),
        )
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def create_attack(pool, device, precision="float32", batch_size=None):
    settings = AttackSettings(per_step=len(pool), steps=2, precision=precision)
    return Attack(pool, settings, device=device, batch_size=batch_size)


def craft_out_of_memory(pool, images, labels, device):
    """Return images from a batch that exceeds 3 GB, and their reference."""
    attack = create_attack(pool, device, batch_size=128)
    expected = attack(images, labels)
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, 3e9 / total_bytes), device)
    try:
        attacked = attack(images.repeat(64, 1, 1, 1), labels.repeat(64))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    if attack.batch_size == 128:
        raise RuntimeError("a batch of 128 did not run out of memory")
    return attacked[-len(images) :], expected


def craft_offloaded(pool, images, labels, device):
    """Return images crafted with only 3 GB free, and their reference."""
    expected, offloaded_flags = create_attack(pool, device)(images, labels), []
    ballast = torch.empty(
        torch.cuda.mem_get_info(device)[0] - int(3e9), dtype=torch.uint8, device=device
    )
    attacked = create_attack(copy.deepcopy(pool), device)(
        images,
        labels,
        observer=lambda run: offloaded_flags.extend(model.source for model in run.models.values()),
    )
    del ballast
    if not all(source and source.is_offloaded for source in offloaded_flags):
        raise RuntimeError("the surrogates stayed on a full device")
    return attacked, expected


def craft_with_overflow(pool, images, labels, device):
    """Return images from a surrogate that overflows float16, and their float32 reference."""
    model = _Overflowing()
    attack = create_attack([model], device, precision="auto")
    precisions = []
    attacked = attack(
        images, labels, observer=lambda run: precisions.append(run.models[0].use_half)
    )
    if not precisions[0] or precisions[-1]:
        raise RuntimeError(f"expected float16, then float32; use_half was {precisions}")
    return attacked, create_attack([model], device)(images, labels)


class _Overflowing(nn.Module):
    """Amplifies smooth images beyond float16's range, but not the white-noise probe image."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 8, 8), nn.Linear(8, 1000)

    def forward(self, images):
        roughness = images.detach().diff().abs().mean((1, 2, 3), keepdim=True)
        gain = torch.where(roughness < 0.2, 1e6, 1.0)
        return self.head((self.conv(images * gain) / gain).square().mean((2, 3)))
