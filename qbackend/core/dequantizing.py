"""A base for kernels that dequantize with torch operations, and then do a dense matmul."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.kernel import Kernel, Packed
from qbackend.core.stacks import expert_runs
from qbackend.core.weights import WeightSpec, ceil_div


class DequantizingKernel(Kernel):
    """A subclass needs only `name`, `refusal` and `dequantize`.

    It gets a grouped matmul that never waits for the host, and `torch.compile` traces its operations. It is
    offered a weight only in its stored form.
    """

    @abstractmethod
    def dequantize(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        """The `[out_features, in_features]` weight, computed on its own device with no host sync.

        The tensors may have one more axis, over several weights, which then comes first in the result too.
        """

    def to_dense(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        return self.dequantize(packed, spec, torch.float32).to(dtype)

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.dequantize(packed, spec, x.dtype), bias)

    def multiply_groups(self, x: Tensor, stacked: Packed, spec: WeightSpec, groups: Tensor) -> Tensor:
        """Sorts the rows into equal tiles of one group each. No shape depends on the groups' sizes."""
        num_groups = len(next(iter(stacked.values())))
        if len(x) <= 2 * num_groups:  # sorting would make as many tiles as there are rows
            return self._multiply_tiles(x[:, None], stacked, spec, groups)[:, 0]
        tile_rows = ceil_div(len(x), num_groups)
        places, tile_groups = _sort_into_tiles(groups, num_groups, tile_rows)
        tiles = x.new_zeros((len(tile_groups) * tile_rows, spec.columns)).index_copy_(0, places, x)
        outputs = self._multiply_tiles(tiles.view(-1, tile_rows, spec.columns), stacked, spec, tile_groups)
        return outputs.flatten(0, 1).index_select(0, places)

    def _multiply_tiles(self, tiles: Tensor, stacked: Packed, spec: WeightSpec, tile_groups: Tensor) -> Tensor:
        """Each `[rows, in_features]` tile times the weight of its group, of which only a few are dense at once."""
        outputs = []
        for run in expert_runs(spec, len(tiles)):
            chosen = {name: tensor.index_select(0, tile_groups[run]) for name, tensor in stacked.items()}
            outputs.append(torch.bmm(tiles[run], self.dequantize(chosen, spec, tiles.dtype).mT))
        return torch.cat(outputs)


def _sort_into_tiles(groups: Tensor, num_groups: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """Each row's place among the tiles' rows, and each tile's group. There are enough tiles for any sizes of group."""
    is_member = groups[:, None] == torch.arange(num_groups, device=groups.device)
    running_counts = is_member.cumsum(0)
    tile_counts = (running_counts[-1] + tile_rows - 1) // tile_rows
    ends = tile_counts.cumsum(0)
    first_places = (ends - tile_counts) * tile_rows
    places = torch.where(is_member, first_places + running_counts - 1, 0).sum(1)
    num_tiles = (len(groups) + num_groups * (tile_rows - 1)) // tile_rows
    tiles = torch.arange(num_tiles, device=groups.device)
    return places, (tiles[:, None] >= ends[:-1]).sum(1)
