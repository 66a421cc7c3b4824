"""The flags that say how `run` and `chat` choose their tokens."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

System = Annotated[str | None, Option(help="A system prompt.")]


@dataclass(frozen=True)
class SamplingFlags:
    """What is left as None is as the model's generation config has it."""

    temperature: Annotated[
        float | None, Option(help="0 is greedy, which is the default without --top-k, --top-p or --min-p.")
    ] = None
    top_k: Annotated[int | None, Option(help="Sample among this many tokens. 0 is all.")] = None
    top_p: Annotated[float | None, Option(help="Sample among the likeliest tokens that add up to this.")] = None
    min_p: Annotated[float | None, Option(help="Leave out tokens under this share of the likeliest.")] = None
    repetition_penalty: Annotated[float | None, Option(help="1 is none.")] = None
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None

    def settings(self) -> dict[str, Any]:
        """The arguments for `generate()`."""
        from qbackend.tools.sampling import sampling_settings

        return sampling_settings(self.temperature, self.top_k, self.top_p, self.min_p, self.repetition_penalty)

    def set_seed(self) -> None:
        """Call this after the load, which may draw random numbers of its own."""
        import torch

        if self.seed is not None:
            torch.manual_seed(self.seed)
