"""Image generators, and classifiers with grouped or depthwise convolutions."""

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.breadth.fitting import fitting
from benchmarks.networks import Batch, classification_loss
from benchmarks.runners import Function, Runner
from benchmarks.steps import Step, feeding, two

CLASSES = 10
# Batch norm and ReLU amplify rounding with each step, until the runners disagree.
CLASSIFIERS_RATE = 1e-5


def unet(runner: Runner) -> Step:
    from diffusers import UNet2DModel

    def loss_of(forward: Function, noisy: Tensor, times: Tensor, noise: Tensor) -> Tensor:
        return F.mse_loss(forward(noisy, times).sample, noise)

    def draw() -> Batch:
        return torch.randn(4, 3, 32, 32), torch.randint(1000, (4,)), torch.randn(4, 3, 32, 32)

    model = UNet2DModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        attention_head_dim=32,
        norm_num_groups=8,
    )
    return fitting(runner, model, loss_of, two(draw))


def vae(runner: Runner) -> Step:
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(32, 64),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    forward = runner.compile(model.to(runner.device()).eval())
    images = two(lambda: (torch.randn(2, 3, 64, 64),))
    return torch.no_grad()(feeding(runner, lambda x: forward(x).sample, images))


def translator(runner: Runner) -> Step:
    def normalized(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
        return nn.Sequential(layer, nn.InstanceNorm2d(layer.out_channels, affine=True), nn.ReLU())

    model = nn.Sequential(
        normalized(nn.Conv2d(3, 32, 4, stride=2, padding=1)),
        normalized(nn.Conv2d(32, 64, 4, stride=2, padding=1)),
        normalized(nn.ConvTranspose2d(64, 32, 4, stride=2, padding=1)),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(32, 3, 3, padding=1),
    )
    pairs = two(lambda: torch.randn(2, 4, 3, 128, 128).unbind())
    return fitting(runner, model, lambda forward, x, y: F.mse_loss(forward(x), y), pairs)


def labelled_images() -> Batch:
    return torch.randn(8, 3, 128, 128), torch.randint(CLASSES, (8,))


def regnet(runner: Runner) -> Step:
    config = transformers.RegNetConfig(
        depths=[1] * 4, hidden_sizes=[24, 56, 152, 368], groups_width=8, num_labels=CLASSES
    )
    return fitting(
        runner,
        transformers.RegNetForImageClassification(config),
        lambda forward, images, labels: forward(pixel_values=images, labels=labels).loss,
        two(labelled_images),
        CLASSIFIERS_RATE,
    )


def mobilenet(runner: Runner) -> Step:
    import timm

    model = timm.create_model("mobilenetv2_100", num_classes=CLASSES, depth_multiplier=0.25)
    return fitting(runner, model, classification_loss, two(labelled_images), CLASSIFIERS_RATE)
