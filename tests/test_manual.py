"""The examples in the README and the manual run as they are written, on tiny stand-ins."""

import gzip
import json
import os
import random
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from launching import Job

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))
SMOL, WORDNET = "HuggingFaceTB/SmolLM2-135M-Instruct", "/usr/share/wordnet/data.noun"
SHORT = "--train-iters 4 --global-batch-size 4 --seq-length 64 --eval-iters 1"
NARROW = "--hidden-size 32 --num-attention-heads 4"
# These need a cluster, a server, a package registry or a task, and have tests of their own.
ELSEWHERE = re.compile(
    r"(source|export|conda|make|pip|git|sbatch|vllm|curl|examples/experiments\.sh|sagpt bench) "
    r"|.*inference\.harness "
)


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)


def commands(block):
    lines = block.replace("\\\n", " ").replace("$'", "'").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


def run_words(folder, words):
    """Do what the shell would, in a process that has imported Megatron already."""
    os.chdir(folder)
    if words[0] == "sagpt":
        words = ["-m", "megatron_ext.cli", *words[1:]]
    if is_module := words[0] == "-m":
        words = words[1:]
    sys.argv = words
    try:
        (runpy.run_module if is_module else runpy.run_path)(words[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code


def run_command(folder, words):
    ranks = 1
    if words[0] == "bash":  # a job's file, whose last command is the launcher's dry run
        assert "exec sagpt launch" in (folder / words[1]).read_text()
        return
    if words[0] in ("torchrun", "python"):
        words = words[1:]
    if words[0] == "--nproc-per-node":
        ranks, words = int(words[1]), words[2:]
    if any(re.search(r"pretrain(_sagpt\w*\.py)?$", word) for word in words[:4]):
        has_layers = "--pretrained-checkpoint" in words or "--encoder-num-layers" in words
        words += [] if "--lora-rank" in words else SHORT.split()  # a fine-tune needs no flags
        words += [] if "--pretrained-checkpoint" in words else NARROW.split()
        words += [] if has_layers else ["--num-layers", "2"]
    if "--dry-run" in words:
        words += ["--num-layers", "2"]
    words = [str(folder / "data.noun") if word == WORDNET else word for word in words]
    Job(run_words, folder, words, ranks=ranks).wait().check()


def run_page(page, folder):
    for language, block in blocks(page):
        if language == "python":
            (folder / "example.py").write_text(block)
            flags = f"{SHORT} {NARROW} --corpus data/mine --run-dir runs/own".split()
            Job(run_words, folder, ["example.py", *flags]).wait().check()
        for words in commands(block) if language == "sh" else ():
            if not ELSEWHERE.match(" ".join(words)):
                run_command(folder, words)


def write_model(folder):
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    library = ByteLevelBPETokenizer()
    library.train_from_iterator(["the old cat"], special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=library, eos_token="<end>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, bos_token_id=0, eos_token_id=0, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@pytest.fixture(scope="module")
def after_the_readme(tmp_path_factory):
    """A folder with the reader's files, and all that the README's examples have made of them."""
    folder, draw = tmp_path_factory.mktemp("manual"), random.Random(0)
    many = ["".join(draw.choices("abcdefgh", k=5)) for _ in range(1260)]  # 1,200 are trained on
    nouns = many[:200]
    texts = [" ".join(draw.choices(nouns, k=60)) for _ in range(200)]
    turns = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    pairs = [json.dumps({"prompt": noun, "completion": noun[::-1]}) for noun in nouns]
    files = {
        **{f"my-text/{at}.txt": text for at, text in enumerate(texts)},
        **{f"books/{at}.txt": text for at, text in enumerate(texts)},
        "more.txt": "\n\n".join(texts),
        "pairs.jsonl": "\n".join(pairs),
        "prompts.jsonl": "\n".join(pairs[:3]),
        "chats.jsonl": json.dumps({"messages": turns}),
        "qa.csv": "\n".join(["question,answer", *(f"{a},{a}" for a in texts)]),
        "data.noun": "\n".join(f"0 0 n 0 {noun} | a {noun[::-1]}" for noun in many),
        "crawl/a.jsonl": "",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    (folder / "crawl/a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "the old cat"}'))
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "docs").mkdir()
    write_model(folder / SMOL)  # a folder of this name is read in place of the download
    run_page(ROOT / "README.md", folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x)], ids=lambda page: page.stem)
def test_a_pages_examples_run(after_the_readme, tmp_path, page):
    run_page(page, shutil.copytree(after_the_readme, tmp_path / "reader", symlinks=True))


def test_an_example_that_has_gone_stale_fails(tmp_path):
    (tmp_path / "page.md").write_text("```sh\nsagpt plan search --dtype fp16\n```")
    with pytest.raises(AssertionError, match="--dtype"):
        run_page(tmp_path / "page.md", tmp_path)


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *PAGES], ids=lambda page: page.stem)
def test_every_link_and_file_that_a_page_names_exists(page):
    text = page.read_text()
    for name, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
    for name in re.findall(r"\b(?:examples|scripts|tests)/[\w/.-]+\w", text):
        assert (ROOT / name).exists(), name
