"""Write the prose and the code on which docs/results.md compares training recipes.

Usage: python scripts/learning_corpora.py NLTK_CORPORA OUTPUT
The prose is from the `corpora` folder of NLTK's data, and the code is the installed torch's.
"""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

PROSE = ("abc", "gutenberg", "inaugural", "movie_reviews", "reuters", "state_union", "webtext")
CHARACTERS = 8000  # of a document, so that the held-out share comes from many files


def write(paths: Iterable[Path], encoding: str, output: Path) -> None:
    """Cut the files into documents, and write them as JSON Lines in a shuffled order."""
    texts = (path.read_text(encoding) for path in sorted(paths) if path.is_file())
    documents = [text[at:][:CHARACTERS] for text in texts for at in range(0, len(text), CHARACTERS)]
    random.Random(0).shuffle(documents)
    output.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


if __name__ == "__main__":
    corpora, folder = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    prose = (path for name in PROSE for path in (corpora / name).rglob("*"))
    write(prose, "latin-1", folder / "prose.jsonl")
    write(Path(str(files("torch"))).rglob("*.py"), "utf-8", folder / "code.jsonl")
