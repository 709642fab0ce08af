"""The networks of the AdaTrack paper, in their usual forms for small images."""

from torch import Tensor, nn


def small_cnn(classes: int) -> nn.Module:
    """The paper gives neither padding nor the hidden width. These are none and 128."""
    layers: list[nn.Module] = []
    for before, after in ((1, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(before, after, 3), nn.ReLU(inplace=True)]
    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 11 * 11, 128), nn.ReLU(), nn.Linear(128, classes)]
    return nn.Sequential(*layers, *head)


def _convolution(before: int, after: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]


def vgg19(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    before = 3
    for width, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
        for _ in range(depth):
            layers += [*_convolution(before, width), nn.ReLU(inplace=True)]
            before = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, classes))


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = 1 if before == after else 2
        self.path = nn.Sequential(*_convolution(before, after, 3, stride), nn.ReLU(), *_convolution(after, after))
        self.shortcut = nn.Sequential(*(_convolution(before, after, 1, stride) if stride > 1 else ()))

    def forward(self, images: Tensor) -> Tensor:
        return (self.path(images) + self.shortcut(images)).relu()


def _resnet(stages: dict[int, int], classes: int) -> nn.Module:
    widths = [width for width, depth in stages.items() for _ in range(depth)]
    blocks = map(Block, [widths[0], *widths], widths)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)]
    return nn.Sequential(*_convolution(3, widths[0]), nn.ReLU(), *blocks, *head)


def resnet20(classes: int) -> nn.Module:
    return _resnet({16: 3, 32: 3, 64: 3}, classes)


def resnet34(classes: int) -> nn.Module:
    return _resnet({64: 3, 128: 4, 256: 6, 512: 3}, classes)
