"""llama.cpp as a CPU peer: a config's shape with random weights and a bfloat16 head. Needs the `gguf` package.

Build it with GGML_NATIVE=ON. Packaged builds can decode several times slower, and are no fair peer.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch


def _write_gguf(config: dict[str, int], path: Path) -> None:
    import gguf

    hidden, inner, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    heads, kv_heads, vocabulary = config["num_attention_heads"], config["num_key_value_heads"], config["vocab_size"]
    writer = gguf.GGUFWriter(path, "llama")
    settings = {
        "context_length": 8192, "embedding_length": hidden, "feed_forward_length": inner, "block_count": layers,
        "head_count": heads, "head_count_kv": kv_heads, "layer_norm_rms_eps": 1e-5, "vocab_size": vocabulary,
        "tokenizer_model": "none",
    }  # fmt: skip
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    kv_shape = hidden // heads * kv_heads, hidden
    block = {
        "attn_norm": (hidden,), "attn_q": (hidden, hidden), "attn_k": kv_shape, "attn_v": kv_shape,
        "attn_output": (hidden, hidden), "ffn_norm": (hidden,), "ffn_gate": (inner, hidden), "ffn_up": (inner, hidden),
        "ffn_down": (hidden, inner),
    }  # fmt: skip
    shapes = {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    shapes |= {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["output"] = vocabulary, hidden
    for name, shape in shapes.items():
        values = np.ones(shape, np.float32) if len(shape) == 1 else (torch.randn(shape) * 0.02).half().numpy()
        writer.add_tensor(f"{name}.weight", values)
    for stage in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{stage}_to_file")()
    writer.close()


class Model:
    def __init__(self, programs: Path, config: Path, kind: str) -> None:
        self._programs, self._folder = programs, tempfile.TemporaryDirectory()
        dense, self._file = Path(self._folder.name, "dense.gguf"), Path(self._folder.name, "quantized.gguf")
        _write_gguf(json.loads(config.read_text()), dense)
        heads = "--token-embedding-type", "bf16", "--output-tensor-type", "bf16"
        self._run("llama-quantize", "--pure", *heads, dense, self._file, kind)
        dense.unlink()

    def _run(self, program: str, *arguments: object) -> bytes:
        return subprocess.run([self._programs / program, *map(str, arguments)], check=True, capture_output=True).stdout

    def rates(self, prompt: int, new: int, repeats: int) -> list[float]:
        """Tokens a second of prefill, and of decoding after it."""
        common = "-m", self._file, "-r", repeats, "-t", torch.get_num_threads(), "-o", "json"
        tests = ("-p", prompt, "-n", 0), ("-p", 0, "-n", new, "-d", prompt)
        return [float(np.median(json.loads(self._run("llama-bench", *common, *x))[0]["samples_ts"])) for x in tests]
