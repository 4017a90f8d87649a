"""Tiny PyTorch networks with random weights, and their export."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

torch.set_num_threads(1)
torch.set_grad_enabled(False)


class StandIn(nn.Module):
    """Three convolutions in place of a real network. The logits are a quarter of the input."""

    def __init__(self, classes: int, full_size: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.Tanh(), nn.Conv2d(8, 8, 3, 2, 1), nn.Tanh()
        )
        self.head, self.full_size = nn.Conv2d(8, classes, 1), full_size

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.head(self.body(pixels))
        if self.full_size:
            return functional.interpolate(logits, pixels.shape[2:], mode="bilinear")
        return logits


def balance(net: nn.Module, head: nn.Conv2d, run: Callable[[], object], spread: float = 3) -> None:
    """Give every class the same mean and spread on the photos, or one would win everywhere."""
    net.eval()
    norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]

    def fit_norm(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        layer.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        layer.running_var.fill_(inputs[0].var())

    seen: list[Tensor] = []
    hooks = [layer.register_forward_pre_hook(fit_norm) for layer in norms]
    run()
    for hook in hooks:
        hook.remove()
    with head.register_forward_hook(lambda _, __, out: seen.append(out[0].flatten(1))):
        run()
    logits = torch.cat(seen, 1)
    gain = spread / logits.std(1)
    head.weight *= gain[:, None, None, None]
    head.bias.copy_((head.bias - logits.mean(1)) * gain)


def export(
    net: nn.Module,
    example: Tensor,
    file: Path,
    input_name: str,
    output_names: Sequence[str],
    dynamic: bool = True,
) -> None:
    axes = {input_name: {0: "batch", 2: "height", 3: "width"}} if dynamic else None
    torch.onnx.export(
        net.eval(), (example,), file, input_names=[input_name], output_names=list(output_names),
        dynamic_axes=axes, opset_version=17, dynamo=False,
    )  # fmt: skip
