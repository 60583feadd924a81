"""The README of an exported model."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

import yaml

from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.origin import Origin
from megatron_ext.convert.base import Converter
from megatron_ext.masks import visible_length
from megatron_ext.objectives.base import Objective
from megatron_ext.util.extras import require

OBJECTIVE_KEY = "sagpt_objective"  # in config.json
CARD = """# A semi-autoregressive GPT

{parameters:,} parameters, trained with megatron-ext. Objective: {objective}.
`config.json` records it as `{key}`.

{history}

{generation}{framing}

## Scoring

A plain forward pass is causal, so it never shows a token its label. To score a text after a prefix,
give the model the mask below. It must be a float tensor: a boolean one is misread without an error.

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
AS_USUAL = "It reads a prompt causally, so transformers and any server run it as it was trained."
CUSTOM = """## Generation

Load it with `trust_remote_code=True`. `generate` and `pipeline` then run the code in
`custom_generate`, and give the text that megatron-ext gives. That needs transformers 4.56 or later.
vLLM needs the plugin `sagpt-vllm`. Anywhere else it is an ordinary model that reads causally."""
WITH_PREFIX = """

This model was trained to read a prompt in both directions, so a causal reader gives other text, and
often worse. `sagpt export` and `sagpt eval` measure by how much. To train a model that is good both
ways, give half of the samples no prefix with `--causal-fraction 0.5`. For a model that only such
servers will run, train with `--prefix-length none`."""
WITH_BLOCKS = "\n\nThis model predicts a block at a time, so any other reader gives nonsense."
WITH_DRAFTS = """

The same folder has a drafter, with which `generate` writes several tokens a pass and the same text.
It is used for one prompt at a time on a GPU, unless `generate(..., drafts=)` says otherwise."""


def model_card(
    manifest: Manifest, converter: Converter, generation: dict[str, Any] | None, origin: Origin
) -> str:
    """Fill in the family's own card, or else the one for a semi-autoregressive GPT."""
    block = manifest.objective.block_size
    header = {
        "library_name": "transformers",
        "pipeline_tag": None if converter.card else "text-generation",
        "tags": [converter.name, "megatron-ext"],
        "base_model": origin.name if "/" in (origin.name or "") else None,  # a name on the Hub
        "license": origin.license,
    }
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items() if value)
    return f"---\n{lines}---\n\n" + (converter.card or CARD).format(
        history=_history(manifest, origin),
        parameters=converter.shape.parameter_count(),
        objective=manifest.objective,
        key=OBJECTIVE_KEY,
        generation=_generation(generation) if generation else AS_USUAL,
        framing=_framing(manifest.objective),
        rule=inspect.getsource(visible_length),
        block=block,
    )


def read_license(card: Path) -> str | None:
    """Return the licence that a model card's header names, if it has a readable one."""
    try:
        named = require("huggingface_hub", "hf").metadata_load(card)["license"]
    except (ValueError, KeyError, TypeError, yaml.YAMLError):
        return None
    return ", ".join(map(str, named)) if isinstance(named, list) else named and str(named)


def _history(manifest: Manifest, origin: Origin) -> str:
    """List the base model, its licence, the data and the step. Paths are cut to their names."""
    training, facts = manifest.training, {}
    base = origin.name or (
        training and training.lineage.origin and Path(training.lineage.origin).name
    )
    facts["Base model"] = _as_code(base) if base else "not recorded" if origin.family else "none"
    if origin.family:
        facts["Its licence"] = _as_code(origin.license) if origin.license else "not recorded"
    if training:
        tokens = training.consumed_samples * training.data_order["seq_length"]
        names = ", ".join(map(_as_code, training.corpus_names)) or "not recorded"
        facts |= {"Data": names, "Step": f"{manifest.step:,}, after {tokens:,} tokens"}
    return "\n".join(f"- {name}: {text}" for name, text in facts.items())


def _as_code(name: str) -> str:
    return "`" + " ".join(name.replace("`", "'").split()) + "`"


def _generation(settings: dict[str, Any]) -> str:
    parts = {
        WITH_PREFIX: settings["longest_prefix"] > settings["block_size"],
        WITH_BLOCKS: settings["block_size"] > 1,
        WITH_DRAFTS: settings["draft_tokens"],
    }
    return CUSTOM + "".join(text for text, applies in parts.items() if applies)


def _framing(objective: Objective) -> str:
    """Show how a prompt must be written, where the objective adds tokens to it."""
    text, names = -1, {index: name for name, index in objective.special_ids.items()}
    if (framed := objective.prompt([text])) == [text] or not names:
        return ""
    spelt = " ".join("TEXT" if index == text else names.get(index, "END") for index in framed)
    return f"\n\nOther readers need a prompt written as `{spelt}`, where END is the end token."
