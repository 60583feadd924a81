"""One small tokenizer of each kind that people bring, with its own library's way to encode."""

import json
import random

import sentencepiece
import tokenizers

SENTENCE = "the answer is a cat dog runs over under green house river and then we stop 42 é <x> 10"
WORDS = SENTENCE.split()
LINES = [" ".join(random.Random(seed).choices(WORDS, k=12)) for seed in range(200)]
TEMPLATE = "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}"


def write_sentencepiece(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_prefix=folder / "tokenizer",
        **{"vocab_size": 330, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1},
        **options,
    )
    return folder / "tokenizer.model"


def write_byte_pairs(folder):
    """Write `vocab.json` and `merges.txt`, with the end token first, not last as in GPT-2."""
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(LINES, 300, special_tokens=["<|endoftext|>"], show_progress=False)
    library.save_model(str(folder))
    return library


def write_llama(folder):
    """Write a folder whose SentencePiece model lacks its added tokens and its end token."""
    import transformers

    write_sentencepiece(folder, model_type="bpe", byte_fallback=True)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(
        folder, add_bos_token=True, model_max_length=77, truncation_side="left"
    )
    tokenizer.add_tokens(["<fim>"])
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "pad_token": "<pad>"})
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    tokenizer.save_pretrained(folder)
    return folder


def write_gpt2(folder):
    """Write a folder as transformers 4 did, with its settings spread over three files."""
    write_byte_pairs(folder)
    files = {
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        "special_tokens_map.json": {"additional_special_tokens": ["<tool>"]},
        "added_tokens.json": {"<tool>": 300},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
