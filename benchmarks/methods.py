"""Times each method against its implementation in torchattacks or torchattack, on two models.

python -m benchmarks.methods NIPS_DIRECTORY
"""

import argparse
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from benchmarks.implementations import SeaEvalAttack, measure_attack
from benchmarks.nips import read_rows

POOL = ("timm:resnet18.a1_in1k", "timm:efficientnet_b0.ra_in1k")
STEPS, COPIES = 5, 3


@dataclass(frozen=True)
class ReferenceAttack:
    library: str
    method: str
    options: dict

    def build_attack(self, models, epsilon, seed):
        from torchattacks.wrappers.lgv import LightEnsemble

        ensemble = LightEnsemble([model.requires_grad_() for model in models], n_grad=-1).eval()
        options = {"eps": epsilon / 255} | self.options
        if self.library == "torchattack":
            options |= {"normalize": lambda images: images, "device": "cpu"}
        return getattr(import_module(self.library), self.method)(ensemble, **options)


def pair_implementations(techniques, method, library="torchattacks", **options):
    steps = {} if techniques == ["fgsm"] else {"steps": STEPS}
    overrides = {"per_step": len(POOL), "techniques": techniques, **steps}
    return overrides, ReferenceAttack(library, method, steps | options)


def set_copies(name):
    return {"name": name, "copies": COPIES}


METHODS = {
    "FGSM": pair_implementations(["fgsm"], "FGSM"),
    "I-FGSM": pair_implementations(["i-fgsm"], "BIM"),
    "MI": pair_implementations([], "MIFGSM"),
    "NI": pair_implementations(["ni"], "NIFGSM"),
    "DI": pair_implementations(["di"], "DIFGSM", decay=1.0),
    "DI-TI": pair_implementations(["di", "ti"], "TIFGSM", decay=1.0, len_kernel=7),
    "VT": pair_implementations([set_copies("vt")], "VMIFGSM", N=COPIES),
    "SI-NI": pair_implementations([set_copies("si"), "ni"], "SINIFGSM", m=COPIES),
    "SSA": pair_implementations([set_copies("ssa")], "SSA", "torchattack", num_spectrum=COPIES),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nips_directory", type=Path)
    parser.add_argument("--precision", default="auto", choices=["auto", "float32"])
    options = parser.parse_args()
    # One batch, of the size at which torchattacks is fastest.
    pixels, labels = read_rows(options.nips_directory, 101, 104)
    for name, (overrides, reference) in METHODS.items():
        if not find_spec(reference.library):
            print(f"{name:7} needs {reference.library}")
            continue
        implementations = (
            SeaEvalAttack("paper", overrides | {"precision": options.precision}),
            reference,
        )
        seconds, reference_seconds = (
            measure_attack(implementation, POOL, pixels, labels).seconds_per_image
            for implementation in implementations
        )
        speedup = reference_seconds / seconds
        print(f"{name:7} {seconds:6.3f} s/image, {speedup:.2f}× as fast as {reference.library}")


if __name__ == "__main__":
    main()
