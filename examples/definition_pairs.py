"""Make pairs of a definition and its noun from Princeton's WordNet 3.0 (Debian's wordnet-base).

Usage: python examples/definition_pairs.py /usr/share/wordnet/data.noun OUTPUT_FOLDER
"""

import json
import random
import sys
from pathlib import Path

SIZES = {"train": 1200, "held-out": 400}


def main(source: Path, output: Path) -> None:
    definitions: dict[str, str] = {}  # one for each noun, so no held-out answer is trained on
    for line in source.read_text().splitlines():
        if not line.startswith(" "):  # the licence is indented
            fields, _, gloss = line.partition(" | ")
            noun = fields.split()[4]
            if noun.isalpha() and noun.islower():
                definitions.setdefault(noun, gloss.partition(";")[0].strip())
    pairs = [
        {"prompt": f"{text}\nWord:", "completion": f" {noun}"} for noun, text in definitions.items()
    ]
    random.Random(0).shuffle(pairs)
    output.mkdir(parents=True, exist_ok=True)
    for name, size in SIZES.items():
        chosen, pairs = pairs[:size], pairs[size:]
        (output / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in chosen))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
