"""Adapt a model to lm-evaluation-harness, with the context as the prefix. Needs the `eval` extra.

python -m megatron_ext.inference.harness --model sagpt --model_args path=RUN --tasks ...

Text becomes tokens, and tokens text, as in the harness's own `hf` model on an export.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from megatron_ext.inference import generate
from megatron_ext.inference.scoring import QuestionAndAnswer, cut_prompt, score_answers
from megatron_ext.models import load_model, load_tokenizer
from megatron_ext.tokenizers.exporting import to_transformers
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

__all__ = ["SemiAutoregressiveLM"]

Base: Any = require("lm_eval.api.model", "eval").TemplateLM
model_utils: Any = require("lm_eval.models.utils", "eval")
harness_utils: Any = require("lm_eval.utils", "eval")

AUTO_BATCH_SIZE = 8
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # with transformers' defaults
_UNSUPPORTED = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "min_new_tokens": 0}
_SETTINGS = ("until", "max_gen_toks", "max_length", "do_sample", *_SAMPLING)


@require("lm_eval.api.registry", "eval").register_model("sagpt")
class SemiAutoregressiveLM(Base):
    """Presents a trained model to lm-eval.

    `options` are those of `load_model`, and the harness's `add_bos_token`.
    """

    def __init__(
        self, path: str, batch_size: Any = 1, max_batch_size: Any = None, **options: Any
    ) -> None:
        super().__init__()
        self.batch_size = _batch_size(batch_size, max_batch_size)
        if str(options.get("device")) == "cuda:0":  # the harness's default, even with no GPU
            del options["device"]
        add_bos_token = options.pop("add_bos_token", None)
        self.model, self.tokenizer = load_model(path, **options), load_tokenizer(path)
        self.max_length, self._name = self.model.max_sequence_length, str(Path(path).resolve())
        if self.model.shape.decoder_start_token_id is not None:  # T5 encodes an answer by itself
            self.backend = "seq2seq"
        self._text = to_transformers(self.tokenizer)
        self._adds_special_tokens = add_bos_token is not False
        if add_bos_token and self._text.bos_token:
            self._text.add_bos_token = True

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eod_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._text.bos_token is None else self._text.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            is_started = string.startswith(self._text.decode(self.prefix_token_id))
            add_special_tokens = self._adds_special_tokens and not is_started
        return self._text.encode(string, add_special_tokens=add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if chat_template and not self._text.chat_template:
            raise UsageError("this tokenizer has no chat template: drop --apply_chat_template")
        return self._text.get_chat_template() if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._text.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([QuestionAndAnswer(context, answer) for _, context, answer in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [self._windows(self.tok_encode(request.args[0])) for request in requests]
        scores = iter(self._score([window for windows in texts for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        def continue_batch(batch: Sequence[tuple[str, dict[str, Any]]]) -> list[str]:
            return self._continue([context for context, _ in batch], _read_settings(batch[0][1]))

        items = [request.args for request in requests]
        return self._in_batches(continue_batch, items, lambda item: len(item[0]), "gen_kwargs")

    def _windows(self, ids: list[int]) -> list[QuestionAndAnswer]:
        """Cut a text as the harness does, or for a prefix model into halves of a context."""
        if self.model.objective.prompt_prefix(self.max_length) == 1:
            windows = harness_utils.get_rolling_token_windows(
                ids, self.prefix_token_id, self.max_length, context_len=1
            )
            return [
                QuestionAndAnswer(*harness_utils.make_disjoint_window(window)) for window in windows
            ]
        half = self.max_length // 2
        return [
            QuestionAndAnswer(
                ids[max(0, at - half) : at] or [self.prefix_token_id], ids[at : at + half]
            )
            for at in range(0, len(ids), half)
        ]

    def _score(self, questions: list[QuestionAndAnswer]) -> list[tuple[float, bool]]:
        return self._in_batches(
            lambda batch: score_answers(self.model, batch, self.eot_token_id),
            questions,
            lambda question: len(question.context) + len(question.answer),
        )

    def _in_batches(
        self,
        run: Callable[[Sequence[Any]], Iterable[Any]],
        items: list[Any],
        length: Callable[[Any], int],
        group_by: str | None = None,
    ) -> list[Any]:
        """Run items of like length together, the longest first, and keep the results in order."""
        collator = model_utils.Collator(items, lambda item: -length(item), group_by=group_by)
        batches = collator.get_batched(self.batch_size) if items else ()
        return collator.get_original([result for batch in batches for result in run(batch)])

    def _continue(self, contexts: list[str], settings: dict[str, Any]) -> list[str]:
        most, stops = settings["max_gen_toks"], list(filter(None, settings["until"]))
        most = most if most < self.max_length else self.max_length // 2
        objective, room = self.model.objective, self.max_length - most
        prompts = [cut_prompt(objective, self.tok_encode(context), room) for context in contexts]
        limits = [settings.get("max_length", len(ids) + most) - len(ids) for ids in prompts]
        continuations = generate(
            self.model,
            prompts,
            max_new_tokens=max(0, *limits),
            vocab_size=self.tokenizer.vocab_size,
            until=lambda ids: any(map(self._text.decode(ids).__contains__, stops)),
            **_sampling(settings),
        )
        texts = (
            self._text.decode(ids[: max(0, limit)], skip_special_tokens=True)
            for ids, limit in zip(continuations, limits, strict=True)
        )
        return [model_utils.postprocess_generated_text(text, stops, None) for text in texts]


def _batch_size(size: Any, most: Any) -> int:
    if str(size).startswith("auto"):
        return min(AUTO_BATCH_SIZE, int(most or AUTO_BATCH_SIZE))
    if not str(size).isdecimal() or int(size) < 1:
        raise UsageError(f"--batch_size must be auto or a positive integer, not {size}")
    return int(size)


def _read_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Read a task's generation settings as the harness does, and refuse those with no effect."""
    settings = model_utils.normalize_gen_kwargs(given)
    for name, value in settings.items():
        if name not in _SETTINGS and value not in (None, _UNSUPPORTED.get(name)):
            raise UsageError(
                f"the generation setting {name}={value} is not supported: "
                f"use only {', '.join(_SETTINGS)}"
            )
    return settings


def _sampling(settings: dict[str, Any]) -> dict[str, Any]:
    if not settings["do_sample"]:
        return {}
    sampling = {name: settings.get(name, default) for name, default in _SAMPLING.items()}
    return sampling | {"top_k": sampling["top_k"] or None}  # in transformers, 0 turns it off


if __name__ == "__main__":
    require("lm_eval.__main__", "eval").cli_evaluate()
