"""Named surrogate pools. Every name has a tag, since timm may change an architecture's default."""


def _format_timm_names(tag: str, *architectures: str) -> tuple[str, ...]:
    return tuple(f"timm:{architecture}.{tag}" for architecture in architectures)


_VGG = _format_timm_names("tv_in1k", "vgg11", "vgg13", "vgg16", "vgg19")
_DENSENET = _format_timm_names(
    "tv_in1k", "densenet121", "densenet161", "densenet169", "densenet201"
)
_PAPER18 = (
    *_format_timm_names("tv_in1k", "resnet34", "resnet50", "resnet101", "resnet152"),
    *_VGG,
    *_DENSENET,
    *_format_timm_names("mx_in1k", "dpn98", "dpn107", "dpn131"),
    *_format_timm_names("in1k", "legacy_senet154", "legacy_seresnet101", "legacy_seresnet152"),
)
_PAPER20 = (*_PAPER18, "folder:fbresnet152", "folder:nasnetamobile")
# The paper does not list its pool of 40. These 20 additions are lightweight CNNs, since all of the
# paper's surrogates are CNNs, from families to which no target of Figure 5 belongs.
_PAPER40_ADDITIONS = (
    *_format_timm_names("tv_in1k", "resnet18", "resnext50_32x4d", "vgg11_bn"),
    *_format_timm_names("mx_in1k", "dpn68"),
    *_format_timm_names("in1k", "res2net50_26w_4s", "dla34", "selecsls42b", "ghostnet_100"),
    *_format_timm_names("bt_in1k", "seresnext26t_32x4d", "resnet26d"),
    *_format_timm_names(
        "ra_in1k", "mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0", "skresnet18"
    ),
    *_format_timm_names("pycls_in1k", "regnetx_016", "regnety_008"),
    *_format_timm_names("rmsp_in1k", "mnasnet_100", "fbnetc_100"),
    *_format_timm_names("nav_in1k", "rexnet_100"),
    *_format_timm_names("ft_in1k", "mixnet_s"),
)

DEFAULT_POOL = "small"

POOLS: dict[str, tuple[str, ...]] = {
    "small": (
        "timm:resnet18.a1_in1k",
        "timm:resnet34.tv_in1k",
        "timm:densenet121.tv_in1k",
        "timm:efficientnet_b0.ra_in1k",
        "timm:mobilenetv3_small_100.lamb_in1k",
    ),
    "paper4": (
        *_format_timm_names("tf_in1k", "inception_v3", "inception_v4", "inception_resnet_v2"),
        "folder:resnet_v2_152",
    ),
    "paper18": _PAPER18,
    "paper20": _PAPER20,
    "paper40": _PAPER20 + _PAPER40_ADDITIONS,
    "resnet": _format_timm_names("tv_in1k", "resnet18", "resnet34", "resnet50", "resnet101"),
    "vgg": _VGG,
    "densenet": _DENSENET,
    "dpn": _format_timm_names("mx_in1k", "dpn68", "dpn98", "dpn107", "dpn131"),
    "diverse": (
        *_format_timm_names("tv_in1k", "resnet101", "vgg11", "densenet161"),
        "timm:dpn131.mx_in1k",
    ),
}
