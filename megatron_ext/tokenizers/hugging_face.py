"""Put Hugging Face's tokenizers behind our interface. Needs the `hf` extra."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.tokenizers.base import PROBES, Frame, Tokenizer
from megatron_ext.tokenizers.conversion import rebuild
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

HUGGING_FACE_FILES = (MODEL_FILE, SETTINGS_FILE) = ("tokenizer.json", "tokenizer_config.json")
# This class takes tokenizer.json as it is. A model's own class keeps only the vocabulary and
# merges.
PLAIN_CLASS = "PreTrainedTokenizerFast"
# A class's defaults for these are not saved with it.
CLASS_SETTINGS = ("padding_side", "truncation_side", "model_input_names")
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]")
_PLACE_SETTINGS = ("auto_map", "is_local", "local_files_only", "name_or_path", "_commit_hash")


class HuggingFaceTokenizer(Tokenizer):
    """Wraps the content of a `tokenizer.json`, with transformers' settings for it."""

    def __init__(self, model: bytes, settings: Mapping[str, Any]) -> None:
        self.model = model
        self._backend = backend = require("tokenizers", "hf").Tokenizer.from_buffer(model)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # text that spells a special token stays text
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self._eos_token = settings.get("eos_token") or self._usual_end_token()
        self.eod_id = backend.token_to_id(self._eos_token)
        if self.eod_id is None:
            raise ValueError(f"its end-of-sequence token {self._eos_token} is not in it")
        self.settings = {"tokenizer_class": PLAIN_CLASS, **settings, "eos_token": self._eos_token}

    def _usual_end_token(self) -> str:
        for token in _END_TOKENS:
            if self._backend.token_to_id(token) is not None:
                return token
        raise ValueError(
            "it has no end-of-sequence token to end documents with: save it as "
            f'{MODEL_FILE}, beside a {SETTINGS_FILE} that holds {{"eos_token": "TOKEN"}}'
        )

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self._without_end_tokens(t, e.ids) for t, e in zip(texts, encoded, strict=True)]

    def frame(self) -> Frame:
        encoded = self._backend.encode(PROBES[0], add_special_tokens=True)
        own = [at for at, text in enumerate(encoded.sequence_ids) if text is not None]
        return [encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]] if own else [[], []]

    def _without_end_tokens(self, text: str, ids: list[int]) -> np.ndarray:
        """Encode text that spells the end token in parts, if the vocabulary took it for one."""
        if self.eod_id in ids and len(self._eos_token) > 1:
            ids, parts = [], text.split(self._eos_token)
            for index, part in enumerate(parts):
                # Each spelling of the end token is cut after its first character.
                if index > 0:
                    part = self._eos_token[1:] + part
                if index < len(parts) - 1:
                    part += self._eos_token[0]
                ids += self._backend.encode(part, add_special_tokens=False).ids
        return np.array(ids, np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in ids])

    def pieces(self) -> list[str]:
        return [self._backend.id_to_token(index) or "" for index in range(self.vocab_size)]

    def special_ids(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    def extended(self, names: Sequence[str]) -> Tokenizer:
        backend = require("tokenizers", "hf").Tokenizer.from_buffer(self.model)
        backend.add_special_tokens(list(names))
        return HuggingFaceTokenizer(backend.to_str().encode(), self.settings)

    def save(self, folder: Path) -> None:
        (folder / MODEL_FILE).write_bytes(self.model)
        (folder / SETTINGS_FILE).write_text(json.dumps(self.settings))


def convert(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """Convert a tokenizer of any kind to Hugging Face's format."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    return HuggingFaceTokenizer(*rebuild(tokenizer))


def open_saved(folder: Path) -> HuggingFaceTokenizer:
    """Open what `save` wrote. transformers has no say, so no upgrade of it can change an id."""
    with _opening(folder):
        settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        return HuggingFaceTokenizer((folder / MODEL_FILE).read_bytes(), settings)


def open_pretrained(source: Path) -> HuggingFaceTokenizer:
    """Open a folder or a name on the Hub as `AutoTokenizer` does. No repository's code is run."""
    with _opening(source):
        loaded = auto_tokenizer(source)
        if not loaded.is_fast:
            raise ValueError(f"{type(loaded).__name__} is not built on the tokenizers library")
        model = loaded.backend_tokenizer.to_str().encode()
        file = source / MODEL_FILE
        if file.is_file() and pipeline(file.read_bytes()) == pipeline(model):
            model = file.read_bytes()  # a corpus's fingerprint covers these bytes
        return HuggingFaceTokenizer(model, _all_settings(loaded, source))


def open_json(file: Path) -> HuggingFaceTokenizer:
    """Open one file as the tokenizers library does. A `tokenizer.json` keeps its settings."""
    with _opening(file):
        settings = {}
        if file.name == MODEL_FILE and file.with_name(SETTINGS_FILE).is_file():
            settings = _all_settings(auto_tokenizer(file.parent), file.parent)
        return HuggingFaceTokenizer(file.read_text("utf-8-sig").encode(), settings)


def open_byte_pairs(vocabulary: Path, merges: Path) -> HuggingFaceTokenizer:
    """Open a vocabulary and its merges in GPT-2's format."""
    library = require("tokenizers", "hf")
    with _opening(f"{vocabulary} and {merges}"):
        lines = merges.read_text("utf-8-sig").split("\n")
        pairs = [tuple(line.split()) for line in lines if not line.startswith("#version")]
        ids = json.loads(vocabulary.read_bytes())
        if not (isinstance(ids, dict) and all(isinstance(index, int) for index in ids.values())):
            raise ValueError("the vocabulary must map each token to an integer id")
        if not any(pairs) or any(len(pair) not in (0, 2) for pair in pairs):
            raise ValueError("the merges must be two tokens a line")
        if missing := next((pair for pair in pairs if pair and "".join(pair) not in ids), None):
            raise ValueError(f"the vocabulary lacks the merge of {' and '.join(missing)}")
        backend = library.Tokenizer(library.models.BPE(ids, list(filter(None, pairs))))
        backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = library.decoders.ByteLevel()
        backend.add_special_tokens([token for token in _END_TOKENS if token in ids][:1])
        return HuggingFaceTokenizer(backend.to_str().encode(), {})


def auto_tokenizer(source: Path) -> Any:
    loader = require("transformers", "hf").AutoTokenizer
    return loader.from_pretrained(str(source), trust_remote_code=False)


def pipeline(model: bytes) -> dict[str, Any]:
    """Parse a `tokenizer.json` into a form in which files that act alike are equal."""
    backend = require("tokenizers", "hf").Tokenizer.from_buffer(model)
    parsed = json.loads(backend.to_str())
    parsed["model"] = {key: value or None for key, value in parsed["model"].items()}
    if not (backend.post_processor and backend.post_processor.num_special_tokens_to_add(False)):
        parsed["post_processor"] = None
    return parsed


def _all_settings(loaded: Any, source: Path) -> dict[str, Any]:
    """Gather the settings that transformers spreads over several files and the class."""
    read = require("transformers.models.auto.tokenization_auto", "hf").get_tokenizer_config
    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder, save_jinja_files=False)
        saved = read(folder)
    settings = {key: value for key, value in read(str(source)).items() if key.startswith("add_")}
    settings |= saved | {name: getattr(loaded, name) for name in CLASS_SETTINGS}
    if type(loaded).__name__ == "TokenizersBackend":  # a name that transformers 4 lacks
        settings["tokenizer_class"] = PLAIN_CLASS
    return {key: value for key, value in settings.items() if key not in _PLACE_SETTINGS}


@contextmanager
def _opening(source: str | Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # both libraries raise all kinds
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot open {source} as a Hugging Face tokenizer: {reason}") from None
