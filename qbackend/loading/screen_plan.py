"""Plans the memory for a screen of the output head."""

from dataclasses import replace

from torch import nn

from qbackend.generation.families import in_family
from qbackend.generation.head_screen import BYTES_PER_ROW, QUANTIZED_HEAD, screen_spec, shape_refusal
from qbackend.loading.memory import held_bytes
from qbackend.loading.placement import Placement
from qbackend.nn.tree import linear_layers


def with_head_screen(placement: Placement, model: nn.Module) -> Placement:
    """It takes only memory that is left over, so it never decides whether or where a model fits."""
    if not in_family(model) or placement.shards:
        return replace(placement, no_screen="the model has no batch-invariant fused step")
    head = model.get_output_embeddings()  # type: ignore[operator]
    name = next((name for name, layer in linear_layers(model).items() if layer is head), None)
    if name not in placement.dense:
        return replace(placement, no_screen=QUANTIZED_HEAD)
    rows, columns = head.weight.shape
    if reason := shape_refusal(placement.home, columns, rows * columns * placement.weight_dtype.itemsize):
        return replace(placement, no_screen=reason)

    size = held_bytes(screen_spec(rows, columns), placement.home, placement.dtype) + rows * BYTES_PER_ROW
    before = placement.usage[placement.home]
    after = replace(before, workspace=before.workspace + size)
    if not after.fits:
        return replace(placement, no_screen="memory is short")
    return replace(placement, usage=placement.usage | {placement.home: after}, screen_bytes=size, no_screen=None)
