"""A training step in bf16 of two mixture-of-experts layers (32 experts, 4 a token) on 4 sequences of 1024 tokens."""

import torch
from harness import main
from transformers import Qwen3MoeConfig, Qwen3MoeModel


class Loss(torch.nn.Module):
    def __init__(self, config: Qwen3MoeConfig) -> None:
        super().__init__()
        self.model = Qwen3MoeModel(config)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        rotation = self.model.rotary_emb(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for layer in self.model.layers:
            hidden = layer(hidden, position_embeddings=rotation)
        return hidden.float().square().mean()


def build(toy: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    config = Qwen3MoeConfig(
        hidden_size=32 if toy else 2048,
        moe_intermediate_size=24 if toy else 768,
        num_experts=8 if toy else 32,
        num_experts_per_tok=2 if toy else 4,
        num_hidden_layers=1 if toy else 2,
        num_attention_heads=2 if toy else 16,
        num_key_value_heads=1 if toy else 4,
        vocab_size=8,  # the step starts from hidden states
        attn_implementation="sdpa",
        experts_implementation="grouped_mm",
    )
    return Loss(config).bfloat16().train(), torch.randn((2, 8, 32) if toy else (4, 1024, 2048)).bfloat16()


if __name__ == "__main__":
    main("moe_training", build)
