"""The README of an exported model."""

from __future__ import annotations

from megatron_ext.checkpoint.manifest import Manifest

CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [gpt2, megatron-ext]
---

# A semi-autoregressive GPT

{parameters:,} parameters, trained with megatron-ext. Objective: {objective}.
`config.json` records it as `sagpt_objective`.

{advice} The mask must be a float tensor: a boolean one is misread without an error.

```python
import torch

def logits_with_prefix(model, ids, prefix, block={block}):
    '''`ids` is [1, s]. Position i predicts token i + block, from position prefix - block on.'''
    i, prefix = torch.arange(ids.shape[1]), max(prefix, block)
    end = torch.where(i < prefix, prefix, prefix + block * ((i - prefix) // block + 1))
    mask = torch.where(i < end[:, None], 0, torch.finfo(model.dtype).min)
    return model(ids, attention_mask=mask.to(model.device, model.dtype)[None, None]).logits
```
"""


def model_card(manifest: Manifest) -> str:
    objective = manifest.objective
    advice = "transformers reads every prompt causally, unless it is given the mask below."
    if objective.block_size > 1:
        advice += (
            " Its `generate` gives nonsense here, since this model predicts a block at a time."
        )
    return CARD.format(
        parameters=manifest.shape.parameter_count(),
        objective=objective,
        advice=advice,
        block=objective.block_size,
    )
