"""A small random model whose drafts are right often enough, since it has few tokens."""

import torch

from megatron_ext.models import build_model
from megatron_ext.models.drafter import is_drafter
from megatron_ext.objectives.prefix import PrefixLM

DEPTH, CONTEXT = 3, 24


def drafting_model(objective=None, end_token_id=None, **overrides):
    sizes = {"num_layers": 2, "hidden_size": 32, "vocab_size": 5, "seq_length": CONTEXT}
    sizes |= {"draft_tokens": DEPTH, "untie_embeddings_and_output_weights": True}
    model = build_model("tiny", seed=0, **{"init_method_std": 0.3} | sizes | overrides)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if is_drafter(name):  # they start alike at every depth, or at zero
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    model.objective, model.end_token_id = objective or PrefixLM(), end_token_id
    return model.eval()
