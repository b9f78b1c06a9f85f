"""A training step of GPT-2 (124M) on 8 sequences of 1024 tokens, in fp32 under bf16 autocast."""

import torch
import torch.nn.functional as F
from harness import main
from transformers import GPT2Config, GPT2LMHeadModel


class Loss(torch.nn.Module):
    """Calls the blocks itself, since the model's own forward inspects its masks on the host."""

    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.model = GPT2LMHeadModel(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        body, inputs = self.model.transformer, tokens[:, :-1]
        with torch.autocast(tokens.device.type, torch.bfloat16):
            hidden = body.wte(inputs) + body.wpe.weight[: inputs.shape[1]]
            for block in body.h:
                hidden = block(hidden)
            return F.cross_entropy(self.model.lm_head(body.ln_f(hidden)).flatten(0, 1), tokens[:, 1:].flatten())


def build(toy: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 57, "bos_token_id": 0, "eos_token_id": 0}
    no_dropout = {"resid_pdrop": 0.0, "attn_pdrop": 0.0}  # so that outputs can be compared
    config = GPT2Config(**(sizes if toy else {}), **no_dropout, attn_implementation="sdpa")
    return Loss(config).train(), torch.randint(config.vocab_size, (2, 9) if toy else (8, 1025))


if __name__ == "__main__":
    main("gpt2_training", build)
