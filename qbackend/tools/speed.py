"""Measures `generate()`: tokens a second, memory, and how near decoding comes to the device's bandwidth."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, cast

import torch
from rich.table import Table
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.checks.bandwidth import device_read_rate
from qbackend.core.devices import list_devices
from qbackend.core.registry import registry
from qbackend.errors import OptionError
from qbackend.loading.report import report
from qbackend.nn.narrow import stored
from qbackend.nn.state import state_of
from qbackend.tools.chat import ONE_STREAM, explained_failures, generate, overrides
from qbackend.tools.prompts import vocabulary_size
from qbackend.tools.traffic import bytes_per_step
from qbackend.utils.dtypes import dtype_name
from qbackend.utils.tables import Result, size_text, table

COUNTED_STEPS = 8  # decode steps over which the bytes read are averaged


@dataclass(frozen=True)
class Speed:
    """Tokens a second over the whole batch; medians."""

    prefill: float  # prompt tokens, over the time to the first new token
    decode: float  # new tokens after the first
    overall: float  # new tokens, over the whole call


def require_timeable(skeleton: nn.Module, batch: int, prompt: int, new: int) -> None:
    """Refuse a benchmark that the model cannot run. The model needs no weights."""
    model = cast(PreTrainedModel, skeleton)
    if not hasattr(model, "generate") or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise OptionError(f"bench times causal language models, and {type(model).__name__} is not one.")
    if batch < 1 or prompt < 1 or new < 2:
        raise OptionError("A benchmark needs at least one sequence, one prompt token and two new tokens.")
    config = model.config.get_text_config()
    # Rotary positions go on past the length that a model was trained for, where a table of them ends.
    is_rotary = hasattr(config, "rope_parameters") or hasattr(config, "rope_theta")
    max_seq_len = getattr(config, "max_position_embeddings", None)
    if max_seq_len and not is_rotary and prompt + new > max_seq_len:
        raise OptionError(f"This model takes {max_seq_len} tokens in all, not {prompt} + {new}.")


def _inputs(model: PreTrainedModel, batch: int, prompt: int) -> tuple[Tensor, dict[str, Any]]:
    """Seeded prompts, and the settings for greedy decoding that never stops early."""
    vocabulary = vocabulary_size(model)
    ids = torch.randint(vocabulary, (batch, prompt), generator=torch.Generator().manual_seed(0))
    padding = torch.arange(batch)[:, None] * prompt // (2 * batch)
    mask = (torch.arange(prompt) >= padding).long().to(model.device)
    settings: dict[str, Any] = {"attention_mask": mask, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    settings |= overrides(model, {**ONE_STREAM, "stop_strings": None, "max_time": None})
    return ids.to(model.device), settings


class _Clock:
    """A streamer that notes the time of each `put`: first of the prompt, and then of each new token."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.put_times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.put_times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_generation(
    model: PreTrainedModel, batch: int, prompt: int, new: int, repeats: int = 3, **options: object
) -> Speed:
    """Time `generate()` on any causal transformers model. A batch's prompts are from half to all of `prompt` long."""
    require_timeable(model, batch, prompt, new)
    if repeats < 1:
        raise OptionError("A benchmark needs at least one repeat.")
    ids, settings = _inputs(model, batch, prompt)
    prompt_tokens = int(settings["attention_mask"].sum())
    settings |= options

    def run() -> tuple[float, float]:
        """The seconds to the first new token, and to the end."""
        clock = _Clock()
        output = generate(model, ids, max_new_tokens=new, streamer=clock, **settings).cpu()
        if output.shape[1] != prompt + new:
            raise OptionError("Generation stopped early, so its speed cannot be stated.")
        return clock.put_times[1] - clock.started, time.perf_counter() - clock.started

    run()  # warm up
    runs = [run() for _ in range(repeats)]
    prefill_seconds = statistics.median(prefill for prefill, _ in runs)
    total_seconds = statistics.median(total for _, total in runs)
    return Speed(
        prefill=prompt_tokens / prefill_seconds,
        decode=batch * (new - 1) / (total_seconds - prefill_seconds),
        overall=batch * new / total_seconds,
    )


def step_bytes(model: PreTrainedModel, batch: int, prompt: int, new: int) -> float:
    """The bytes of weights that a decoding step reads: of a mixture's experts, only those that the batch chooses.

    Of a screened head, it counts the screen and the share of the rows that earlier calls have read.
    """
    ids, settings = _inputs(model, batch, prompt)
    count = min(new, COUNTED_STEPS + 1)
    in_modules = bytes_per_step(model, lambda: generate(model, ids, max_new_tokens=count, **settings))
    screen = report(model).to_dict()["head_screen"]
    if batch > 1 or not screen["tokens"]:
        return in_modules
    head_bytes = stored(cast(Tensor, model.get_output_embeddings().weight)).nbytes
    return in_modules + screen["bytes"] - head_bytes * (1 - screen["rows_share"])


class Benchmark(Result):
    """Times a loaded model, and compares the bytes that decoding reads with the device's bandwidth."""

    def __init__(self, model: PreTrainedModel, batch: int, prompt: int, new: int) -> None:
        record = state_of(model).record
        assert record is not None
        self.model_name = record.name
        self.quant = record.placement.quant_name
        self.dtype = dtype_name(model.dtype)
        devices = list_devices(registry().backend(model.device.type))
        self.device_name = next(info.name for info in devices if info.device == model.device)
        self.batch = batch
        self.prompt_tokens = prompt
        self.new_tokens = new

        with explained_failures():
            self.speed = time_generation(model, batch, prompt, new)
            bytes_read = step_bytes(model, batch, prompt, new)
        self.weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        self.weight_bytes_per_step = round(bytes_read)
        self.bandwidth = device_read_rate(model.device)
        self.bandwidth_fraction = bytes_read * self.speed.decode / batch / self.bandwidth

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model_name,
            "quant": self.quant,
            "device": self.device_name,
            "dtype": self.dtype,
            "batch": self.batch,
            "prompt_tokens": self.prompt_tokens,
            "new_tokens": self.new_tokens,
            "tokens_per_second": asdict(self.speed),
            "weight_bytes": self.weight_bytes,
            "weight_bytes_per_step": self.weight_bytes_per_step,
            "device_bytes_per_second": self.bandwidth,
            "bandwidth_share": self.bandwidth_fraction,
        }

    def tables(self) -> Iterator[Table]:
        facts = [
            ("model", f"{self.model_name}, {self.quant or 'dense'}, {self.dtype}"),
            ("device", self.device_name),
            ("tokens", f"batch {self.batch}, {self.prompt_tokens} in, {self.new_tokens} out"),
            ("prefill", f"{self.speed.prefill:,.1f} tokens/s"),
            ("decode", f"{self.speed.decode:,.1f} tokens/s"),
            ("overall", f"{self.speed.overall:,.1f} tokens/s"),
            ("memory", f"{size_text(self.weight_bytes)} of weights"),
            ("a step reads", size_text(self.weight_bytes_per_step)),
            ("bandwidth", f"{self.bandwidth_fraction:.0%} of the {size_text(self.bandwidth)}/s measured"),
        ]
        yield table(["", ""], facts)
