import io

import pytest
import sentencepiece
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_ext.tokenizers import has_tokenizer, read_tokenizer
from megatron_ext.tokenizers.sentence_piece import SIGNATURE, train_tokenizer
from megatron_ext.util.errors import UsageError

TEXTS = [f"The quick  brown fox {n},\n    jumps\tover the lazy dog </s> ▁x." for n in range(50)]
AWKWARD = ["▁", " ", "  ", "\n", "\r\n", "\t", "\0", "\ufeff", "\ufffd", "▅", " ⁇ ", "e\u0301"]
AWKWARD += ["</s>", "<s>", "<unk>", "<0x41>", SIGNATURE, "👩\u200d🎨", "日本語", "the", " fox"]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=5)).map("".join)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(TEXTS, 400)


def write_foreign_model(file, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    file.write_bytes(model.getvalue())
    return file


@seeded
@given(st.lists(texts, max_size=4))
@example(["", "▁", " ▁ ▁▁", "a " * 5000 + "▁" + " b" * 5000])
def test_decoding_gives_back_the_text_and_no_id_is_special(tokenizer, batch):
    encoded = [ids.tolist() for ids in tokenizer.encode_batch(batch)]
    assert encoded == [tokenizer.encode(text) for text in batch]
    assert [tokenizer.decode(ids) for ids in encoded] == batch
    assert all(token > 3 for ids in encoded for token in ids)


@settings(seeded, max_examples=40)
@given(texts)
def test_cutting_a_long_text_changes_no_id(tokenizer, text):
    unit = (text + TEXTS[0]).replace("▁", "  ")
    long = unit * (20_000 // len(unit))
    stock = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model)
    assert tokenizer.encode(long) == stock.encode(long)


@pytest.mark.parametrize("dummy_prefix", [True, False])
def test_a_foreign_model_encodes_as_sentencepiece_does(tmp_path, dummy_prefix):
    file = write_foreign_model(
        tmp_path / "other.model", byte_fallback=True, add_dummy_prefix=dummy_prefix
    )
    text = " a▁fox  ▁ jumps" * 1000
    stock = sentencepiece.SentencePieceProcessor(model_file=str(file))
    assert read_tokenizer(file).encode(text) == stock.encode(text)


def test_a_saved_tokenizer_is_still_exact(tokenizer, tmp_path):
    assert not has_tokenizer(tmp_path)
    tokenizer.save(tmp_path)
    assert has_tokenizer(tmp_path)
    loaded = read_tokenizer(tmp_path)
    assert (loaded.vocab_size, loaded.eod_id) == (tokenizer.vocab_size, tokenizer.eod_id)
    assert loaded.decode(loaded.encode(" a▁b")) == " a▁b"


def test_training_learns_from_one_long_document():
    assert len(train_tokenizer(["zebra " * 20_000], 300).encode(" zebra")) == 1


@pytest.mark.parametrize("text", ["\0", "▅", "".join(map(chr, range(0x4E00, 0x5E00)))], ids=len)
def test_training_copes_with_no_alphabet_and_with_too_large_a_one(text):
    tokenizer = train_tokenizer([text], 300)
    assert tokenizer.vocab_size <= 300
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("written", "given_path", "message"),
    [
        ("a.model", "a.model", "not a SentencePiece model"),
        ("a.model", "b.model", "there is no tokenizer"),
        ("tokenizer.json", "tokenizer.json", "as a Hugging Face tokenizer"),
        ("tokenizer.json", ".", "as a Hugging Face tokenizer"),
    ],
)
@pytest.mark.parametrize("content", ["", "{}"])
def test_other_files_are_refused_by_name(tmp_path, written, given_path, message, content):
    (tmp_path / written).write_text(content)
    with pytest.raises(UsageError, match=message):
        read_tokenizer(tmp_path / given_path)


def test_a_model_without_an_end_token_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no end-of-sequence token"):
        read_tokenizer(write_foreign_model(tmp_path / "other.model", eos_id=-1))
