"""Open and train SentencePiece tokenizers."""

from __future__ import annotations

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import sentencepiece

from megatron_ext.tokenizers.base import Tokenizer
from megatron_ext.util.errors import UsageError

SENTENCEPIECE_FILE = "tokenizer.model"
SPACE_MARK = "\u2581"
# No text encodes to this control token. It tells the models trained here from all others.
SIGNATURE = "<megatron-ext>"

_FIXED_ENTRIES = 260  # the 256 bytes, <unk>, <s>, </s> and the signature
_VOCABULARY_SIZES = range(300, 10_000_001)
_PART_CHARACTERS = 4096
_CONTROL_TYPE = b"\x18\x03"  # field 3 of a vocabulary's entry, set to CONTROL
_WORD_END = re.compile("[^ ] ")


class SentencePieceTokenizer(Tokenizer):
    """Wraps a SentencePiece model.

    With a model from `train_tokenizer`, `decode` gives back the exact text. Any other model
    encodes as SentencePiece does, with that model's own normalisation.
    """

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor()
        processor.load_from_serialized_proto(model)
        self.vocab_size = processor.vocab_size()
        self.eod_id = processor.eos_id()
        self.trained_here = processor.is_control(processor.piece_to_id(SIGNATURE))
        mark = [processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        self._mark = np.array(mark, np.int32)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if not self.trained_here:
            return self._processor.encode_as_numpy(list(texts), num_threads=1)
        cuts = [_cut(text) for text in texts]
        parts = [part for cut in cuts for part in cut]
        # SentencePiece would read its own space mark as a space, so spell it out in bytes.
        encoded = self._processor.encode_as_numpy(parts, num_threads=1)
        ids = (self._mark if p == SPACE_MARK else e for p, e in zip(parts, encoded, strict=True))
        return [
            next(ids) if len(cut) == 1 else np.concatenate(list(itertools.islice(ids, len(cut))))
            for cut in cuts
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(token) for token in ids])

    def pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(self.vocab_size)))

    def special_ids(self) -> dict[str, int]:
        controls = filter(self._processor.is_control, range(self.vocab_size))
        return {self._processor.id_to_piece(index): index for index in controls}

    def extended(self, names: Sequence[str]) -> Tokenizer:
        # Appending to a protocol buffer appends to its lists. An entry is its text and its type.
        entries = (_first_field(_first_field(name.encode()) + _CONTROL_TYPE) for name in names)
        return SentencePieceTokenizer(self.model + b"".join(entries))

    def save(self, folder: Path) -> None:
        (folder / SENTENCEPIECE_FILE).write_bytes(self.model)


def _first_field(content: bytes) -> bytes:
    """Serialise field 1 of a protocol buffer: its tag, its size in base 128, and `content`."""
    head, size = bytearray(b"\x0a"), len(content)
    while size >= 128:
        size, low = divmod(size, 128)
        head.append(128 + low)
    return bytes([*head, size]) + content


def open_sentencepiece(file: Path) -> SentencePieceTokenizer:
    try:
        tokenizer = SentencePieceTokenizer(file.read_bytes())
    except (RuntimeError, ValueError):
        raise UsageError(f"{file} is not a SentencePiece model") from None
    if tokenizer.eod_id < 0:
        raise UsageError(f"{file} has no end-of-sequence token to end documents with")
    return tokenizer


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> SentencePieceTokenizer:
    """Train a lossless byte-pair tokenizer of at most `vocab_size` entries."""
    check_vocab_size(vocab_size)
    sentences = _sentences(texts, alphabet_size=(vocab_size - _FIXED_ENTRIES) * 3 // 4)
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            control_symbols=[SIGNATURE],
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=4 * _PART_CHARACTERS,
            num_threads=4,  # stored in the model, whose bytes must not depend on the machine
            minloglevel=2,
        )
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2] or str(error)
        raise UsageError(f"cannot train a tokenizer of {vocab_size} entries: {reason}") from None
    return SentencePieceTokenizer(model.getvalue())


def check_vocab_size(vocab_size: int) -> None:
    if vocab_size not in _VOCABULARY_SIZES:
        raise UsageError(
            f"the vocabulary size must be from {_VOCABULARY_SIZES[0]} (each byte needs an entry) "
            f"to {_VOCABULARY_SIZES[-1]:,}, not {vocab_size}"
        )


def short_parts(text: str) -> Iterator[str]:
    """Cut text into parts that the trainer accepts. It silently drops a longer one."""
    return (text[at : at + _PART_CHARACTERS] for at in range(0, len(text), _PART_CHARACTERS))


def _sentences(texts: Iterable[str], alphabet_size: int) -> list[str]:
    """Make the trainer's input, without the rarest characters: too large an alphabet fails."""
    parts = [part for text in texts for part in short_parts(text)]
    if len(set[str]().union(*parts)) > alphabet_size:
        counts = Counter(itertools.chain.from_iterable(parts))
        common = "".join(character for character, _ in counts.most_common(alphabet_size))
        runs = re.compile(f"[{re.escape(common)}]+")
        parts = [run for part in parts for run in runs.findall(part)]
    return [*parts, " "]  # the trainer also fails if it finds no character that it can use


def _cut(text: str) -> list[str]:
    """Split off each space mark, and cut long text into parts, which encode three times as fast.

    No token reaches from a word into the space after it, so a cut there changes no id.
    """
    if SPACE_MARK in text:
        return [part for run in text.split(SPACE_MARK) for part in (*_cut(run), SPACE_MARK)][:-1]
    parts, start = [], 0
    while word_end := _WORD_END.search(text, start + _PART_CHARACTERS):
        parts.append(text[start : word_end.start() + 1])
        start = word_end.start() + 1
    return [*parts, text[start:]]
