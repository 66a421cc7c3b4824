"""The fused kernels that optimum-habana imports. Its attention is not simulated."""

import torch
from gaudi_operations import require

FusedSDPA = None


class RotaryPosEmbeddingHelperV2:
    @staticmethod
    def apply(x, cos, sin, position_ids):
        """`x` is `[batch, heads, tokens, features]`, and the tables are `[1, 1, positions, features]`."""
        require(x.device.type == "hpu", "the fused rotation runs only on the card")
        first, second = x.chunk(2, dim=-1)
        turned = torch.cat([-second, first], dim=-1)
        return x * cos[0, 0][position_ids][:, None] + turned * sin[0, 0][position_ids][:, None]
