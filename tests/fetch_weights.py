"""Download the pretrained weights that the tests use, so that the tests can run offline."""

from huggingface_hub import snapshot_download

REPOSITORIES = [
    "timm/resnet18.a1_in1k",
    "timm/resnet34.tv_in1k",
    "timm/densenet121.tv_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]

if __name__ == "__main__":
    for repository in REPOSITORIES:
        snapshot_download(
            repository,
            allow_patterns=["*.safetensors", "*.json", "*.txt", "*.jinja", "*.model"],
            ignore_patterns=["onnx/*", "openvino/*"],
        )
