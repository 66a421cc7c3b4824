"""What optimum-habana reads."""

from enum import Enum

from gaudi_card import card


class synDeviceType(Enum):
    synDeviceGaudi = "GAUDI"
    synDeviceGaudi2 = "GAUDI2"
    synDeviceGaudi3 = "GAUDI3"


def _get_device_type():
    return synDeviceType(card.generation)
