"""The paper's models that are on no hub: their files, loaders and download URLs."""

from dataclasses import dataclass

from sea_eval.zoo.spec import IMAGENET_MEAN, IMAGENET_STD, INCEPTION_MEAN, INCEPTION_STD, Colour


@dataclass(frozen=True)
class Checkpoint:
    """A published checkpoint that the user downloads into `model_folder`."""

    description: str
    loader: str  # `module:function`; takes the paths of `files` and returns the network
    files: tuple[str, ...]  # relative to `model_folder`
    url: str
    size: int = 224
    mean: Colour = IMAGENET_MEAN
    std: Colour = IMAGENET_STD
    noise_sigma: float | None = (
        None  # the standard deviation of the Gaussian noise used in training
    )


_CHECKPOINT_MODULE = "sea_eval.zoo.sources.checkpoint"
_PRETRAINEDMODELS_URL = "http://data.lip6.fr/cadene/pretrainedmodels/"


def _describe_tf_slim(description: str, loader: str, stem: str) -> Checkpoint:
    return Checkpoint(
        description,
        f"sea_eval.zoo.architectures.tf_slim:{loader}",
        (f"tf2torch_{stem}.npy",),
        "https://github.com/ylhz/tf_to_pytorch_model/releases/tag/v1.0",
        size=299,
        mean=INCEPTION_MEAN,
        std=INCEPTION_STD,
    )


def _describe_hgd(description: str, loader: str) -> Checkpoint:
    stems = ("res_015", "inres_014", "incepv3_012", "rex_001")
    return Checkpoint(
        description,
        f"sea_eval.zoo.architectures.hgd:{loader}",
        tuple(f"denoise_{stem}.ckpt" for stem in stems),
        "https://github.com/lfz/Guided-Denoise",
        size=299,
        # Each of the four members applies its own normalization.
        mean=(0.0, 0.0, 0.0),
        std=(1.0, 1.0, 1.0),
    )


CHECKPOINTS = {
    "fbresnet152": Checkpoint(
        "Facebook's ResNet-152, from pretrainedmodels.",
        f"{_CHECKPOINT_MODULE}:load_fbresnet152",
        ("fbresnet152-2e20f6b4.pth",),
        _PRETRAINEDMODELS_URL,
    ),
    "nasnetamobile": Checkpoint(
        "NASNet-A Mobile, from pretrainedmodels.",
        f"{_CHECKPOINT_MODULE}:load_nasnetamobile",
        ("nasnetamobile-7e03cead.pth",),
        _PRETRAINEDMODELS_URL,
        mean=INCEPTION_MEAN,
        std=INCEPTION_STD,
    ),
    "resnet_v2_152": _describe_tf_slim(
        "TensorFlow's ResNet-v2-152.", "load_resnet_v2_152", "resnet_v2_152"
    ),
    "ens3_adv_inc_v3": _describe_tf_slim(
        "Inception-v3, adversarially trained against three models.",
        "load_inception_v3",
        "ens3_adv_inc_v3",
    ),
    "ens4_adv_inc_v3": _describe_tf_slim(
        "Inception-v3, adversarially trained against four models.",
        "load_inception_v3",
        "ens4_adv_inc_v3",
    ),
    "hgd": _describe_hgd(
        "Four classifiers behind guided denoisers that upsample with align_corners=True.",
        "load_hgd",
    ),
    "hgd_unaligned": _describe_hgd(
        "HGD with align_corners=False, as TransferAttack runs it.", "load_unaligned_hgd"
    ),
    **{
        f"resnet50_noise_{sigma:.2f}": Checkpoint(
            f"Cohen et al.'s ResNet-50, for the defence smoothing with sigma = {sigma:g}.",
            f"{_CHECKPOINT_MODULE}:load_noise_trained_resnet50",
            (f"imagenet/resnet50/noise_{sigma:.2f}/checkpoint.pth.tar",),
            "https://github.com/locuslab/smoothing",
            noise_sigma=sigma,
        )
        for sigma in (0.25, 0.5, 1.0)
    },
}
