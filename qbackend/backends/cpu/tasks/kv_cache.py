"""Where a `KVCache` keeps a token, and how a head is stored there as FP8."""

from typing import NamedTuple

from qbackend.backends.cpu.tasks.norms import Row
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import F32, I8, I32, I64, Emitter, Value, Variable

# These three restate `quantize_heads`, the reference for an FP8 cache.
FLOAT32_EXPONENT = 0x7F800000
SMALLEST_MAGNITUDE = 2.0**-100
FP8_HEADROOM = 2.0**-7


class Place(NamedTuple):
    """A token's page, and its offset there."""

    page: Value
    offset: Value


class CacheLayout:
    """A cache's shape, from a task's next arguments. `_layout_arguments` in `../attention.py` gives them."""

    def __init__(self, e: Emitter, item: Item) -> None:
        self._e = e
        self.capacity, self.page_size, self.kv_heads, self._block_table = item.next_arguments(4)
        self._page_bytes, self._head_bytes, self.place_bytes = item.next_arguments(3)

    def locate(self, sequence: Value, slot: Value) -> Place:
        e = self._e
        place = slot % self.capacity
        page = Variable(sequence)
        offset = Variable(place)
        with e.when(self._block_table.compare("!=", 0)):
            entry = (sequence * self.capacity + place) // self.page_size
            page.value = e.load(self._block_table + entry * 4, I32).convert("sext", I64)
            offset.value = place % self.page_size
        return Place(page.value, offset.value)

    def head_offset(self, place: Place, head: Value) -> Value:
        """In bytes, from the start of the keys or of the values."""
        return place.page * self._page_bytes + head * self._head_bytes + place.offset * self.place_bytes

    def scale_offset(self, place: Place, head: Value) -> Value:
        """In bytes, from the start of the keys' scales or of the values'."""
        return ((place.page * self.kv_heads + head) * self.page_size + place.offset) * 4


def store_fp8(e: Emitter, head: Row, head_size: Value, codes: Value, scale_address: Value) -> None:
    """Store a head's codes and its scale. A head that is not finite gets an infinite scale, and reads as NaN."""
    # Compared as integers, so that NaN counts as the largest.
    smallest = e.real(SMALLEST_MAGNITUDE).view(I32) & FLOAT32_EXPONENT
    exponent = Variable(smallest)
    for feature, lanes in e.vectors(0, head_size):
        exponents = head(feature, lanes).view(I32) & FLOAT32_EXPONENT
        exponent.value = exponent.value.at_least(exponents.reduce(Value.at_least))
    scale = exponent.value.view(F32) * FP8_HEADROOM
    e.store(scale_address, scale)
    for feature, lanes in e.vectors(0, head_size):
        e.store(codes + feature, _to_fp8(head(feature, lanes) / scale))


def _to_fp8(values: Value) -> Value:
    """The nearest e4m3 codes, with ties to even, of values that do not overflow. NaN becomes a zero."""
    magnitude = values.abs()
    bits = magnitude.view(I32)
    is_odd = (bits >> 20) & 1
    normal = ((bits + is_odd + 0x7FFFF) >> 20) - (120 << 3)  # the exponent's bias goes from 127 to 7
    subnormal = (magnitude + 2.0**14).view(I32) & 0xF  # the sum's last place is the subnormals' step
    code = normal.where(magnitude.compare(">=", 2.0**-6), subnormal).where(values.compare("==", values), 0)
    sign = (values.view(I32) >> 24) & 0x80
    return (code | sign).convert("trunc", I8)
