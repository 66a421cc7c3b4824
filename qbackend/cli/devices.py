"""`qbackend devices`."""

from qbackend.cli.flags import Json
from qbackend.cli.output import show


def devices(as_json: Json = False) -> None:
    """List the devices that can be used, and why others cannot."""
    from qbackend.tools import inventory

    show(inventory.devices(), as_json)
