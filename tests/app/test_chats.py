"""Every layout gives the same tokens, every message reaches the model, and every reply teaches a stop."""

import csv
import json
from pathlib import Path

import pyarrow
import pytest
from pyarrow import feather, ipc, parquet
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer

from fp8lightning.app import export, preview
from fp8lightning.app.configs import compose
from fp8lightning.app.data.templates import Template
from fp8lightning.app.errors import UserError
from fp8lightning.app.tokenizer import byte_tokenizer, plain_template
from tests.app.program import TRAIN_PY, corpus, downloaded, execute, run, shown, write_records

END = "<|endoftext|>"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A system text, an instruction, its input and the reply.
EXCHANGES = [
    ("Be brief.", "Translate, please", 'le "café"\nnoir', "black coffee"),
    ("", "2+2?", "", "4"),
    ("", "Where; 東京?", "", "[Japan]"),
]


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def openai(system, prompt, reply):
    return [said("system", system)] * bool(system) + [said("user", prompt), said("assistant", reply)]


def in_layout(layout, system, instruction, given, reply):
    prompt = f"{instruction}\n\n{given}" if given else instruction
    messages = openai(system, prompt, reply)
    parts = [
        m | {"content": [{"type": "text", "text": t} for t in m["content"].partition(" ")]} for m in messages
    ]
    turns = [{"from": "human", "value": prompt}, {"from": "gpt", "value": reply}]
    return {
        "messages": {"messages": messages},
        "parts": {"messages": parts},
        "sharegpt": {"conversations": turns, "system": system},
        "alpaca": {"instruction": instruction, "input": given, "output": reply, "system": system},
        "dolly": {"instruction": instruction, "context": given, "response": reply, "system": system},
        "completion": {"prompt": prompt, "completion": reply, "system": system},
        "conversational": {"prompt": messages[:-1], "completion": messages[-1:]},
    }[layout]


def save(path, records):
    suffix = path.suffix
    if suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            table = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
            table.writerow(records[0])
            table.writerows([v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in records)
    elif suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    elif suffix == ".jsonl":
        write_records(path, records)
    elif suffix == ".arrow":
        with ipc.new_stream(path, (table := pyarrow.Table.from_pylist(records)).schema) as stream:
            stream.write_table(table)
    else:
        write = parquet.write_table if suffix == ".parquet" else feather.write_feather
        write(pyarrow.Table.from_pylist(records), path)
    return f"data.path={path}"


SUFFIXES = [".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".feather"]


@pytest.mark.parametrize(
    "layout", ["messages", "parts", "sharegpt", "alpaca", "dolly", "completion", "conversational"]
)
def test_every_layout_in_every_file_type_gives_the_same_tokens(layout):
    records = [in_layout(layout, *exchange) for exchange in EXCHANGES]
    paths = [save(Path(f"a{suffix}"), records) for suffix in SUFFIXES]
    assert shown(paths[0], "data.chat_template=plain") == [
        'System:\nBe brief.\n\nUser:\nTranslate, please\n\nle "café"\nnoir\n\n'
        f"Assistant:\n⟦black coffee{END}⟧",
        f"User:\n2+2?\n\nAssistant:\n⟦4{END}⟧",
        f"User:\nWhere; 東京?\n\nAssistant:\n⟦[Japan]{END}⟧",
    ]
    digests = {corpus(path, "data.chat_template=plain").digest for path in paths}
    assert digests == {corpus("recipe=finetune", "model=tiny", paths[1], "data.chat_template=plain").digest}


TOOL = {"name": "tide", "description": "High water"}
CALL = {"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
WITH_CALL = [
    said("user", "When?"),
    said("assistant", None, tool_calls=[CALL]),
    said("tool", "14:05", tool_call_id="call_1"),
    said("assistant", "At 14:05."),
]
WITH_TOOLS = {"messages": WITH_CALL, "tools": [{"type": "function", "function": TOOL}]}


def test_tools_and_their_calls_are_learned_in_every_spelling():
    turns = [
        {"from": "human", "value": "When?"},
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Oban"}}'},
        {"from": "observation", "value": "14:05"},
        {"from": "gpt", "value": "At 14:05."},
    ]
    legacy = [WITH_CALL[0], said("assistant", None, function_call=CALL["function"]), *WITH_CALL[2:]]
    paths = [save(Path(f"a{suffix}"), [WITH_TOOLS]) for suffix in (".jsonl", ".csv", ".parquet")]
    paths.append(write_records("b.jsonl", [{"conversations": turns, "tools": json.dumps([TOOL])}]))
    paths.append(write_records("c.jsonl", [{"messages": legacy, "functions": [TOOL]}]))
    for path in paths:
        assert shown(path) == [
            'Tools:\n{"type": "function", "function": {"name": "tide", "description": "High water"}}\n\n'
            f'User:\nWhen?\n\nAssistant:\n⟦tide({{"port": "Oban"}}){END}⟧Tool:\n14:05\n\n'
            f"Assistant:\n⟦At 14:05.{END}⟧"
        ]


def template(body, ending=""):
    """An override for a template that renders each message `m` by `body`."""
    Path("t.jinja").write_text(
        "{% for m in messages %}" + body + "{% endfor %}{{ 'a:' if add_generation_prompt }}" + ending
    )
    return "data.chat_template=t.jinja"


@pytest.mark.parametrize("arguments", ["c.arguments | tojson", "c.arguments", "'' + c.arguments"])
def test_arguments_are_json_once_however_the_template_writes_them(arguments):
    calls = "{% for c in m.tool_calls | map(attribute='function') %}{{ c.name }}({{ %s }}){% endfor %}"
    body = "{{ m.role[0] }}:{{ m.content }}" + calls.replace("%s", arguments) + "{{ eos_token }}"
    [text] = shown(write_records("a.jsonl", [{"messages": WITH_CALL}]), template(body))
    assert f'a:⟦tide({{"port": "Oban"}}){END}⟧' in text


@pytest.mark.parametrize(
    ("record", "what"),
    [
        ({"messages": WITH_CALL}, "the tool call"),
        (WITH_TOOLS | {"messages": openai("", "Hi", "Ho")}, "the tools"),
        (
            {"messages": [said("user", "Hi"), said("assistant", "Ho", reasoning_content="Hm")]},
            "the reasoning",
        ),
        ({"messages": openai("", "Hi", "Ho"), "documents": [{"text": "Facts"}]}, "the documents"),
    ],
)
def test_what_a_models_template_leaves_out_is_refused(record, what):
    downloaded(INSTRUCT)
    path = write_records("a.jsonl", [{"messages": openai("", "Hi", "Ho")}, record])
    with pytest.raises(
        UserError, match=f"a.jsonl, line 2: the chat template leaves out {what}.*chat_template"
    ):
        corpus(path, f"data.tokenizer={INSTRUCT}")


@pytest.mark.parametrize("role", ["system", "tool", "user"])
def test_a_message_that_the_template_leaves_out_is_refused_or_counted(role):
    chat = [said("user", "2+2?"), said("assistant", "Wait."), said("tool", "4"), said("assistant", "4")]
    options = [
        write_records("a.jsonl", [{"messages": chat, "system": "Be brief."}]),
        template(
            f"{{% if m.role != '{role}' %}}{{{{ m.role[0] }}}}:{{{{ m.content + eos_token }}}}{{% endif %}}"
        ),
    ]
    with pytest.raises(UserError, match="line 1: the chat template leaves out"):
        corpus(*options)
    with pytest.raises(UserError, match=r"Every record was skipped. The first: a.jsonl, line 1"):
        corpus(*options, "data.skip_bad_records=true")


def test_weights_histories_and_last_messages():
    chat = [said("user", "a"), said("assistant", "b", weight=0), said("user", "c"), said("assistant", "d")]
    records = [
        {"messages": [*chat[:3], chat[3] | {"weight": 1}]},
        {"prompt": [said("user", "a"), said("assistant", "b"), chat[2]], "completion": chat[3:]},
        {"instruction": "c", "output": "d", "history": [["a", "b"]]},
        {"messages": [*chat, said("user", "e")]},
    ]
    assert shown(
        write_records("a.jsonl", records), template("{{ m.role[0] }}:{{ m.content + eos_token }}")
    ) == [
        text.replace("$", END)
        for text in ["u:a$a:b$u:c$a:⟦d$⟧"] * 2 + ["u:a$a:⟦b$⟧u:c$a:⟦d$⟧", "u:a$a:b$u:c$a:⟦d$⟧u:e$"]
    ]


def test_a_template_with_no_stop_is_taught_the_end_of_text():
    path = write_records("a.jsonl", [{"messages": openai("", "a", "b") + openai("", "c", "d")}])
    assert shown(path, template("{{ m.role[0] }}:{{ m.content }}\n\n")) == [
        f"u:a\n\na:⟦b{END}⟧",
        f"u:a\n\na:b\n\nu:c\n\na:⟦d{END}⟧",
    ]


def test_the_export_stops_at_the_token_that_ends_replies():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|end|>"]})
    tokenizer.save_pretrained("mine")
    chats = [{"messages": openai("", f"{n}?", "Yes") * 2} for n in range(8)]
    closing = "{{ eos_token if not add_generation_prompt }}"
    options = [write_records("a.jsonl", chats), "data.tokenizer=mine"]
    options.append(template("{{ m.role[0] }}:{{ m.content }}<|end|>", closing))
    assert shown(*options)[0] == "u:0?<|end|>a:⟦Yes<|end|>⟧" * 2
    run("run", *options, "trainer.max_steps=25", "optimizer.lr=0.01", "precision=fp32", "validation.tokens=0")
    Path("t.jinja").unlink()
    export.main(["run", "out"])

    tokenizer, model = AutoTokenizer.from_pretrained("out"), AutoModelForCausalLM.from_pretrained("out")
    prompt = tokenizer.apply_chat_template(
        [said("user", "3?")], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    assert tokenizer.decode(answer[0]) == "u:3?<|end|>a:Yes<|end|>"


def test_sentencepiece_puts_no_space_before_the_response():
    downloaded(name := "google-t5/t5-small")
    path = write_records("a.jsonl", [{"prompt": "2+2=", "response": "4"}, {"prompt": "2+2=", "response": 4}])
    assert shown(path, f"data.tokenizer={name}") == ["2+2=⟦4</s>⟧"] * 2


def test_a_tokenizer_without_offsets():
    ByT5Tokenizer().save_pretrained("python")
    path = write_records("a.jsonl", [{"messages": openai("", "é", "b") * 2}])
    assert shown(path, "data.tokenizer=python") == ["User:\né\n\nAssistant:\n⟦b</s>⟧" * 2]


def test_the_text_is_what_transformers_renders():
    tokenizer = downloaded(INSTRUCT)
    chat = openai("", "a", "a") + openai("", " assistant\n", "\nb ") * 3
    [text] = shown(write_records("a.jsonl", [{"messages": chat}]), f"data.tokenizer={INSTRUCT}")
    assert text.replace("⟦", "").replace("⟧", "") == tokenizer.apply_chat_template(chat, tokenize=False)
    assert text.count("⟦") == 4 and "assistant\n⟦a<|im_end|>\n⟧" in text


def test_a_template_that_writes_the_date_always_writes_the_same():
    body = "{{ strftime_now('%F %T') }} {{ m.role[0] }}:{{ m.content + eos_token }}"
    [text] = shown(write_records("a.jsonl", [{"messages": openai("", "a", "b")}]), template(body))
    assert text.startswith("2026-01-01 00:00:00 u:a")


def test_the_work_on_a_chat_is_linear_in_its_length(monkeypatch):
    render, rendered = Template._render, []

    def counted(self, messages, *arguments, **options):
        rendered[-1] += len(messages)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Template, "_render", counted)
    for count in (8, 80):
        rendered.append(0)
        assert len(corpus(write_records("a.jsonl", [{"messages": WITH_CALL * count}])).passages) == 1
    assert rendered[1] < 11 * rendered[0]


def test_the_plain_template_works_in_transformers():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = plain_template(tokenizer)
    [text] = shown(write_records("a.jsonl", [WITH_TOOLS]))
    rendered = tokenizer.apply_chat_template(WITH_CALL, WITH_TOOLS["tools"], tokenize=False)
    assert rendered == text.replace("⟦", "").replace("⟧", "")


def test_an_ambiguous_file_names_its_columns_and_the_settings_that_work():
    path = write_records("a.jsonl", [{"instruction": "a", "output": "b", "text": "c"}])
    with pytest.raises(
        UserError, match=r"line 1: the columns \['instruction', 'output', 'text'\]"
    ) as refusal:
        corpus(path)
    choices = [line.split() for line in str(refusal.value).splitlines()[1:]]
    assert [byte_tokenizer().decode(corpus(path, *words).tokens.tolist()) for words in choices] == [
        f"c{END}",
        f"User:\na\n\nAssistant:\nb{END}",
    ]


def test_data_that_is_already_tokenized():
    examples = [
        {"input_ids": [97, 98, 99, 0], "labels": [-100, -100, 99, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [97, 98, 99], "completion_mask": [0, 1, 1]},
    ]
    assert shown(write_records("a.jsonl", examples)) == ["ab⟦c⟧", "a⟦bc⟧"]
    documents = save(Path("a.parquet"), [{"input_ids": [97, 98, 256]}] * 2)
    assert shown(documents, "data.seq_len=6") == [f"⟦ab{END}ab{END}⟧"]
    for record, message in (
        ({"input_ids": [70000]}, "the tokenizer has no token 70000"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "each label must be its own token"),
        ({"input_ids": [1.5]}, "input_ids must be a list of whole numbers"),
    ):
        with pytest.raises(UserError, match=f"line 1: {message}"):
            corpus(write_records("b.jsonl", [record]))


def test_the_data_command_shows_and_counts_without_training(capsys):
    records = [
        {"id": 1, "messages": [said("user", "\x1b[2Jé", name="Ann"), said("assistant", "b")]},
        {"id": 2, "messages": openai("", "a", "")},
        {"id": 3, "messages": []},
    ]
    options = [write_records("a.jsonl", records), "data.skip_bad_records=true", "validation.tokens=0"]
    options += ["data.batch_size=2", "trainer.max_steps=3"]
    output = execute([*TRAIN_PY, "data", *options, "output_dir=run"])
    counts = [
        "training    2 examples, 48 tokens, 3 targets",
        "epochs      3, in 3 steps",
        "records     3; 1 empty replies",
        "skipped     1 bad records. The first: a.jsonl, line 3: no assistant message",
        "not used    id (3), a message's name (1)",
        "truncated   0 of 2 examples",
    ]
    expected = [f"User:\n\\x1b[2Jé\n\nAssistant:\n⟦b{END}⟧", "17 to 32                  2 ####", *counts]
    assert [line for line in expected if line not in output] == [] and not Path("run").exists()
    assert preview.preview(compose(options), 3) in output
    run("run", *options)
    printed = capsys.readouterr().out
    assert [line for line in counts if line not in printed] == []
