"""Write the questions of the drafts experiment in docs/results.md, one on each line.

Usage: python scripts/draft_questions.py WORDNET_NOUNS PYTHON_FAQ_FOLDER OUTPUT_FOLDER

`train.txt` and `like-training.txt` put different nouns of Princeton's WordNet 3.0 into the same
sentences. `python-faq.txt` has the questions of Python's FAQ, which are unlike both.
"""

import random
import re
import sys
from pathlib import Path

SENTENCES = (
    "What is {}?",
    "Explain {} to a child.",
    "Write a short story about {}.",
    "Give me three facts about {}.",
    "Why does {} matter?",
    "Write an email to a friend about {}.",
    "How would I learn more about {}?",
    "What is the difference between {} and {}?",
    "What are the advantages and disadvantages of {}?",
    "Describe the history of {}.",
)
TRAINING, HELD_OUT = 1600, 32


def main(wordnet: Path, faq: Path, output: Path) -> None:
    draw = random.Random(0)
    lines = (line.split() for line in wordnet.read_text().splitlines() if line[0] != " ")
    nouns = sorted({fields[4] for fields in lines if re.fullmatch("[a-z]{4,9}", fields[4])})
    draw.shuffle(nouns)
    asked = [
        draw.choice(SENTENCES).format(nouns.pop(), nouns.pop()) for _ in range(TRAINING + HELD_OUT)
    ]
    text = "".join(path.read_text() for path in sorted(faq.glob("*.txt")))
    files = {
        "train": asked[HELD_OUT:],
        "like-training": asked[:HELD_OUT],
        "python-faq": draw.sample(re.findall(r"^(.+\?)\n-{5,}$", text, re.MULTILINE), HELD_OUT),
    }
    output.mkdir(parents=True, exist_ok=True)
    for name, questions in files.items():
        (output / f"{name}.txt").write_text("\n".join(questions) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
