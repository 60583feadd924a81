"""Adapt a model to lm-evaluation-harness, with the context as the prefix. Needs the `eval` extra.

python -m megatron_ext.inference.harness --model sagpt --model_args path=RUN --tasks ...

Text becomes tokens, and tokens text, as in the harness's own `hf` model on an export.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.inference.decoding import PromptState
from megatron_ext.inference.generation import continue_prompts
from megatron_ext.inference.sampling import Sampler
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
_PENALTIES = {  # each with its processor in transformers, and the value at which it is off
    "repetition_penalty": ("RepetitionPenaltyLogitsProcessor", 1),
    "no_repeat_ngram_size": ("NoRepeatNGramLogitsProcessor", 0),
}
_SETTINGS = ("until", "max_gen_toks", "max_length", "do_sample", *_SAMPLING, *_PENALTIES)
# These would change transformers' text, unless they have these values.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}
# The `hf` model's arguments that say how it loads or computes, and change no result.
_WITHOUT_EFFECT = (
    "trust_remote_code", "use_fast_tokenizer", "logits_cache", "attn_implementation", "backend",
    "softmax_dtype", "truncation", "low_cpu_mem_usage",
)  # fmt: skip


@require("lm_eval.api.registry", "eval").register_model("sagpt")
class SemiAutoregressiveLM(Base):
    """Presents a trained model to lm-eval, with the usual arguments of its `hf` model.

    Other `options` are those of `load_model`. Under torchrun, the replicas share a task.
    """

    def __init__(
        self,
        path: str | None = None,
        batch_size: Any = 1,
        max_batch_size: Any = None,
        *,
        pretrained: str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        drafts: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not (path := path or pretrained):
            raise UsageError("name the model with --model_args pretrained=RUN")
        self.batch_size = _batch_size(batch_size, max_batch_size)
        self.model, self.tokenizer = load_model(path, **_loading(options)), load_tokenizer(path)
        self._replicas, self._device = self.model.pg_collection.dp, self.model.device
        self._rank, self._world_size = self._replicas.rank(), self._replicas.size()
        self.max_length, self._name = self.model.max_sequence_length, str(Path(path).resolve())
        if max_length and max_length > self.max_length:
            raise UsageError(f"max_length={max_length} exceeds the model's {self.max_length}")
        self.max_length = self.model.max_sequence_length = max_length or self.max_length
        if self.model.shape.decoder_start_token_id is not None:  # T5 encodes an answer by itself
            self.backend = "seq2seq"
        self._text = to_transformers(self.tokenizer)
        self._adds_special_tokens = add_bos_token is not False
        if add_bos_token and self._text.bos_token:
            self._text.add_bos_token = True
        if isinstance(think_end_token, int):
            think_end_token = self._text.decode(think_end_token)
        self._prefix_id, self._think_end, self._drafts = prefix_token_id, think_end_token, drafts
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_options = (chat_template_args or {}) | thinking

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack(self._from_replicas(tensor.cpu()))

    def gather_object(self, obj: Any, dst: int = 0) -> list[Any] | None:
        found = self._from_replicas(obj)
        return found if self.rank == dst else None

    def barrier(self) -> None:
        self._from_replicas(None)

    def _from_replicas(self, value: Any) -> list[Any]:
        values = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._replicas)
        return values

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eod_id

    @property
    def prefix_token_id(self) -> int:
        if self._prefix_id is not None:
            return self._prefix_id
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
            **self._template_options,
        )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([QuestionAndAnswer(context, answer) for _, context, answer in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [self._windows(self.tok_encode(request.args[0])) for request in requests]
        scores = iter(self._score([window for windows in texts for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        def continue_batch(batch: Sequence[tuple[str, dict[str, Any]]]) -> list[str]:
            settings = _read_settings(batch[0][1], self.model.origin)
            return self._continue([context for context, _ in batch], settings)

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

        def has_stopped(ids: list[int]) -> bool:
            text = self._text.decode(ids)
            if self._think_end:  # a stop sequence inside the reasoning does not count
                text = text.partition(self._think_end)[2]
            return any(map(text.__contains__, stops))

        sampler = Sampler(**_sampling(settings), vocab_size=self.tokenizer.vocab_size)
        adjust = self._penalties(settings)
        how = {"until": has_stopped, "adjust": adjust, "drafts": False if adjust else self._drafts}
        rows = continue_prompts(self.model, prompts, max(0, *limits), sampler, **how)
        answers = [row.continuation[: max(0, n)] for row, n in zip(rows, limits, strict=True)]
        if (end := self.tokenizer.special_ids().get(self._think_end or "")) is not None:
            answers = [x[len(x) - x[::-1].index(end) :] if end in x else x for x in answers]
        texts = self._text.batch_decode(answers, skip_special_tokens=True)
        return [model_utils.postprocess_generated_text(x, stops, self._think_end) for x in texts]

    def _penalties(self, settings: dict[str, Any]) -> Any:
        """Return what applies transformers' own processors to a row's logits, if any is on."""
        transformers, start = require("transformers", "hf"), self.model.shape.decoder_start_token_id
        asked = [x for x, (_, off) in _PENALTIES.items() if settings.get(x) not in (None, off)]
        if asked and self.model.objective.block_size > 1:
            raise UsageError(f"{asked[0]} cannot be used with a model that writes blocks")
        processors = transformers.LogitsProcessorList(
            getattr(transformers, _PENALTIES[name][0])(settings[name]) for name in asked
        )

        def adjust(row: PromptState, logits: torch.Tensor) -> torch.Tensor:
            seen = row.tokens if start is None else [start, *row.continuation]
            return processors(torch.tensor([seen], device=logits.device), logits)

        return adjust if asked else None


def _loading(options: dict[str, Any]) -> dict[str, Any]:
    """Translate the harness's arguments into those of `load_model`."""
    usual = {"device": "cuda:0", "revision": "main", "parallelize": False, "dtype": "auto"}
    if options.get("device") == "cuda":  # under torchrun, each rank has its own
        usual["device"] = "cuda"
    options = {
        name: value
        for name, value in options.items()
        if name not in _WITHOUT_EFFECT and not (name in usual and str(value) == str(usual[name]))
    }
    if dtype := options.pop("dtype", None):
        options["params_dtype"] = getattr(torch, str(dtype).removeprefix("torch."), None)
        if options["params_dtype"] not in (torch.float32, torch.float16, torch.bfloat16):
            raise UsageError(f"dtype must be float32, float16 or bfloat16, not {dtype}")
    return options


def _batch_size(size: Any, most: Any) -> int:
    if str(size).startswith("auto"):
        return min(AUTO_BATCH_SIZE, int(most or AUTO_BATCH_SIZE))
    if not str(size).isdecimal() or int(size) < 1:
        raise UsageError(f"--batch_size must be auto or a positive integer, not {size}")
    return int(size)


def _read_settings(given: dict[str, Any], origin: Any) -> dict[str, Any]:
    """Read a task's generation settings over the model's own, and refuse those with no effect."""
    stored = (origin and origin.generation_config) or {}
    settings = {x: stored[x] for x in (*_SAMPLING, *_PENALTIES, *_UNSUPPORTED) if x in stored}
    settings |= model_utils.normalize_gen_kwargs(given)
    for name, value in settings.items():
        is_idle = name in ("min_p", "top_h", "typical_p") and not settings["do_sample"]
        if (
            name not in _SETTINGS
            and value not in (None, [], _UNSUPPORTED.get(name))
            and not is_idle
        ):
            whose = "" if name in given else f" of the model's (--gen_kwargs {name}=None drops it)"
            raise UsageError(
                f"the generation setting {name}={value}{whose} is not supported: "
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
