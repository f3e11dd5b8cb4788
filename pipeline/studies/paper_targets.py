"""The paper's targets by column heading, as partial `[[targets]]` entries of kind "local"."""

from typing import Any

_MODELS_BY_HEADING = {
    "IncV3": "timm:inception_v3.tf_in1k",
    "IncV4": "timm:inception_v4.tf_in1k",
    "IncResV2": "timm:inception_resnet_v2.tf_in1k",
    "Res152": "folder:resnet_v2_152",
    "V19": "timm:vgg19.tv_in1k",
    "D121": "timm:densenet121.tv_in1k",
    "MobileV2": "timm:mobilenetv2_100.ra_in1k",
    "Dpn131": "timm:dpn131.mx_in1k",
    "ViT-B": "timm:vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "Swin-B": "timm:swin_base_patch4_window7_224.ms_in22k_ft_in1k",
    "DeiT-B": "timm:deit_base_patch16_224.fb_in1k",
    "PiT-B": "timm:pit_b_224.in1k",
    "ATadv": "timm:inception_v3.tf_adv_in1k",
    "ATens3": "folder:ens3_adv_inc_v3",
    "ATens4": "folder:ens4_adv_inc_v3",
    "ATens": "timm:inception_resnet_v2.tf_ens_adv_in1k",
    "HGD": "folder:hgd",
}

PAPER_TARGETS: dict[str, dict[str, Any]] = {
    **{heading: {"model": model} for heading, model in _MODELS_BY_HEADING.items()},
    "RS": {"model": "folder:resnet50_noise_0.50", "defences": ["smoothing"]},
}
