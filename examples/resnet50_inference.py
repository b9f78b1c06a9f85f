"""ResNet-50 inference on 64 images of 224x224, in bf16 and channels-last, with batch norm folded into each weight."""

import torch
from harness import main
from torch.nn.utils import fuse_conv_bn_eval
from transformers import ResNetConfig, ResNetForImageClassification


class Logits(torch.nn.Module):
    def __init__(self, config: ResNetConfig) -> None:
        super().__init__()
        self.model = ResNetForImageClassification(config).eval()
        for layer in list(self.model.modules()):
            if hasattr(layer, "normalization"):
                layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
                layer.normalization = torch.nn.Identity()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images).logits


def build(toy: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    sizes = {"embedding_size": 16, "hidden_sizes": [64, 64], "depths": [1, 1], "num_labels": 16}
    model = Logits(ResNetConfig(**sizes if toy else {"num_labels": 1000})).eval()
    images = torch.randn((2, 3, 16, 16) if toy else (64, 3, 224, 224))
    return tuple(each.to(torch.bfloat16, memory_format=torch.channels_last) for each in (model, images))


if __name__ == "__main__":
    main("resnet50_inference", build)
