"""AWQ's GEMM layout: 4-bit integers with zero points. It is read, and never written.

A layer's tensors are transposed, and packed along the outputs:

    qweight   int32   [in_features, out_features / 8]
    qzeros    int32   [groups, out_features / 8]
    scales    float   [groups, out_features]

From its lowest bits up, a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7. A weight is `(code - zero) * scale`.
"""

from torch import Tensor

from qbackend.formats.common import INT32, layer_with_suffix, refuse_unless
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

BITS = 4
CODES_PER_WORD = 8


class AWQFormat(Format):
    """Reads the checkpoints of AutoAWQ and of the tools that follow it."""

    name = "awq"

    def check_config(self, config: Config) -> None:
        refuse_unless(config, "bits", BITS)
        refuse_unless(config, "zero_point", None, True)
        for key in ("version", "format"):
            refuse_unless(config, key, None, "gemm", "GEMM")
        refuse_unless(config, "backend", None, "auto", "autoawq")

    def layer_of(self, key: str, tensor: Tensor) -> str | None:
        return layer_with_suffix(key, "qweight", "qzeros")

    def read(self, config: Config, tensors: LayerTensors) -> StoredWeight:
        qweight = tensors.take("qweight", INT32, (None, None))
        columns = len(qweight)
        rows = CODES_PER_WORD * qweight.shape[1]
        scales = tensors.take("scales", SCALE_DTYPES, (None, rows))
        num_groups = len(scales)
        qzeros = tensors.take("qzeros", INT32, (num_groups, rows // CODES_PER_WORD))
        if columns % num_groups:
            raise tensors.fault("scales", f"has {num_groups} groups, which do not divide {columns} inputs")
        spec = WeightSpec(rows, columns, bits=BITS, values="int", block=(1, columns // num_groups), has_zeros=True)

        def read() -> QuantizedWeight:
            return QuantizedWeight(
                spec,
                codes=pack_codes(_unpack_transposed(qweight), BITS),
                scales=scales.T.float().contiguous(),
                zeros=centred(_unpack_transposed(qzeros), BITS),
            )

        return StoredWeight(spec, read)


def _unpack_transposed(words: Tensor) -> Tensor:
    """Turn `[n, out_features / 8]` words into `[out_features, n]` codes, with the outputs back in order."""
    fields = unpack_fields(words, BITS, CODES_PER_WORD * words.shape[1])
    # Each word holds its four even outputs, and then its four odd ones.
    by_parity = fields.view(len(words), -1, 2, 4)
    return by_parity.permute(1, 3, 2, 0).reshape(-1, len(words))
