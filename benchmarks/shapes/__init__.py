"""Model configs for benchmarks with random weights."""


def block_shapes(config: dict[str, int]) -> list[tuple[int, int]]:
    """The (out_features, in_features) of one block's four matmuls: QKV, attention output, gate and up, and down."""
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return [(hidden + 2 * kv_width, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]
