"""Fine-tuning files as people have them, under chat templates of the kinds that models ship."""

import json
import shutil
from pathlib import Path

import pytest
from byte_tokenizer import STOP, write_byte_tokenizer
from data.test_pairs import pairs_in
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext import cli
from megatron_ext.data.corpus import read_corpus
from megatron_ext.data.records import read_records
from megatron_ext.tokenizers import read_tokenizer
from megatron_ext.tokenizers.hugging_face import auto_tokenizer
from megatron_ext.tokenizers.special import decode_with
from megatron_ext.util.errors import UsageError

ASK = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<stop>{% endfor %}" + ASK
CALLS = (
    "{% for t in tools or [] %}<turn>offer:{{ t | tojson }}<stop>{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role + ':' + m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}<stop>{% endfor %}" + ASK
)
STRIPS = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
OPENS = STRIPS.replace("assistant:{%", "assistant:<think>\n{%")
# It writes the reasoning of the last turn alone, and an option makes its prompt skip reasoning.
LAST_REASONS = (
    "{% for m in messages %}<turn>{{ m.role }}:{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<stop>{% endfor %}"
    + ASK.replace(":", ":{% if enable_thinking is false %}<think></think>{% endif %}")
)
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<turn>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} / {% endif %}"
    "{{ m.content }}<over>{% else %} {{ m.content }}<stop>{% endif %}{% endfor %}"
)
ASKED = "<turn>user:Q<stop><turn>assistant:"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, content=None, name="heat"):
    function = {"name": name, "arguments": arguments}
    return say("assistant", content, tool_calls=[{"type": "function", "function": function}])


def answering(*messages, **more):
    return {"messages": [say("user", "Q"), *messages], **more}


@pytest.fixture
def prepare(tmp_path, capfd):
    """Gives the pairs as text and the command's figures, or else its error."""

    def prepare(records, template=PLAIN, *flags, frame=None):
        file = records if isinstance(records, Path) else tmp_path / "in.jsonl"
        if file is not records:
            file.write_text("".join(json.dumps(record) + "\n" for record in records))
        tokenizer = write_byte_tokenizer(tmp_path / "tokenizer", template, frame)
        words = [
            "prepare",
            file,
            "--tokenizer",
            tokenizer,
            "-o",
            tmp_path / "out",
            "--json",
            *flags,
        ]
        status, (out, err) = cli.main(list(map(str, words))), capfd.readouterr()
        if status:
            print(err)
            return err
        figures, tokenizer = json.loads(out), read_tokenizer(tokenizer)
        assert all(each["note"] in err for each in figures["notes"])
        assert all(key in err for key in figures["unread_keys"])
        pairs = [
            tuple(decode_with(tokenizer, tokenizer.special_ids(), ids) for ids in pair)
            for pair in pairs_in(tmp_path / "out")
        ]
        assert tuple(figures["example"].values()) == pairs[0]
        return [(prompt, answer.removesuffix(STOP)) for prompt, answer in pairs], figures

    return prepare


PARTS = [{"type": "text", "text": text} for text in "AB"]
SHAPES = [
    answering(say("assistant", "AB")),
    answering(say("assistant", PARTS)),
    answering(say("assistant", None, refusal="AB")),
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "AB"}]},
    {"conversation": [say("User", "Q"), say(" Model", "AB")]},
    {"messages": json.dumps([say("user", "Q"), say("bot", "AB")])},
    {"messages": {"role": ["user", "assistant"], "content": ["Q", "AB"]}},
    {"prompt": [say("user", "Q")], "completion": [say("assistant", "AB")]},
    {"instruction": "Q", "input": "", "output": "AB"},
]


def test_every_shape_of_a_chat_gives_the_same_pair(prepare, tmp_path):
    for record in (SHAPES[3], *SHAPES[-2:]):  # each of these can also begin a file
        assert prepare([record])[0] == [(ASKED, "AB")]
    (tmp_path / "a.json").write_text(json.dumps(SHAPES, indent=2))
    pairs, figures = prepare(tmp_path / "a.json")
    assert pairs == [(ASKED, "AB")] * len(SHAPES)
    assert figures["notes"] == figures["unread_keys"] == []


def test_alpacas_input_follows_its_instruction_with_any_tokenizer(prepare):
    record = {"instruction": "Turn.", "input": "ab", "output": "ba", "id": 7}
    for flags in ([], ["--prompt-key=instruction", "--answer-key=output"]):
        pairs, figures = prepare([record], None, *flags)
        assert (pairs, figures["unread_keys"]) == ([("Turn.\n\nab", "ba")], ["id"])
    pairs, _ = prepare([record | {"system": "S", "history": [["Q", "A"]]}])
    first = f"<turn>system:S<stop>{ASKED}"
    assert pairs == [(first, "A"), (f"{first}A<stop>{ASKED.replace('Q', 'Turn.\n\nab')}", "ba")]


def test_only_what_a_record_means_as_an_answer_is_learned(prepare):
    wrong, right = say("assistant", "6", weight=0), say("assistant", "9", weight=1)
    as_trl = {"prompt": [say("user", "Q"), say("assistant", "6"), say("user", "No")]}
    pairs, _ = prepare(
        [answering(wrong, say("user", "No"), right), as_trl | {"completion": [right]}]
    )
    assert pairs == [(f"{ASKED}6<stop><turn>user:No<stop><turn>assistant:", "9")] * 2


def test_a_null_question_and_a_bad_answer_are_not_learned(prepare, tmp_path, capfd):
    good = answering(say("assistant", "A"))
    null = {"conversations": [{"from": "human", "value": None}, {"from": "gpt", "value": "B"}]}
    assert 'line 2: message 1 of "conversations": the user\'s message is null' in prepare(
        [good, null]
    )
    (tmp_path / "a.csv").write_text("prompt,completion,label\nQ,B,False\nQ,A,True\n")
    chats = [answering(say("assistant", "B"), label=False), good | {"label": True}]
    capfd.readouterr()
    for records in (chats, tmp_path / "a.csv"):
        pairs, figures = prepare(records)
        assert [answer for _, answer in pairs] == ["A"] and not figures["unread_keys"]
        assert '"label": false' in figures["notes"][0]["note"]


def test_stripped_reasoning_in_other_tags_and_repeated_turns_are_announced(prepare):
    record = answering(say("assistant", "<thought>B</thought>A"))
    pairs, figures = prepare([record], STRIPS.replace("think", "thought"))
    assert pairs == [(ASKED, "A")] and "such as its reasoning" in figures["notes"][0]["note"]
    assert figures["token_multiple"] == 1
    turns = [say("user", "Q"), say("assistant", "A")] * 8
    assert prepare([{"messages": turns}])[1]["token_multiple"] == 4.5


def test_tools_and_calls_are_written_as_transformers_writes_them(prepare, tmp_path):
    tool = {"name": "heat", "parameters": {"default": None}}
    tools, arguments = [{"type": "function", "function": tool}], {"to": 180, "fan": None}
    function = {"name": "heat", "arguments": json.dumps(arguments)}
    records = [
        answering(call(arguments), tools=tools),
        answering(call(json.dumps(arguments)), tools=json.dumps(tools)),
        answering({"role": "assistant", "function_call": function}, functions=[tool]),
        answering({"from": "function_call", "value": json.dumps(function)}, tools=[tool]),
    ]
    pairs, figures = prepare(records, CALLS)
    asked = auto_tokenizer(tmp_path / "tokenizer").apply_chat_template(
        [say("user", "Q")], tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert pairs == [(asked, 'heat {"to": 180, "fan": null}')] * 4 and not figures["notes"]
    joins = CALLS.replace("c.function.arguments | tojson", "'(' + c.function.arguments + ')'")
    assert prepare([answering(call('{"to":1}'))], joins)[0] == [(ASKED, 'heat ({"to":1})')]


def test_what_a_template_cannot_write_is_said_and_counted(prepare):
    done = say("assistant", "Done.", reasoning_content="Why", loss=False)
    record = answering(call({}, "I heat it."), say("tool", "ok"), done, tools=[{"name": "heat"}])
    odd = [say("assistant", "Hi"), say("critic", "Hm"), say("assistant", ""), say("user", "Bye")]
    pairs, figures = prepare([record, record | {"source": "x"}, {"messages": odd}])
    assert [answer for _, answer in pairs] == ["Done."] * 2
    assert figures["unread_keys"] == ["source", "loss (of a message)"]
    wanted = {"cannot write a tool call": 2, "record's tools": 2, "answer's reasoning": 2}
    wanted |= dict.fromkeys(("'critic'", "opens its chat", "is empty", "after its last"), 1)
    wanted["no answer to learn"] = 1
    counts = {text: [x["count"] for x in figures["notes"] if text in x["note"]] for text in wanted}
    assert counts == {text: [count] for text, count in wanted.items()}
    assert len(figures["notes"]) == len(wanted) and figures["empty_documents"] == 1
    no_system = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    (note,) = prepare([answering(say("assistant", "A"), system="S")], no_system)[1]["notes"]
    assert "'system' out" in note["note"] and note["first"].endswith("in.jsonl, line 1")


INLINE, APART = say("assistant", "<think>\nR\n</think>\n\nA"), say("assistant", "A", reasoning="R")


@pytest.mark.parametrize(
    ("template", "records", "opening", "answers"),
    [
        (STRIPS, [INLINE, APART], "", ["<think>\nR\n</think>\n\nA"] * 2),
        (OPENS, [INLINE, APART], "<think>\n", ["R\n</think>\n\nA"] * 2),
        (OPENS, [say("assistant", "A")], "<think>\n", ["\n</think>\n\nA"]),
        (
            PLAIN.replace("assistant:{%", "assistant:<think>\n{%"),
            [INLINE],
            "<think>\n",
            ["R\n</think>\n\nA"],
        ),
        (LAST_REASONS, [APART], "", ["<think>R</think>A"]),
    ],
)
def test_an_answer_keeps_its_reasoning(prepare, template, records, opening, answers):
    pairs, figures = prepare([answering(each) for each in records], template)
    assert pairs == [(ASKED + opening, answer) for answer in answers]
    assert bool(figures["notes"]) == ("R" not in answers[0])


def test_a_prompt_that_turns_reasoning_off_gets_none(prepare):
    record = answering(APART, chat_template_kwargs={"enable_thinking": False})
    pairs, figures = prepare([record], LAST_REASONS)
    assert (
        pairs == [(f"{ASKED}<think></think>", "A")] and "reasoning" in figures["notes"][0]["note"]
    )


def test_a_prompt_is_that_of_generation_where_a_written_chat_differs(prepare):
    turns = [say("assistant", "A"), say("user", "R"), say("assistant", "B")]
    pairs, figures = prepare([answering(*turns, system="S")], SYSTEM_LAST)
    assert pairs == [("<turn>S / Q<over>", " A"), ("<turn>Q<over> A<stop><turn>S / R<over>", " B")]
    other = PLAIN.replace("m.content", "m.content | upper").replace("<turn>assistant:", "<over>")
    assert prepare([answering(say("assistant", "a"))], other)[0] == [
        ("<turn>user:Q<stop><over>", "A")
    ]
    assert not figures["notes"]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (say("user", [{"type": "image_url"}]), "a part of type 'image_url'"),
        (say("assistant", 4), "its content must be text, not 4"),
        (say("assistant", "A", weight=0.5), '"weight" must be 0 or 1'),
        (call('{"to": '), 'the "arguments" of heat must be a JSON object'),
    ],
)
def test_what_cannot_be_read_is_named_with_its_place(prepare, message, words):
    error = prepare([SHAPES[0], answering(message)])
    assert 'in.jsonl, line 2: message 2 of "messages": ' in error and words in error


@pytest.mark.parametrize("mixed", [None, "use_json"])
def test_the_datasets_librarys_files_give_what_json_gives(prepare, tmp_path, mixed):
    import datasets

    tools = [{"type": "function", "function": {"name": "heat"}}]
    records = [answering(call({name: 1}), tools=tools) for name in ("to", "fan")]
    records.append(answering(say("assistant", PARTS if mixed else "AB"), tools=None))
    expected = prepare(records, CALLS)[0]
    table = datasets.Dataset.from_list(records, on_mixed_types=mixed)
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "arrow")
    assert ("Json" in repr(table.features)) == bool(mixed)
    for name in ("a.parquet", "arrow"):
        assert prepare(tmp_path / name, CALLS)[0] == expected


@pytest.mark.parametrize("frame", ["<start> $A", "$A <stop>"])
def test_a_plain_prompt_has_the_tokens_that_transformers_adds(prepare, tmp_path, frame):
    pairs, _ = prepare([{"prompt": "Q", "completion": "A"}], None, frame=frame)
    assert pairs == [(frame.replace("$A", "Q").replace(" ", ""), "A")]
    assert pairs_in(tmp_path / "out")[0][0] == auto_tokenizer(tmp_path / "tokenizer").encode("Q")


def test_a_stored_corpus_keeps_its_frame(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "framed-pairs"
    assert read_corpus(stored).prompt_frame == [[259], []]
    assert pairs_in(shutil.copytree(stored, tmp_path / "copy"))[0][0][0] == 259


def test_the_command_shows_the_first_pair_as_text(tmp_path, capfd):
    (tmp_path / "a.jsonl").write_text(json.dumps(answering(say("assistant", "A\x1b[2J"))))
    tokenizer = write_byte_tokenizer(tmp_path / "tokenizer", PLAIN)
    words = ["prepare", tmp_path / "a.jsonl", "--tokenizer", tokenizer, "-o", tmp_path / "out"]
    assert cli.main(list(map(str, words))) == 0
    assert f"{ASKED}«A\\x1b[2J<stop>»" in capfd.readouterr().out


VALUES = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.fixed_dictionaries({"a": VALUES})), st.sampled_from([None, 1]))
def test_an_array_is_read_whole(tmp_path_factory, items, indent):
    file, text = tmp_path_factory.getbasetemp() / "array.json", json.dumps(items, indent=indent)
    file.write_text(f"{text}\n{text}")
    assert [each.values for each in read_records(file, None, lambda _: None)] == items * 2
    file.write_text(text[:-1])
    with pytest.raises(UsageError, match=f"after record {len(items)}: not a valid JSON array"):
        list(read_records(file, None, lambda _: None))
