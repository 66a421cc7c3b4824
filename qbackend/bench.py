"""Measures `generate()`: tokens a second, memory, and how near decoding comes to the device's bandwidth."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich.table import Table

from qbackend.bandwidth import device_read_rate
from qbackend.errors import OptionError
from qbackend.hardware import list_devices
from qbackend.registry import registry
from qbackend.tables import Result, size_text, table
from qbackend.tolerances import dtype_name


@dataclass(frozen=True)
class Speed:
    """Tokens a second over the whole batch; medians."""

    prefill: float  # prompt tokens, over the time to the first new token
    decode: float  # new tokens after the first
    overall: float  # new tokens, over the whole call


def time_generation(model: Any, batch: int, prompt: int, new: int, repeats: int = 3, **options: Any) -> Speed:
    """Works on any causal transformers model. In a batch, the prompts are from half to all of `prompt` long."""
    if min(batch, prompt, new - 1, repeats) < 1:
        raise OptionError("A benchmark needs at least one sequence, one prompt token and two new tokens.")
    longest = getattr(model.config, "n_positions", None)
    if longest and prompt + new > longest:
        raise OptionError(f"This model takes {longest} tokens in all, not {prompt} + {new}.")
    vocabulary, generator = model.get_input_embeddings().weight.shape[0], torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (batch, prompt), generator=generator).to(model.device)
    mask = (torch.arange(prompt) >= torch.arange(batch)[:, None] * prompt // (2 * batch)).long().to(model.device)
    settings = {"attention_mask": mask, "do_sample": False, "eos_token_id": None, "pad_token_id": 0, **options}

    class Clock:
        """A streamer, so that both times come from one call."""

        def __init__(self) -> None:
            self.times = [time.perf_counter()]

        def put(self, _: object) -> None:
            self.times.append(time.perf_counter())

        def end(self) -> None:
            pass

    def run() -> tuple[float, float]:
        clock = Clock()
        if model.generate(ids, max_new_tokens=new, streamer=clock, **settings).cpu().shape[1] != prompt + new:
            raise OptionError("Generation stopped early, so its speed cannot be stated.")
        return clock.times[2] - clock.times[0], time.perf_counter() - clock.times[0]

    run()
    first, whole = map(statistics.median, zip(*(run() for _ in range(repeats)), strict=True))
    return Speed(int(mask.sum()) / first, batch * (new - 1) / (whole - first), batch * new / whole)


class Benchmark(Result):
    def __init__(self, model: Any, batch: int, prompt: int, new: int) -> None:
        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            raise OptionError(f"bench times causal language models, and {type(model).__name__} is not one.")
        speed, device = time_generation(model, batch, prompt, new), model.device
        held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        # A step reads every weight once, and of an embedding that is not also the head, only a few rows.
        embedding = model.get_input_embeddings().weight
        read = held - (0 if model.get_output_embeddings().weight is embedding else embedding.nbytes)
        ceiling, record = device_read_rate(device), model._qbackend_record
        self._data = {
            "model": record.name,
            "quant": record.placement.quant_name,
            "device": next(x.name for x in list_devices(registry().backend(device.type)) if x.device == device),
            "dtype": dtype_name(model.dtype),
            "batch": batch,
            "prompt_tokens": prompt,
            "new_tokens": new,
            "tokens_per_second": asdict(speed),
            "weight_bytes": held,
            "device_bytes_per_second": ceiling,
            "bandwidth_share": read * speed.decode / batch / ceiling,
        }

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def tables(self) -> Iterator[Table]:
        data = self._data
        facts = [
            ("model", f"{data['model']}, {data['quant'] or 'dense'}, {data['dtype']}"),
            ("device", data["device"]),
            ("tokens", f"batch {data['batch']}, {data['prompt_tokens']} in, {data['new_tokens']} out"),
            *((name, f"{rate:,.1f} tokens/s") for name, rate in data["tokens_per_second"].items()),
            ("memory", f"{size_text(data['weight_bytes'])} of weights"),
            (
                "bandwidth",
                f"{data['bandwidth_share']:.0%} of the {size_text(data['device_bytes_per_second'])}/s measured",
            ),
        ]
        yield table(["", ""], facts)
