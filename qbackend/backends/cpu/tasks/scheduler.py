"""The loop that each thread of a program runs, and how a task finds its slice of the work.

`program.py` describes the header, the records and the frames. Every thread does this:

    frame = frames[atomic_add(threads_started)]
    while (item := atomic_add(items_drawn)) < total_items:
        move on to the record of the task that owns the item
        while items_released < record.wait_for:
            prefetch a little of the item's weights
        record.function(frame)
        if atomic_add(items_done) + 1 == record.release_at:
            items_released = record.release_at

Counting finished items is enough for ordering. No item from `wait_for` on can start before the count gets
there, so the first `wait_for` items to finish are exactly the earlier ones. Items are drawn in order, so
those are all in some thread's hands, and the wait ends however few threads have arrived.

Waiting threads do not watch `items_done` itself. Each item that ends would have to take that cache line back from
all of them, in the very stretch that they are waiting out. `items_released` is written once for each wait.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from llvmlite import ir

from qbackend.backends.cpu import program
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I32, I64, Emitter, Value, Variable

# Far longer than a healthy wait: a thread that yields to a busy process loses its core for a whole time slice.
SPINS_BEFORE_YIELD = 5_000
PREFETCH_BYTES_PER_SPIN = 256
MAX_PREFETCH_BYTES = 128 * 1024
ROW_PIECE = 512  # features; threads divide a long row in pieces of this size


class Item:
    """One call of a task, which is number `index` of `count`, and has `scratch` memory to itself."""

    def __init__(self, e: Emitter, frame: Value) -> None:
        self._e = e
        self._record = e.load(frame, I64)
        self._next_word = program.ARGUMENTS
        self.index = e.load(frame + program.ITEM_OFFSET, I64)
        self.scratch = frame + program.SCRATCH_OFFSET
        self.count = _load_word(e, self._record, program.NUM_ITEMS)

    def next_arguments(self, count: int) -> list[Value]:
        """The task's next `count` run-time arguments, each an int64."""
        words = range(self._next_word, self._next_word + count)
        self._next_word += count
        return [_load_word(self._e, self._record, word) for word in words]

    def next_floats(self, count: int) -> list[Value]:
        """The next `count` arguments as float32, for those that `float_argument` made."""
        return [word.convert("trunc", I32).view(F32) for word in self.next_arguments(count)]

    def bounds(self, total: Value) -> tuple[Value, Value]:
        """The start and the end of this item's slice, when `range(total)` is divided evenly among the items."""
        start = self.index * total // self.count
        end = (self.index + 1) * total // self.count
        return start, end

    def loop_over(self, total: Value) -> AbstractContextManager[Value]:
        """Emit a loop over this item's slice of `range(total)`."""
        start, end = self.bounds(total)
        return self._e.loop(start, end)

    def vectors_of(self, num_rows: Value, width: Value) -> Iterator[tuple[Value, Value, int]]:
        """`(row, feature, lanes)` over this item's slice of a matrix, in the manner of `Emitter.vectors`."""
        pieces_per_row = width.ceil_div(ROW_PIECE)
        with self.loop_over(num_rows * pieces_per_row) as piece:
            row = piece // pieces_per_row
            start = piece % pieces_per_row * ROW_PIECE
            for feature, lanes in self._e.vectors(start, (start + ROW_PIECE).at_most(width)):
                yield row, feature, lanes


def tokens_of(e: Emitter, starts: Value, sequence: Value) -> tuple[Value, Value]:
    """The start and the end of a sequence's tokens, from the address of `TokenBatch.starts`."""
    return e.load(starts + sequence * 8, I64), e.load(starts + (sequence + 1) * 8, I64)


def work(e: Emitter, header: Value) -> None:
    """Run a program's items until none is left. Unlike a task, this is given the header and not a frame."""
    frames = _load_word(e, header, program.FRAMES)
    thread = _atomic_increment(e, header, program.THREADS_STARTED)
    frame = frames + thread * _load_word(e, header, program.FRAME_BYTES)
    record = Variable(header + 8 * program.HEADER_WORDS)
    drawn = Variable(_atomic_increment(e, header, program.ITEMS_DRAWN))

    def field(word: int) -> Value:
        return _load_word(e, record.value, word)

    def index_in_task() -> Value:
        return drawn.value - field(program.FIRST_ITEM)

    def must_wait() -> Value:
        return _atomic_load(e, header, program.ITEMS_RELEASED).compare("<", field(program.WAIT_FOR))

    with e.repeat_while(lambda: drawn.value.compare("<", _load_word(e, header, program.TOTAL_ITEMS))):
        with e.repeat_while(lambda: index_in_task().compare(">=", field(program.NUM_ITEMS))):
            record.value += 8 * program.RECORD_WORDS

        slice_bytes = field(program.PREFETCH_BYTES) // field(program.NUM_ITEMS)
        slice_start = field(program.PREFETCH_START) + index_in_task() * slice_bytes
        spins = Variable(e.integer(0))
        with e.repeat_while(must_wait):
            _spin(e, header, spins, slice_start, slice_bytes)

        e.store(frame, record.value)
        e.store(frame + program.ITEM_OFFSET, index_in_task())
        _call_task(e, field(program.FUNCTION), frame)
        done = _atomic_increment(e, header, program.ITEMS_DONE) + 1
        with e.when(done.compare("==", field(program.RELEASE_AT))):
            e.builder.store_atomic(done.ir, _word_pointer(e, header, program.ITEMS_RELEASED), "release", 8)
        drawn.value = _atomic_increment(e, header, program.ITEMS_DRAWN)


def microtask(e: Emitter, header: Value) -> None:
    """`work` under the name by which the compiler gives it the signature that LLVM's OpenMP runtime calls."""
    work(e, header)


def _spin(e: Emitter, header: Value, spins: Variable, slice_start: Value, slice_bytes: Value) -> None:
    """One turn of a wait: prefetch a few cache lines or else pause. After very many, offer the core to others."""
    prefetched_bytes = spins.value * PREFETCH_BYTES_PER_SPIN
    is_prefetching = prefetched_bytes.compare("<", slice_bytes.at_most(MAX_PREFETCH_BYTES))
    with e.when(is_prefetching):
        for line in range(0, PREFETCH_BYTES_PER_SPIN, CACHE_LINE):
            e.prefetch(slice_start + prefetched_bytes + line)
    with e.when(~is_prefetching):
        _pause(e)
    spins.value += 1
    with e.when(spins.value.compare(">", SPINS_BEFORE_YIELD)):
        function = _load_word(e, header, program.YIELD_FUNCTION)
        e.builder.call(e.builder.inttoptr(function.ir, ir.FunctionType(I32, []).as_pointer()), [])


def _pause(e: Emitter) -> None:
    """Leave the core's execution units to its other hardware thread, which may be the one that is being waited for."""
    if e.isa.name == "neon":
        whole_system = Value(e.builder, I32(15))
        whole_system.call("llvm.aarch64.isb", returns=ir.VoidType())  # most cores ignore `yield`
    elif e.isa.name != "generic":
        signature = ir.FunctionType(ir.VoidType(), [])
        e.builder.call(e.builder.module.declare_intrinsic("llvm.x86.sse2.pause", fnty=signature), [])


def _call_task(e: Emitter, function: Value, frame: Value) -> None:
    pointer_type = ir.FunctionType(ir.VoidType(), [I64]).as_pointer()
    e.builder.call(e.builder.inttoptr(function.ir, pointer_type), [frame.ir])


def _load_word(e: Emitter, base: Value, word: int) -> Value:
    return e.load(base + 8 * word, I64)


def _word_pointer(e: Emitter, base: Value, word: int) -> ir.Value:
    return e.builder.inttoptr((base + 8 * word).ir, I64.as_pointer())


def _atomic_increment(e: Emitter, base: Value, word: int) -> Value:
    """Add one to a counter, and return what it held before."""
    return Value(e.builder, e.builder.atomic_rmw("add", _word_pointer(e, base, word), I64(1), "acq_rel"))


def _atomic_load(e: Emitter, base: Value, word: int) -> Value:
    """Read a counter. Whatever the items that it counts have written is then visible."""
    return Value(e.builder, e.builder.load_atomic(_word_pointer(e, base, word), "acquire", 8))
