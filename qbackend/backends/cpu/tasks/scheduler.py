"""The loop that each thread of a program runs, and how a task finds its share of the work."""

import os

from llvmlite import ir
from numba.core import cgutils

from qbackend.backends.cpu import program
from qbackend.backends.cpu.vectors import I32, I64, Emitter, Value, Variable

# Far longer than a healthy wait: a thread that yields to a busy process loses its core for a whole time slice.
SPINS_BEFORE_YIELD = 100_000
WARM_LIMIT = 128 * 1024  # bytes that a waiting item fetches ahead


class Item:
    """What a task reads from its frame."""

    def __init__(self, e: Emitter, frame: Value) -> None:
        self._e, self._record = e, e.load(frame, I64)
        self.index, self.scratch = e.load(frame + 8, I64), frame + program.FRAME_BYTES
        self.count = e.load(self._record + 8 * program.ITEMS, I64)

    def arguments(self, count: int) -> list[Value]:
        return [self._e.load(self._record + 8 * (program.ARGUMENTS + index), I64) for index in range(count)]

    def share(self, total: Value) -> tuple[Value, Value]:
        """This item's even part of `range(total)`."""
        return self.index * total // self.count, (self.index + 1) * total // self.count


def work(e: Emitter, header: Value) -> None:
    builder = e.builder

    def word(base: Value, index: int) -> Value:
        return e.load(base + 8 * index, I64)

    def counter(index: int) -> ir.Value:
        return builder.inttoptr((header + 8 * index).ir, I64.as_pointer())

    def increment(index: int) -> Value:
        return Value(builder, builder.atomic_rmw("add", counter(index), I64(1), "acq_rel"))

    def done() -> Value:
        return Value(builder, builder.load_atomic(counter(program.DONE), "acquire", 8))

    frame = word(header, program.SCRATCH) + increment(program.THREADS_SEEN) * word(header, program.SCRATCH_BYTES)
    record, ticket = Variable(header + 8 * program.HEADER_WORDS), Variable(increment(program.DRAWN))

    def item() -> Value:
        return ticket.value - word(record.value, program.FIRST_ITEM)

    with e.repeat_while(lambda: ticket.value.compare("<", word(header, program.TOTAL))):
        with e.repeat_while(lambda: item().compare(">=", word(record.value, program.ITEMS))):
            record.value += 8 * program.RECORD_WORDS
        share = word(record.value, program.WARM_BYTES) // word(record.value, program.ITEMS)
        warm_start, spins = word(record.value, program.WARM_START) + item() * share, Variable(e.integer(0))
        with e.repeat_while(lambda: done().compare("<", word(record.value, program.AFTER))):
            with e.when((spins.value * 256).compare("<", share.at_most(WARM_LIMIT))):
                for line in range(0, 256, 64):
                    e.prefetch(warm_start + spins.value * 256 + line)
            spins.value += 1
            if os.name == "posix":
                with e.when(spins.value.compare(">", SPINS_BEFORE_YIELD)):
                    give_way = cgutils.get_or_insert_function(builder.module, ir.FunctionType(I32, []), "sched_yield")
                    builder.call(give_way, [])
        e.store(frame, record.value)
        e.store(frame + 8, item())
        task_type = ir.FunctionType(ir.VoidType(), [I64]).as_pointer()
        builder.call(builder.inttoptr(word(record.value, program.FUNCTION).ir, task_type), [frame.ir])
        increment(program.DONE)
        ticket.value = increment(program.DRAWN)
