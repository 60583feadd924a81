"""A tokenizer with one token for each byte, so that a test can read a corpus as text."""

import json

import tokenizers

STOP, TURN, OVER, START = SPECIAL = ("<stop>", "<turn>", "<over>", "<start>")  # ids 256 to 259
VOCAB_SIZE = 260


def write_byte_tokenizer(folder, template=None, frame=None):
    """Write it. `frame` is a rule such as `<start> $A` for the tokens around a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(list(SPECIAL))
    if frame:
        ids = [(name, made.token_to_id(name)) for name in SPECIAL]
        made.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=ids)
    folder.mkdir(parents=True, exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": STOP}
    settings |= {"chat_template": template} if template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
