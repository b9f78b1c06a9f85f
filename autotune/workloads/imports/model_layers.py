"""The weight shapes that a transformer's config.json implies, on one GPU of a tensor-parallel group."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.arithmetic import ceil_div
from autotune.errors import InputError
from autotune.problems import MAX_SIZE

MAX_LAYERS = 10_000

# What no key tells, by model_type.
_BIASED_UNGATED = (
    *("gpt2", "gpt_bigcode", "gpt_neox", "bloom", "opt", "phi", "starcoder2", "bert", "roberta", "xlm-roberta"),
    *("distilbert", "vit", "clip_text_model", "siglip_text_model", "whisper", "bart", "mbart", "marian"),
)
_UNGATED = (*_BIASED_UNGATED, "falcon", "gptj", "mpt", "t5")
_GATED_PREFIXES = ("gemma", "modernbert", "pixtral", "bitnet")  # gated, though not with SiLU
_QKV_BIAS_PREFIXES = ("qwen2",)
_ALWAYS_FUSED = (
    *("gpt2", "gpt_bigcode", "gpt_neox", "bloom", "falcon", "mpt", "phi3", "modernbert"),
    *("qwen2_vl vision", "qwen3_vl vision", "qwen3_vl_moe vision"),
)


class Layer(NamedTuple):
    name: str
    n: int
    k: int
    repeats: int
    part: str  # attention, mlp or head; quantization goes by part
    bias: bool = False
    experts: int = 0
    experts_per_token: int = 1


@dataclass
class Stack:
    """A stack of transformer blocks: a language model, an encoder, a decoder or a vision tower."""

    config: Mapping[str, Any]
    family: str  # the model_type
    role: str  # "", "encoder", "decoder" or "vision"
    tensor_parallel: int
    separate_projections: bool

    def number(self, *keys: str, default: int | None = None) -> int:
        """The first of the keys that is set. Null and 0 mean unset."""
        for key in keys:
            if value := self.config.get(key):
                if type(value) is not int or not 0 < value <= MAX_SIZE:
                    raise InputError(f"{key} must be a whole number from 1 to {MAX_SIZE}, not {str(value)[:40]!r}")
                return value
        if default is None:
            raise InputError(f"there is no {keys[0]}, so this is no transformer's config that we can read")
        return default

    def listed(self, *keys: str) -> list[Any]:
        return next((value for key in keys if isinstance(value := self.config.get(key), list)), [])

    @property
    def hidden(self) -> int:
        return self.number(*(["embed_dim"] if self.role == "vision" else []), "hidden_size", "n_embd", "d_model", "dim")

    @property
    def depth(self) -> int:
        own = (f"{self.role}_layers", f"num_{self.role}_layers") if self.role else ()
        depth = self.number(*own, "num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
        if depth > MAX_LAYERS:
            raise InputError(f"a model may have at most {MAX_LAYERS} layers, not {depth}")
        return depth

    @property
    def heads(self) -> int:
        return self.number("num_attention_heads", f"{self.role}_attention_heads", "n_head", "n_heads", "num_heads")

    @property
    def other_layer_types(self) -> list[str]:
        """The layers that mix tokens by something other than softmax attention."""
        kinds = map(str, self.listed("layer_types", "layers_block_type"))
        return [kind for kind in kinds if "attention" not in kind or "linear" in kind]

    @property
    def gated(self) -> bool:
        if "feed_forward_proj" in self.config:
            return "gated" in str(self.config["feed_forward_proj"])
        keys = ("hidden_act", "hidden_activation", "activation_function", "activation")
        activation = next((str(self.config[key]) for key in keys if self.config.get(key)), "")
        if self.family.startswith(_GATED_PREFIXES):
            return True
        if self.role == "vision":
            return activation == "silu"
        return self.family not in _UNGATED and "elu" not in activation  # GELU, ReLU and their kin

    def _bias(self, *keys: str) -> bool:
        usual = self.family in _BIASED_UNGATED or (self.role == "vision" and self.family != "pixtral")
        return next((bool(self.config[key]) for key in (*keys, "use_bias") if key in self.config), usual)

    def _shard(self, what: str, size: int) -> int:
        if size % self.tensor_parallel:
            raise InputError(f"{what} ({size}) cannot be split evenly over {self.tensor_parallel} tensor-parallel GPUs")
        return size // self.tensor_parallel

    def _side_by_side(self, layer: Layer, widths: Mapping[str, int]) -> list[Layer]:
        """Projections of one input: `layer` as wide as all of them, or one for each."""
        fused_anyway = (f"{self.family} vision" if self.role == "vision" else self.family) in _ALWAYS_FUSED
        if self.separate_projections and not fused_anyway and not layer.experts:
            return [layer._replace(name=name, n=n) for name, n in widths.items()]
        return [layer._replace(n=sum(widths.values()))]

    def layers(self) -> Iterator[Layer]:
        if count := max(self.depth - len(self.other_layer_types), 0):
            yield from self._latent_attention(count) if self.config.get("kv_lora_rank") else self._attention(count)
        yield from self._feed_forward()
        if self.role in ("", "decoder") and (vocabulary := self.number("vocab_size", default=0)):
            yield Layer("lm_head", ceil_div(vocabulary, self.tensor_parallel), self.hidden, 1, "head")

    def _attention(self, count: int) -> Iterator[Layer]:
        head_size = self.number("head_dim", "d_kv", default=self.hidden // self.heads)
        kv_heads = self.number("num_key_value_heads", "num_kv_heads", default=self.heads)
        if self.config.get("multi_query") and not self.config.get("new_decoder_architecture"):
            kv_heads = 1
        q = self._shard("the attention heads", self.heads) * head_size
        # With more GPUs than key-value heads, each GPU keeps a copy of one.
        kv = head_size * (self._shard("the key-value heads", kv_heads) if self.tensor_parallel % kv_heads else 1)
        output_gate = self.family == "qwen3_next" or self.config.get("attn_output_gate")
        bias = self._bias("qkv_bias", "attention_bias") or self.family.startswith(_QKV_BIAS_PREFIXES)
        qkv = Layer("qkv", 0, self.hidden, count, "attention", bias)
        out = Layer("o", self.hidden, q, count, "attention", self._bias("attention_bias"))
        yield from self._side_by_side(qkv, {"q": 2 * q if output_gate else q, "k": kv, "v": kv})
        yield out
        if self.role == "decoder":
            yield qkv._replace(name="cross q", n=q)
            yield from self._side_by_side(qkv._replace(name="cross kv"), {"cross k": kv, "cross v": kv})
            yield out._replace(name="cross o")

    def _latent_attention(self, count: int) -> Iterator[Layer]:
        """DeepSeek's attention. Every GPU runs the whole of the two projections into the latent spaces."""
        heads = self._shard("the attention heads", self.heads)
        nope, rope, value = map(self.number, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        q_rank, kv_rank = self.number("q_lora_rank", default=0), self.number("kv_lora_rank")
        q = heads * (nope + rope)
        shapes = {"q_a": (q_rank, self.hidden), "q_b": (q, q_rank)} if q_rank else {"q": (q, self.hidden)}
        shapes |= {"kv_a": (kv_rank + rope, self.hidden), "kv_b": (heads * (nope + value), kv_rank)}
        shapes |= {"o": (self.hidden, heads * value)}
        return (Layer(name, n, k, count, "attention") for name, (n, k) in shapes.items())

    def _feed_forward(self) -> Iterator[Layer]:
        keys = (f"{self.role}_ffn_dim", "intermediate_size", "n_inner", "ffn_dim", "d_ff", "ffn_hidden_size")
        width = self.number(*keys, "hidden_dim", default=4 * self.hidden)
        experts = self.number("num_local_experts", "num_experts", "n_routed_experts", default=0)
        sparse = self._sparse_depth() if experts > 1 else 0
        if sparse < self.depth:
            yield from self._mlp("", self.number("intermediate_size_mlp", default=width), self.depth - sparse)
        if not sparse:
            return
        expert_width = self.number("moe_intermediate_size", default=width)
        chosen = self.number("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k")
        yield Layer("router", experts, self.hidden, sparse, "head")
        yield from self._mlp("experts ", expert_width, sparse, experts, chosen)
        shared = self.number("n_shared_experts", "num_shared_experts", default=int(self.family.startswith("llama4")))
        keys_of_shared = ("shared_expert_intermediate_size", "shared_intermediate_size")
        if shared_width := self.number(*keys_of_shared, default=shared * expert_width):
            yield from self._mlp("shared ", shared_width, sparse)
        if self.number("shared_expert_intermediate_size", default=0):
            yield Layer("shared weight", 1, self.hidden, sparse, "head")

    def _sparse_depth(self) -> int:
        step = self.number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        first, period = self.number("first_k_dense_replace", default=0), self.number("moe_layer_freq", default=1)
        dense = set(map(str, self.listed("mlp_only_layers")))
        return sum(
            (index + 1) % step == 0 and index % period == 0 and str(index) not in dense
            for index in range(first, self.depth)
        )

    def _mlp(self, prefix: str, width: int, count: int, experts: int = 0, chosen: int = 1) -> Iterator[Layer]:
        width = self._shard(f"the {prefix}MLP width", width)
        up = Layer(f"{prefix}up", width, self.hidden, count, "mlp", self._bias("mlp_bias"), experts, chosen)
        if self.gated:
            fused = up._replace(name=f"{prefix}gate_up")
            yield from self._side_by_side(fused, {f"{prefix}gate": width, up.name: width})
        else:
            yield up
        yield up._replace(name=f"{prefix}down", n=self.hidden, k=width)
