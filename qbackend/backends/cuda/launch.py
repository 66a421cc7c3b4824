"""Facts about the card, and the one place where programs are launched."""

from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    multiprocessors: int
    generation: int  # 8 for Ampere, 9 for Hopper
    shared_memory: int  # bytes in each

    @property
    def overlaps_launches(self) -> bool:
        return self.generation >= 9


@cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.major, properties.shared_memory_per_multiprocessor)


class Launch(NamedTuple):
    program: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def run(self, only_compile: bool = False) -> Any:
        # Fusing multiplies into adds is asked for, since Triton's default for it depends on the version.
        options = {"launch_pdl": self.constants.get("OVERLAP", False), "enable_fp_fusion": True}
        return self.program.run(*self.arguments, grid=self.grid, warmup=only_compile, **options, **self.constants)


held_back: ContextVar[list[Launch] | None] = ContextVar("held_back", default=None)  # during a rehearsal


def launch(program: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """`OVERLAP` lets a program start, and fetch its weights, while the one before it ends."""
    one, held = Launch(program, grid, arguments, constants), held_back.get()
    if held is None:
        one.run()
    else:
        held.append(one)
