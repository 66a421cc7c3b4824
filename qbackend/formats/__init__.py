"""The built-in checkpoint formats."""

from qbackend.formats.awq import AWQFormat
from qbackend.formats.bitsandbytes import BitsAndBytesFormat
from qbackend.formats.compressed_tensors import CompressedTensorsFormat
from qbackend.formats.fp8 import FP8Format
from qbackend.formats.gptq import GPTQFormat
from qbackend.formats.modelopt import ModelOptFormat
from qbackend.formats.mxfp4 import MXFP4Format
from qbackend.plugin import Format, hookimpl

qbackend_api = 1


@hookimpl
def qbackend_formats() -> list[Format]:
    return [
        AWQFormat(),
        BitsAndBytesFormat(),
        CompressedTensorsFormat(),
        FP8Format(),
        GPTQFormat(),
        ModelOptFormat(),
        MXFP4Format(),
    ]
