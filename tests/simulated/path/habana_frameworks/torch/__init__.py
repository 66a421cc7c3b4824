import os
import sys

assert not os.environ.get("SIMULATED_WRONG_TORCH"), "Compile-time major/minor PyTorch version differs from run-time"

from gaudi_card import card  # noqa: E402

from .core import torch_overwrites  # noqa: E402

card.on_mode_change = torch_overwrites.set_mode
hpu = sys.modules[f"{__name__}.hpu"] = card.module
