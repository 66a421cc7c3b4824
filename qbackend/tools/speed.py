"""Measures `generate()`: tokens a second, memory, and how near decoding comes to the device's bandwidth."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich.table import Table
from torch import Tensor

from qbackend.checks.bandwidth import device_read_rate
from qbackend.core.devices import list_devices
from qbackend.core.registry import registry
from qbackend.errors import OptionError
from qbackend.nn.state import state_of
from qbackend.tools.chat import ONE_STREAM, explained_failures, overrides
from qbackend.tools.traffic import bytes_per_step
from qbackend.utils.dtypes import dtype_name
from qbackend.utils.tables import Result, size_text, table

WATCHED_STEPS = 8


@dataclass(frozen=True)
class Speed:
    """Tokens a second over the whole batch; medians."""

    prefill: float  # prompt tokens, over the time to the first new token
    decode: float  # new tokens after the first
    overall: float  # new tokens, over the whole call


def require_timeable(model: Any, batch: int, prompt: int, new: int) -> None:
    """Refuse a benchmark that the model cannot run. That may be a skeleton without weights."""
    if not hasattr(model, "generate") or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise OptionError(f"bench times causal language models, and {type(model).__name__} is not one.")
    if min(batch, prompt, new - 1) < 1:
        raise OptionError("A benchmark needs at least one sequence, one prompt token and two new tokens.")
    config = model.config.get_text_config()
    # Rotary positions go on past the length that a model was trained for, where a table of them ends.
    is_rotary = hasattr(config, "rope_parameters") or hasattr(config, "rope_theta")
    longest = getattr(config, "max_position_embeddings", None)
    if longest and not is_rotary and prompt + new > longest:
        raise OptionError(f"This model takes {longest} tokens in all, not {prompt} + {new}.")


def _inputs(model: Any, batch: int, prompt: int) -> tuple[Tensor, dict[str, Any]]:
    """Seeded prompts, and the settings for greedy decoding that never stops early."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, (batch, prompt), generator=torch.Generator().manual_seed(0))
    padding = torch.arange(batch)[:, None] * prompt // (2 * batch)
    mask = (torch.arange(prompt) >= padding).long().to(model.device)
    settings = {"attention_mask": mask, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return ids.to(model.device), settings | overrides(model, ONE_STREAM | {"stop_strings": None, "max_time": None})


def time_generation(model: Any, batch: int, prompt: int, new: int, repeats: int = 3, **options: Any) -> Speed:
    """Works on any causal transformers model. In a batch, the prompts are from half to all of `prompt` long."""
    require_timeable(model, batch, prompt, new)
    if repeats < 1:
        raise OptionError("A benchmark needs at least one repeat.")
    ids, settings = _inputs(model, batch, prompt)
    prompt_tokens = int(settings["attention_mask"].sum())
    settings |= options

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
    return Speed(prompt_tokens / first, batch * (new - 1) / (whole - first), batch * new / whole)


def step_bytes(model: Any, batch: int, prompt: int, new: int) -> float:
    """The bytes of weights that a decoding step reads: of a mixture's experts, only those that the batch chooses."""
    ids, settings = _inputs(model, batch, prompt)
    count = min(new, WATCHED_STEPS + 1)
    return bytes_per_step(model, lambda: model.generate(ids, max_new_tokens=count, **settings))


class Benchmark(Result):
    def __init__(self, model: Any, batch: int, prompt: int, new: int) -> None:
        with explained_failures():
            speed = time_generation(model, batch, prompt, new)
            read = step_bytes(model, batch, prompt, new)
        held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        device = model.device
        ceiling = device_read_rate(device)
        record = state_of(model).record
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
            "weight_bytes_per_step": round(read),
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
            ("a step reads", size_text(data["weight_bytes_per_step"])),
            (
                "bandwidth",
                f"{data['bandwidth_share']:.0%} of the {size_text(data['device_bytes_per_second'])}/s measured",
            ),
        ]
        yield table(["", ""], facts)
