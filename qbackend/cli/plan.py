"""`qbackend plan`."""

from qbackend.cli.flags import Json, ModelOrConfig, with_flag_groups
from qbackend.cli.load_flags import LoadFlags, open_model
from qbackend.cli.output import show


@with_flag_groups()
def plan(model: ModelOrConfig, *, flags: LoadFlags, as_json: Json = False) -> None:
    """Show what would go where, and the memory that it would take, without reading any weight."""
    from qbackend.loading.load import plan as plan_load

    source, options = open_model(model, flags, allow_config=True)
    show(plan_load(source, **options), as_json)
