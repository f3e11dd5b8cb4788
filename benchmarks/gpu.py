"""Check and time the attack on a GPU, in stages that each take under four minutes on an H100.

    python benchmarks/gpu.py [STAGE ...]

The stages need torch, timm and this checkout. `paper` and `default` also time torchattacks if it is
installed, `audit` needs the package's other dependencies, and `precision` needs --photos and three
pretrained models. Elsewhere weights and images are random, which takes the same time.
"""

import argparse
import sys
import time
import traceback
from pathlib import Path
from pkgutil import resolve_name

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

import sea_eval  # noqa: E402

sea_eval.__path__.append(str(ROOT))  # attackers/ and the other top-level packages, uninstalled

STAGES = {
    "check": "gpu_stages.correctness:check_components",
    "paper": "gpu_stages.throughput:time_paper_attack",
    "default": "gpu_stages.throughput:time_default_attack",
    "profile": "gpu_stages.kernels:profile_attacks",
    "audit": "gpu_stages.audit:time_audit",
    "precision": "gpu_stages.precision:compare_precisions",
}


def parse_options():
    from sea_eval.zoo.devices import choose_device

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--device", default="cuda", type=choose_device)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64, 128, 256])
    parser.add_argument("--architectures", nargs="+", help="timm architectures, for both pools")
    parser.add_argument("--steps", type=int, help="replaces the number of steps of each attack")
    parser.add_argument("--compile", action="store_true", help="set compile = true")
    parser.add_argument("--eager", action="store_true", help="disable fused static graphs")
    parser.add_argument("--no-peers", action="store_true", help="skip torchattacks")
    parser.add_argument("--photos", type=Path, help="a directory of photos, for `precision`")
    options = parser.parse_args()
    if unknown := set(options.stages) - STAGES.keys():
        parser.error(f"unknown STAGE {min(unknown)!r}; choose from {', '.join(STAGES)}")
    if "precision" in options.stages and not options.photos:
        parser.error("stage precision needs --photos")
    options.stages = options.stages or [s for s in STAGES if s != "precision" or options.photos]
    return options


def main():
    from sea_eval.attackers.runtime import devices

    sys.stdout.reconfigure(line_buffering=True)
    options = parse_options()
    if options.eager:
        devices.FUSION_DEVICE_TYPES = ()
    is_cuda = options.device.type == "cuda"
    device_name = torch.cuda.get_device_name(options.device) if is_cuda else options.device.type
    print(f"{device_name}, torch {torch.__version__}")
    failed_stages = []
    for stage in options.stages:
        print(f"\n== {stage}")
        torch.manual_seed(0)
        start_time = time.perf_counter()
        try:
            resolve_name(STAGES[stage])(options)
        except Exception:  # GPU time is scarce, so the remaining stages still run
            traceback.print_exc()
            failed_stages.append(stage)
        print(f"== {stage} took {time.perf_counter() - start_time:.0f} s")
    if failed_stages:
        sys.exit(f"failed stages: {', '.join(failed_stages)}")


if __name__ == "__main__":
    main()
