"""The README of an exported model."""

from __future__ import annotations

import inspect

from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.convert.base import Converter
from megatron_ext.masks import visible_length
from megatron_ext.objectives.base import Objective

OBJECTIVE_KEY = "sagpt_objective"  # in config.json
CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [{family}, megatron-ext]
---

# A semi-autoregressive GPT

{parameters:,} parameters, trained with megatron-ext. Objective: {objective}.
`config.json` records it as `{key}`.

transformers reads every prompt causally, unless it is given the mask below.{warning}
The mask must be a float tensor: a boolean one is misread without an error.{framing}

```python
import torch

{rule}
def logits_with_prefix(model, ids, prefix, block={block}):
    '''`ids` is [1, s]. Position i predicts token i + block, from position prefix - block on.'''
    i = torch.arange(ids.shape[1])
    end = visible_length(i, torch.tensor(max(prefix, block)), block)
    mask = torch.where(i < end[:, None], 0, torch.finfo(model.dtype).min)
    return model(ids, attention_mask=mask.to(model.device, model.dtype)[None, None]).logits
```
"""


def model_card(manifest: Manifest, converter: Converter) -> str:
    """Fill in the family's own card, or else the one for a semi-autoregressive GPT."""
    block = manifest.objective.block_size
    warning = " Its `generate` gives nonsense here, since this model predicts a block at a time."
    return (converter.card or CARD).format(
        family=converter.name,
        parameters=manifest.shape.parameter_count(),
        objective=manifest.objective,
        key=OBJECTIVE_KEY,
        warning=warning if block > 1 else "",
        framing=_framing(manifest.objective),
        rule=inspect.getsource(visible_length),
        block=block,
    )


def _framing(objective: Objective) -> str:
    """Show how a prompt must be written, where the objective adds tokens to it."""
    text, names = -1, {index: name for name, index in objective.special_ids.items()}
    if (framed := objective.prompt([text])) == [text]:
        return ""
    spelt = " ".join("TEXT" if index == text else names.get(index, "END") for index in framed)
    return f"\nTo continue a text, write the prompt as `{spelt}`, where END is the end token."
