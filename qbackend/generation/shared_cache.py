"""Lets a session's states stand behind a transformers cache, so that continuing the cache copies nothing.

The cache's layers get a subclass that answers for their length, `crop` and `reorder_cache` from the states. Anything
else that touches a layer first makes the cache an ordinary one again, by copying the tokens into it. Views of the
states would not do: a caller may keep a layer's tensors, and counts on them never changing.
"""

import copy
import functools
import threading
import weakref
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from qbackend.core.registry import registry
from qbackend.generation.batch_states import BatchStates
from qbackend.generation.batches import INDEX_DTYPES
from qbackend.generation.cache_bridge import CacheBridge
from qbackend.utils import cache_compat

LINK = "_qbackend_link"  # the one attribute of a shared layer, which holds its link and its index


class CacheLink:
    """Ties a cache to the states that hold its tokens. The cache keeps it alive, and a session only watches it."""

    def __init__(self, cache: Cache, states: BatchStates) -> None:
        """The states hold all of the cache's tokens, and may hold later ones."""
        self._states: BatchStates | None = states
        self._lock = threading.RLock()  # another thread may end the link, to use the session
        self._edit: tuple[str, object] | None = None  # a method and its argument, which only some layers have had
        self._edited: list[int] = []
        self.in_inference_mode = torch.is_inference_mode_enabled()  # of the latest call, whose tensors they would be
        self._held = int(cache.get_seq_length())  # tokens that the ordinary layers still have
        if not self._held:
            _start_attention_layers(cache, states)
        self._layers = {index: weakref.ref(cache.layers[index]) for index in states.own_states()}
        self._ordinary = copy.copy(cache)
        self._ordinary.layers = [copy.copy(layer) for layer in cache.layers]
        if self._held and self._states_hold_everything(states):
            for index in self._layers:
                cache_compat.drop_tokens(self._ordinary, index)
            self._held = 0
        for index in self._layers:
            layer = cache.layers[index]
            ordinary_class: type = type(layer)
            vars(layer).clear()
            vars(layer)[LINK] = (self, index)
            layer.__class__ = _shared_class(ordinary_class)

    def _states_hold_everything(self, states: BatchStates) -> bool:
        """They lack masked tokens, which a later mask may show again, and what came before a window."""
        is_masked = not states.mask()[:, : self._held].all()
        return states.can_roll_back and not is_masked and not states.keeps_all_tokens

    def holds(self, cache: Cache) -> bool:
        """Whether the link still stands behind every layer of this cache."""
        if self._states is None or self._edit is not None or len(cache.layers) != len(self._ordinary.layers):
            return False
        return all(cache.layers[index] is layer() for index, layer in self._layers.items())

    @property
    def is_ended(self) -> bool:
        return self._states is None

    def end(self) -> None:
        """Make the cache an ordinary one again, with its own copy of the tokens."""
        with self._lock:
            states = self._states
            if states is None:
                return
            # Into copies, so that running out of memory leaves the link as it was.
            ordinary = copy.copy(self._ordinary)
            ordinary.layers = [copy.copy(layer) for layer in self._ordinary.layers]
            with torch.inference_mode(self.in_inference_mode), torch.no_grad():
                CacheBridge(states.mask(), states.dtype).write(states.own_states(), ordinary, self._held)
                _wait_for_copies(states)
            self._states = None
            for index, reference in self._layers.items():
                if (layer := reference()) is not None:
                    _become(layer, ordinary.layers[index])
            if self._edit is not None:
                method, argument = self._edit
                for layer in filter(None, (self._layers[index]() for index in self._edited)):
                    getattr(layer, method)(argument)

    def length(self) -> int | None:
        """The number of tokens, or None once the layers must answer for themselves."""
        if self._edit is not None:
            self.end()
        states = self._states
        return None if states is None else states.length

    def attribute(self, index: int, name: str) -> object:
        """A layer's attribute. One that depends on the tokens ends the link."""
        attributes = vars(self._ordinary.layers[index])
        if name not in attributes:
            raise AttributeError(f"{type(self._ordinary.layers[index]).__name__!r} object has no attribute {name!r}")
        if name in cache_compat.LAYER_SETTINGS:
            return attributes[name]
        self.end()
        return getattr(self._layers[index](), name)

    def edit(self, index: int, method: str, argument: object) -> bool:
        """Take a layer's edit, or end the link and return False.

        A cache edits its layers one by one. The states are edited once, when the last layer has been asked.
        """
        with self._lock:
            self._edit = self._edit or (method, argument)
            is_same = self._edit[0] == method and self._edit[1] is argument and index not in self._edited
            if self._states is None or not is_same:
                self.end()
                return False
            if len(self._edited) + 1 < len(self._layers):
                self._edited.append(index)
                return True
            apply = self._crop if method == "crop" else self._reorder
            if not apply(self._states, argument):
                self.end()
                return False
            self._edit = None
            self._edited = []
            return True

    def _crop(self, states: BatchStates, argument: Any) -> bool:
        try:
            length = cache_compat.cropped_length(states.length, argument)
        except ValueError:  # the ordinary layers will raise it
            return False
        windows = (cache_compat.window_of(self._ordinary, index) for index in self._layers)
        has_dropped_tokens = any(window is not None and window <= states.length for window in windows)
        if not states.can_roll_back or has_dropped_tokens or length < max(1, self._held):
            return False
        states.truncate(length)
        return True

    def _reorder(self, states: BatchStates, order: Any) -> bool:
        is_usual = isinstance(order, Tensor) and order.shape == (states.num_sequences,) and order.dtype in INDEX_DTYPES
        if self._held or not is_usual:
            return False
        sources = order.numpy(force=True)
        if sources.min() < 0 or sources.max() >= states.num_sequences:
            return False
        states.reorder(sources)
        return True


class _SharedLayer:
    """What a cache's layer is while it has a link."""

    def __getattr__(self, name: str) -> object:
        link, index = _link_and_index(self)
        return getattr(self, name) if link is None else link.attribute(index, name)

    def __setattr__(self, name: str, value: object) -> None:
        _end_link(self)
        setattr(self, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        _end_link(self)
        return self.__reduce_ex__(protocol)

    def get_seq_length(self, *args: object, **kwargs: object) -> int:
        link, _ = _link_and_index(self)
        length = None if link is None else link.length()
        return self.get_seq_length(*args, **kwargs) if length is None else length

    def crop(self, *args: object, **kwargs: object) -> None:
        _edit(self, "crop", *args, *kwargs.values())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        _edit(self, "reorder_cache", beam_idx)


def _link_and_index(layer: object) -> tuple[CacheLink | None, int]:
    """No link for an ordinary layer, which a shared one becomes whenever another thread ends its link."""
    return vars(layer).get(LINK, (None, 0))


def _end_link(layer: object) -> None:
    link, _ = _link_and_index(layer)
    if link is not None:
        link.end()


def _edit(layer: object, method: str, argument: object) -> None:
    link, index = _link_and_index(layer)
    if link is None or not link.edit(index, method, argument):
        getattr(layer, method)(argument)


@functools.cache
def _shared_class(base: type) -> type:
    members = {name: member for name, member in vars(_SharedLayer).items() if callable(member)}
    return type(base.__name__, (base,), {**members, cache_compat.LAYER_TYPE_ATTRIBUTE: None})


def _become(layer: object, ordinary: object) -> None:
    """In this order, so that another thread that reads the layer meanwhile finds all of it."""
    vars(layer).update(vars(ordinary))
    object.__setattr__(layer, "__class__", type(ordinary))
    del vars(layer)[LINK]


def _start_attention_layers(cache: Cache, states: BatchStates) -> None:
    """A cache makes its layers, and they take their shapes, when they are first given tokens."""
    for index, spec in states.cache_specs.items():
        shapes = [(states.num_sequences, spec.kv_heads, 0, size) for size in spec.stock_sizes]
        keys, values = (torch.empty(shape, dtype=spec.dtype, device=spec.device) for shape in shapes)
        cache.update(keys, values, index)


def _wait_for_copies(states: BatchStates) -> None:
    """The cache's next reader may be on another stream. Waiting for a whole GPU would break any thread's recording."""
    for device in {spec.device for spec in states.cache_specs.values()}:
        backend = registry().backend(device.type)
        with backend.guard(device):
            backend.fetch(torch.zeros(1, device=device))()


def link_of(cache: Cache | None) -> CacheLink | None:
    """The link that stands behind all of a cache's layers, if one does."""
    if type(cache) is not DynamicCache or not cache.layers:
        return None
    link, _ = _link_and_index(cache.layers[0])
    return link if link is not None and link.holds(cache) else None


def end_links(cache: Cache) -> None:
    """Make all of a cache's layers ordinary ones."""
    for layer in cache.layers:
        _end_link(layer)
