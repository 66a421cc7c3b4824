"""`qbackend bench`."""

from typing import Annotated

import typer

from qbackend.cli.flags import DEFAULT_MODEL, MOST_TOKENS, Json, ModelOrConfig, with_flag_groups
from qbackend.cli.load_flags import LoadFlags, open_model
from qbackend.cli.output import show


@with_flag_groups(without=["calibration", "column", "speculate"])
def bench(
    model: ModelOrConfig = DEFAULT_MODEL,
    *,
    batch: Annotated[int, typer.Option(min=1, max=MOST_TOKENS)] = 1,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=MOST_TOKENS)] = 128,
    new_tokens: Annotated[int, typer.Option(min=2, max=MOST_TOKENS)] = 128,
    flags: LoadFlags,
    as_json: Json = False,
) -> None:
    """Time generate(): tokens a second, memory, and the fraction of the device's bandwidth."""
    from qbackend.loading.load import load
    from qbackend.tools.speed import Benchmark, require_timeable

    source, options = open_model(model, flags, allow_config=True)
    require_timeable(source.skeleton, batch, prompt_tokens, new_tokens)
    options.setdefault("context", batch * (prompt_tokens + new_tokens))
    # Calibration changes the codes, but not the speed. Answers to random tokens would flatter speculation.
    options |= {"calibration": False, "speculate": False}
    show(Benchmark(load(source, **options), batch, prompt_tokens, new_tokens), as_json)
