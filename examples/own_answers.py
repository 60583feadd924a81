"""Have a chat model answer questions, so that a drafter can learn from the model's own text.

Usage: python examples/own_answers.py MODEL QUESTIONS.txt CHATS.jsonl

QUESTIONS.txt has a question on each line. `sagpt prepare` reads CHATS.jsonl as it is.
"""

import itertools
import json
import sys
from pathlib import Path

from megatron_ext.inference import generate
from megatron_ext.models import load_model, load_tokenizer
from megatron_ext.tokenizers.chat import ChatTemplate

BATCH_SIZE, MAX_NEW_TOKENS = 64, 96


def main(folder: Path, questions: Path, output: Path) -> None:
    model, tokenizer = load_model(folder, bf16=True), load_tokenizer(folder)
    template = ChatTemplate(tokenizer)
    with output.open("w") as file:
        for batch in itertools.batched(questions.read_text().splitlines(), BATCH_SIZE):
            chats = [[{"role": "user", "content": question}] for question in batch]
            prompts = [template.prompt(chat) for chat in chats]
            answers = generate(model, prompts, max_new_tokens=MAX_NEW_TOKENS)
            for chat, ids in zip(chats, answers, strict=True):
                answer = {"role": "assistant", "content": tokenizer.decode(ids)}
                print(json.dumps({"messages": [*chat, answer]}), file=file, flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
