"""AWQ's scales for activations, which models without a gated MLP cannot fold into a weight."""

import re

from torch import Tensor, nn

SCALES_KEY = re.compile(r"(.*\.(?:act|gelu_impl))\.scales")


class ScaledActivation(nn.Module):
    """Divides each channel by the factor that AWQ multiplied the next layer's column by."""

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = activation
        self.scales = nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales
