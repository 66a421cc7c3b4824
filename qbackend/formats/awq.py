"""AWQ's GEMM layout: 4-bit integers with zero points, interleaved along the outputs."""

import torch
from torch import Tensor

from qbackend.formats.common import refuse_unless
from qbackend.formats.gptq import INT32, GPTQFormat
from qbackend.plugin import (
    SCALE_DTYPES,
    Config,
    Format,
    LayerTensors,
    QuantizedWeight,
    StoredWeight,
    WeightSpec,
    centred,
    pack_codes,
    unpack_fields,
)


def _outputs_first(words: Tensor) -> Tensor:
    """A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    fields = unpack_fields(words, 4, 8 * words.shape[1]).view(len(words), -1, 2, 4)
    return fields.permute(1, 3, 2, 0).reshape(-1, len(words))


class AWQFormat(Format):
    name = "awq"
    layer_of = GPTQFormat.layer_of

    def check_config(self, config: Config) -> None:
        refuse_unless(config, "bits", 4)
        refuse_unless(config, "zero_point", None, True)
        for key in ("version", "format"):
            refuse_unless(config, key, None, "gemm", "GEMM")
        refuse_unless(config, "backend", None, "auto", "autoawq")

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        words = tensors.take("qweight", INT32, (None, None))
        columns, rows = len(words), 8 * words.shape[1]
        scales = tensors.take("scales", SCALE_DTYPES, (None, rows))
        zeros = tensors.take("qzeros", (torch.int32,), (len(scales), rows // 8))
        if columns % len(scales):
            raise tensors.fault("scales", f"has {len(scales)} groups, which do not divide {columns} inputs")
        spec = WeightSpec(rows, columns, 4, "int", (1, columns // len(scales)), has_zeros=True)

        def read() -> QuantizedWeight:
            codes = pack_codes(_outputs_first(words), 4)
            return QuantizedWeight(spec, codes, scales.T.float().contiguous(), centred(_outputs_first(zeros), 4))

        return StoredWeight(spec, read)
