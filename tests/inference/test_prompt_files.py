"""`sagpt generate --input` answers each record as `--prompt` would, whatever interrupts it."""

import json

import pytest
from byte_tokenizer import VOCAB_SIZE, write_byte_tokenizer
from launching import Job, wait_until

from megatron_ext import cli
from megatron_ext.inference import generate
from megatron_ext.models import build_model, load_model, load_tokenizer, save_model
from megatron_ext.tokenizers.hugging_face import auto_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"
RECORDS = [{"id": n, "prompt": f"é{'ab' * (n * 7 % 11)}{n}"} for n in range(23)]


def save(folder, seed):
    sizes = {"num_layers": 2, "hidden_size": 32, "seq_length": 40, "vocab_size": VOCAB_SIZE}
    model = build_model("tiny", init_method_std=0.3, seed=seed, **sizes)
    save_model(model, folder / "model", tokenizer=write_byte_tokenizer(folder / "text", TEMPLATE))
    return folder / "model"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), 0)


def command(model, folder, records, *flags):
    (folder / "in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    files = [f"--input={folder}/in.jsonl", f"--output={folder}/out.jsonl"]
    return ["generate", str(model), *files, "--max-new-tokens=5", "--batch-size=2", *flags]


def written(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


def answer(model, ids):
    (new,) = generate(load_model(model), [ids], max_new_tokens=5)
    spell = load_tokenizer(model).decode
    return spell(ids + new)[len(spell(ids)) :]


def test_each_record_gets_its_answer_or_its_error_in_its_place(model, tmp_path):
    said = zip(("system", "user", "assistant", "user"), "abcd", strict=True)
    chat = [{"role": role, "content": text} for role, text in said]
    others = [{"prompt": "x" * 99}, {"messages": chat}, {"prompt": "a", "completion": "given"}]
    assert cli.main(command(model, tmp_path, [*RECORDS[:5], *others])) == 0
    *plain, too_long, answered, scored = written(tmp_path)
    encode = load_tokenizer(model).encode
    assert plain == [x | {"completion": answer(model, encode(x["prompt"]))} for x in RECORDS[:5]]
    assert too_long["completion"] is None and "shorten it" in too_long["error"]
    asked = auto_tokenizer(model).apply_chat_template(chat, add_generation_prompt=True)
    assert answered == {"messages": chat, "completion": answer(model, asked["input_ids"])}
    assert scored["original_completion"] == "given" != scored["completion"]


def test_a_cut_file_is_finished_with_the_same_samples_and_no_other_file_is_touched(
    model, tmp_path, capsys
):
    words, output = command(model, tmp_path, RECORDS, "--temperature=1"), tmp_path / "out.jsonl"
    assert cli.main(words) == 0
    whole = output.read_bytes()
    for size in (len(whole) // 3, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:size])
        assert cli.main(words) == 0 and output.read_bytes() == whole
    for other, records, flag, cause in (
        (model, RECORDS, "--temperature=2", "another temperature"),
        (save(tmp_path, 1), RECORDS, "--temperature=1", "another model"),
        (model, RECORDS[1:], "--temperature=1", "line 1, does not answer this input"),
        (model, [*RECORDS, {"id": 0}], "--temperature=1", "line 24"),
    ):
        assert cli.main(command(other, tmp_path, records, flag)) == 2
        assert cause in capsys.readouterr().err and output.read_bytes() == whole


def run_command(words):
    return cli.main(words)


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--pipeline-model-parallel-size=2"], marks=pytest.mark.slow)]
)
def test_ranks_finish_what_a_killed_command_began(model, tmp_path, flags):
    records, output = RECORDS * 4, tmp_path / "out.jsonl"
    assert cli.main(command(model, tmp_path, RECORDS)) == 0
    wanted = written(tmp_path) * 4
    output.unlink()
    job = Job(run_command, command(model, tmp_path, records))
    wait_until(lambda: output.exists() and output.stat().st_size)
    job.processes[0].kill()
    job.wait()
    assert output.read_bytes().count(b"\n") < len(records)
    Job(run_command, command(model, tmp_path, records, *flags), ranks=2).wait().check()
    assert written(tmp_path) == wanted
