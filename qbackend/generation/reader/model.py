"""Reads a whole model: its two ends, and the sublayers of each block."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.model_spec import (
    MLP,
    Activation,
    Convolution,
    GatedDeltaNet,
    Layer,
    Mixer,
    ModelSpec,
    MoE,
    Norm,
    PackedEmbedding,
    PerLayerEmbedding,
    PerLayerInput,
    ShortConvolution,
    Sublayer,
)
from qbackend.generation.reader.attention import AttentionReader
from qbackend.generation.reader.experts import ExpertsReader
from qbackend.generation.reader.parts import Module, PartReader, child, whole_shape
from qbackend.generation.sharding import require_usual_sharding
from qbackend.nn.embedding import QuantizedEmbedding

# The layers that lead into an MLP. Two are a gate and a value, and `gate_up_proj` is both in one.
UP_LAYERS = (("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",), ("up_proj",), ("c_fc",), ("fc1",))


def read_model(model: PreTrainedModel) -> ModelSpec:
    """The description of a model, or `NotCoveredError` with the reason why there is none."""
    try:
        return _Reader(model).model_spec()
    except (AttributeError, KeyError) as error:
        raise NotCoveredError(f"the model lacks a part that the fused step expects ({error})") from error


class _Reader:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.parts = PartReader(model)
        self.attention = AttentionReader(self.parts)
        self.experts = ExpertsReader(self.parts)
        self.family = self.parts.family
        self.body = self.parts.body
        self.config = self.body.config
        self.embedding = self.parts.embedding
        self.hidden = self.parts.hidden

    def model_spec(self) -> ModelSpec:
        body = self.body
        if self.family.text_models and type(body).__name__ not in self.family.text_models:
            raise NotCoveredError(f"the fused step does not support {type(body).__name__} in this wrapper")
        blocks = list(child(body, "layers", "h"))
        if "layers" in body._modules:
            self.parts.visited.update(
                module for block in blocks[self.config.num_hidden_layers :] for module in block.modules()
            )
            blocks = blocks[: self.config.num_hidden_layers]
        if not blocks:
            raise NotCoveredError("the model has no blocks")
        layers: list[Layer] = []
        for index, block in enumerate(blocks):
            layers.append(Layer(self.parts.names[block], self._sublayers(block, index, layers)))

        final_norm = self.parts.norm(
            child(body, "norm", "final_layernorm", "final_layer_norm", "embedding_norm", "ln_f")
        )
        if final_norm is None:
            raise NotCoveredError("the model has no final norm")
        softcap = getattr(self.config, "final_logit_softcapping", None)
        spec = ModelSpec(
            embedding=self._token_embedding(),
            embedding_scale=self._embedding_scale(self.embedding) * getattr(body, "embedding_multiplier", 1.0),
            position_embedding=self._position_embedding(),
            embedding_norm=final_norm if self.family.norms_embedding else None,
            per_layer_embedding=self._per_layer_embedding(),
            layers=tuple(layers),
            final_norm=final_norm,
            lm_head=self.parts.linear(self.model.get_output_embeddings(), self.hidden),
            dtype=self.parts.dtype,
            logit_scale=self._logit_scale(),
            logit_softcap=None if self.family.logits == "uncapped" else softcap,
            rope_switch=self.attention.rope_switch,
            ranks=self.parts.ranks,
        )
        self.parts.require_all_read()
        require_usual_sharding(spec)
        return replace(spec, max_seq_len=min(self.parts.limits, default=None))

    # The model's two ends

    def _token_embedding(self) -> Tensor | PackedEmbedding:
        if not isinstance(self.embedding, QuantizedEmbedding):
            return self.parts.matrix(self.embedding, self.embedding.weight.shape)
        table = self.embedding.table
        packed = {name: tensor.detach() for name, tensor in table.packed.items()}
        return PackedEmbedding(table.choice.kernel, packed, table.spec, table.dtype)

    def _embedding_scale(self, embedding: Module) -> float:
        if embedding.max_norm is not None:
            raise NotCoveredError(f"{self.parts.names[embedding]} has a max_norm")
        # The module rounds it to the compute dtype.
        return torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(embedding.weight.dtype).item()

    def _position_embedding(self) -> Tensor | None:
        module = child(self.body, "wpe")
        if module is None:
            return None
        self.parts.limits.append(len(module.weight))
        return self.parts.matrix(module, (len(module.weight), self.hidden))

    def _per_layer_embedding(self) -> PerLayerEmbedding | None:
        body = self.body
        table = child(body, "embed_tokens_per_layer")
        if table is None:
            return None
        size = body.hidden_size_per_layer_input
        width = len(body.layers) * size
        if len(table.weight) < len(self.embedding.weight):
            raise NotCoveredError("the per-layer embedding has fewer tokens than the vocabulary")
        norm = self.parts.norm(body.per_layer_projection_norm, size)
        assert norm is not None
        return PerLayerEmbedding(
            table=self.parts.matrix(table, (len(table.weight), width)),
            table_scale=self._embedding_scale(table),
            projection=self.parts.linear(body.per_layer_model_projection, self.hidden, width),
            # Scaling a norm's input comes to the same as scaling its epsilon the other way.
            norm=replace(norm, eps=norm.eps / body.per_layer_model_projection_scale**2),
            output_scale=torch.tensor([body.per_layer_input_scale], dtype=self.parts.dtype, device=table.weight.device),
            size=size,
        )

    def _logit_scale(self) -> float:
        if self.family.logits == "divided":
            return 1 / self.config.logits_scaling
        if self.family.logits == "multiplied":
            return self.config.logits_scaling
        return getattr(self.model, "logit_scale", 1.0)

    # Blocks

    def _sublayers(self, block: Module, index: int, earlier: list[Layer]) -> tuple[Sublayer, ...]:
        before_mixer = child(block, "input_layernorm", "operator_norm", "ln_1")
        after_mixer = child(block, "post_self_attn_layernorm", "post_norm1", "post_operator_norm")
        before_mlp = child(block, "pre_feedforward_layernorm", "ffn_norm", "ln_2")
        after_mlp = child(block, "post_feedforward_layernorm", "post_mlp_layernorm", "post_norm2", "post_ffn_norm")
        # In Llama this name is the norm before the MLP. In Gemma and OLMo 2 it is the one on attention's output.
        post_attention = child(block, "post_attention_layernorm")
        if before_mlp is None and before_mixer is not None:
            before_mlp = post_attention
        elif post_attention is not None:
            after_mixer = post_attention
        # With one norm for both, as in Cohere and Phi, attention and the MLP read the same input.
        shares_norm = before_mixer is not None and before_mlp is None
        is_parallel = shares_norm or getattr(block, "use_parallel_residual", False)

        branch_scale = getattr(block, "residual_multiplier", 1.0)
        mixer = self._token_mixer(block, index, earlier)
        mlp = self._mlp_or_experts(child(block, "mlp", "feed_forward", "block_sparse_moe"))
        mlp_norm = self.parts.norm(before_mixer if shares_norm else before_mlp)
        if child(block, "experts") is not None and isinstance(mlp, MLP):
            mlp = self.experts.read_beside_mlp(block, mlp, mlp_norm)
            mlp_norm = None
        sublayers = [
            Sublayer(self.parts.norm(before_mixer), mixer, self.parts.norm(after_mixer), branch_scale),
            Sublayer(mlp_norm, mlp, self.parts.norm(after_mlp), branch_scale, parallel=is_parallel),
        ]
        if child(block, "per_layer_input_gate") is not None:
            sublayers.append(self._per_layer_input(block))
        if hasattr(block, "layer_scalar"):
            sublayers[-1] = replace(sublayers[-1], output_scale=self.parts.tensor(block, "layer_scalar", (1,)))
        return tuple(sublayers)

    def _per_layer_input(self, block: Module) -> Sublayer:
        size = self.body.hidden_size_per_layer_input
        mixer = PerLayerInput(
            gate=self.parts.linear(block.per_layer_input_gate, self.hidden, size),
            out=self.parts.linear(block.per_layer_projection, size, self.hidden),
            activation=self.parts.activation(block.act_fn),
        )
        return Sublayer(None, mixer, self.parts.norm(block.post_per_layer_input_norm))

    def _mlp_or_experts(self, mlp: Module) -> MLP | MoE:
        if child(mlp, "experts") is None:
            return self._mlp(mlp)
        shared = child(mlp, "shared_expert", "shared_experts")
        return self.experts.read(mlp, None if shared is None else self._mlp(shared))

    def _mlp(self, mlp: Module) -> MLP:
        names = next((names for names in UP_LAYERS if all(name in mlp._modules for name in names)), ("dense_h_to_4h",))
        gated = len(names) == 2 or names == ("gate_up_proj",)
        down = child(mlp, "down_proj", "w2", "c_proj", "fc2", "dense_4h_to_h")
        _, inner = whole_shape(down)
        width = 2 * inner if names == ("gate_up_proj",) else inner
        activation = child(mlp, "act_fn", "activation_fn", "act")
        return MLP(
            up=tuple(self.parts.linear(mlp._modules[name], self.hidden, width) for name in names),
            down=self.parts.linear(down, inner, self.hidden),
            activation="silu" if activation is None and "w1" in names else self.parts.activation(activation),
            gated=gated,
            inner_norm=self.parts.norm(child(mlp, "ffn_sub_norm"), inner),
        )

    def _token_mixer(self, block: Module, index: int, earlier: list[Layer]) -> Mixer:
        if (delta_net := child(block, "linear_attn")) is not None:
            return self._delta_net(delta_net)
        if (conv := child(block, "conv")) is not None:
            return ShortConvolution(
                projection=self.parts.linear(conv.in_proj, self.hidden, 3 * self.hidden),
                conv=self._convolution(conv.conv, self.hidden, "identity"),
                out=self.parts.linear(conv.out_proj, self.hidden, self.hidden),
            )
        return self.attention.read(child(block, "self_attn", "attn", "attention"), index, earlier)

    def _convolution(self, conv: Module, channels: int, activation: Activation) -> Convolution:
        taps = conv.kernel_size[0]
        if taps < 2:
            raise NotCoveredError("the fused step needs convolutions over at least two tokens")
        weight = self.parts.tensor(conv, "weight", (channels, 1, taps))
        return Convolution(weight.detach()[:, 0], self.parts.bias(conv, channels), activation)

    def _delta_net(self, net: Module) -> GatedDeltaNet:
        heads = net.num_v_heads
        value_width = heads * net.head_v_dim
        channels = 2 * net.num_k_heads * net.head_k_dim + value_width
        if net.activation != "silu" or net.norm.activation != "silu" or heads % net.num_k_heads:
            raise NotCoveredError("the fused step supports gated DeltaNet only with SiLU and whole groups of heads")
        widths = {"in_proj_qkv": channels, "in_proj_z": value_width, "in_proj_b": heads, "in_proj_a": heads}
        return GatedDeltaNet(
            projections=tuple(
                self.parts.linear(getattr(net, name), self.hidden, width) for name, width in widths.items()
            ),
            conv=self._convolution(net.conv1d, channels, "silu"),
            out=self.parts.linear(net.out_proj, value_width, self.hidden),
            key_heads=net.num_k_heads,
            value_heads=heads,
            key_size=net.head_k_dim,
            value_size=net.head_v_dim,
            log_decay=self.parts.tensor(net, "A_log", (heads,)),
            decay_bias=self.parts.tensor(net, "dt_bias", (heads,)),
            norm=Norm(net.norm.variance_epsilon, self.parts.tensor(net.norm, "weight", (net.head_v_dim,))),
        )
