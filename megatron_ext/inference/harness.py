"""A model for lm-evaluation-harness that reads the context as the prefix. Needs the `eval` extra.

python -m megatron_ext.inference.harness --model sagpt --model_args path=RUN --tasks ...
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from megatron_ext.inference import generate
from megatron_ext.inference.stages import pipeline_forward
from megatron_ext.models import load_model, load_tokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

__all__ = ["SemiAutoregressiveLM"]

Base: Any = require("lm_eval.api.model", "eval").LM


@require("lm_eval.api.registry", "eval").register_model("sagpt")
class SemiAutoregressiveLM(Base):
    """An lm-eval model that runs one request at a time. `options` are those of `load_model`."""

    def __init__(
        self, path: str, batch_size: Any = 1, max_batch_size: Any = None, **options: Any
    ) -> None:
        super().__init__()
        if str(options.get("device")) == "cuda:0":  # the harness's default, even with no GPU
            del options["device"]
        self.model, self.tokenizer = load_model(path, **options), load_tokenizer(path)
        self._block, self._length = self.model.objective.block_size, self.model.max_sequence_length

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [self._score(*self._encode_pair(*request.args)) for request in requests]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Score each text half a context at a time, with the half before it as the prefix."""
        stride = self._length // 2
        texts = (self.tokenizer.encode(request.args[0]) for request in requests)
        return [
            sum(
                self._score(ids[max(0, n - stride) : n], ids[n : n + stride])[0]
                for n in range(0, len(ids), stride)
            )
            for ids in texts
        ]

    def generate_until(self, requests: list[Any]) -> list[str]:
        return [self._continue(*request.args) for request in requests]

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Tokenize a context and its answer. A space that ends the context goes to the answer."""
        prompt = self.tokenizer.encode(context.rstrip())
        whole = self.tokenizer.encode(context + continuation)
        if whole[: len(prompt)] == prompt:
            return prompt, whole[len(prompt) :]
        return prompt, self.tokenizer.encode(context[len(context.rstrip()) :] + continuation)

    @torch.no_grad()
    def _score(self, context: list[int], answer: list[int]) -> tuple[float, bool]:
        """Return the answer's log-likelihood and whether it is greedy. A long context is cut."""
        room = self._length + 1 - len(answer)
        if room < self._block:
            raise UsageError(f"an answer of {len(answer)} tokens does not fit the model's context")
        if not answer:
            return 0.0, True
        context = ([self.tokenizer.eod_id] * (self._block - len(context)) + context)[-room:]
        objective = replace(self.model.objective, eod_id=None)  # a request is one document
        prefix = objective.prompt_prefix(len(context))
        batch = objective.batch(torch.tensor([context + answer]), [prefix])
        positions = len(answer) + self._block - 1
        logits = pipeline_forward(
            self.model, batch.tokens, batch.position_ids, batch.spans, last_positions=positions
        )[0, : len(answer)]
        wanted = torch.tensor(answer, device=logits.device)
        loss = torch.nn.functional.cross_entropy(logits, wanted, reduction="sum")
        return -float(loss), torch.equal(logits.argmax(-1), wanted)

    def _continue(self, context: str, settings: dict[str, Any]) -> str:
        most = min(settings.get("max_gen_toks", 256), self._length // 2)
        prompt = self.tokenizer.encode(context)[most - self._length :]
        names = ("temperature", "top_k", "top_p") if settings.get("do_sample") else ()
        sampling = {name: settings[name] for name in names if name in settings}
        sampling["vocab_size"] = self.tokenizer.vocab_size
        (new,) = generate(self.model, [prompt], max_new_tokens=most, **sampling)
        text = self.tokenizer.decode(prompt + new)[len(self.tokenizer.decode(prompt)) :]
        stops = settings.get("until") or []
        for stop in filter(None, [stops] if isinstance(stops, str) else stops):
            text = text.partition(stop)[0]
        return text


if __name__ == "__main__":
    require("lm_eval.__main__", "eval").cli_evaluate()
