"""`QBackendConfig`, by which a call of `from_pretrained` asks for qbackend."""

import reprlib
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.quantization_config import QuantizationConfigMixin

from qbackend.loading.options import Quant, check_named_options
from qbackend.loading.patch import wrap_from_pretrained


class QBackendConfig(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=...)`, which then returns the model that `load` would.

    Making one wraps `from_pretrained`, for the calls that are given one. All others are untouched.

    Args:
        quant: As for `load`. None keeps the format that the checkpoint was saved in.
        **options: The other keyword-only options of `load`, and `device`.
    """

    options: dict[str, Any]

    def __init__(self, quant: Quant | None = None, **options: Any) -> None:
        options = {name: value for name, value in {"quant": quant, **options}.items() if value is not None}
        check_named_options(options)
        self.__setstate__({"quant_method": "qbackend", "options": options})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One that is unpickled in another process works there too."""
        vars(self).update(state)
        wrap_from_pretrained(PreTrainedModel)

    def __deepcopy__(self, memo: dict[int, object]) -> "QBackendConfig":
        """The Auto classes copy their arguments, and calibration data may be large, or an iterator."""
        return QBackendConfig(**self.options)

    def to_dict(self) -> dict[str, Any]:
        """A description for logs, which JSON can hold."""
        options = self.options.items()
        described = {name: value if isinstance(value, str | int) else reprlib.repr(value) for name, value in options}
        return {"quant_method": self.quant_method, **described}

    def to_diff_dict(self) -> dict[str, Any]:
        """What `repr` prints. transformers 4 has no default for it."""
        return self.to_dict()
