"""Takes latent attention's queries into the latents' space, so that no key is ever made. See `Latent`.

query       [num_tokens, heads, key_size + rotary_size]     with any strides for tokens and heads
expansion   [heads, key_size + value_size, rank]
out         [num_tokens, heads, rotary_size + rank]         the rotary features as they were, then the product
"""

from qbackend.backends.cpu.attention import ABSORBED_TOKENS
from qbackend.backends.cpu.tasks.panels import add_products
from qbackend.backends.cpu.tasks.scheduler import Item
from qbackend.backends.cpu.vectors import Emitter, Value, Variable


def absorb(e: Emitter, frame: Value, rank: int) -> None:
    """Multiply each head's query by the keys' half of its expansion. The items divide the heads among them."""
    item = Item(e, frame)
    num_tokens, heads, key_size, rotary_size, query, token_stride, head_stride = item.next_arguments(7)
    expansion, expansion_stride, out = item.next_arguments(3)

    def absorb_tokens(head: Value, tokens: list[Value]) -> None:
        rows = [item.scratch + key_size * 4 * index for index in range(len(tokens))]
        targets = [(token * heads + head) * (rotary_size + rank) for token in tokens]
        for token, row, target in zip(tokens, rows, targets, strict=True):
            source = token * token_stride + head * head_stride
            for feature, lanes in e.vectors(0, key_size):
                e.store(row + feature * 4, e.read(query, source + feature, lanes))
            for feature, lanes in e.vectors(0, rotary_size):
                e.write(out, target + feature, e.read(query, source + key_size + feature, lanes))

        lanes, num_vectors = e.register_block(rank, e.isa.registers * 3 // 4 // len(tokens))
        with e.loop(0, rank, num_vectors * lanes) as first_column:

            def load_weights(feature: Value, vector: int) -> Value:
                row_start = head * expansion_stride + feature * rank
                return e.read(expansion, row_start + first_column + vector * lanes, lanes)

            sums = [[Variable(e.zeros(lanes)) for _ in range(num_vectors)] for _ in tokens]
            add_products(e, sums, rows, load_weights, 0, key_size)
            for target, token_sums in zip(targets, sums, strict=True):
                for vector, total in enumerate(token_sums):
                    e.write(out, target + rotary_size + first_column + vector * lanes, total.value)

    with item.loop_over(heads) as head:
        for first_token, count in e.runs(0, num_tokens, (ABSORBED_TOKENS, 1)):
            absorb_tokens(head, [first_token + index for index in range(count)])
