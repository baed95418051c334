"""Data that looks like something else is read as it was meant, or refused."""

import csv
import json
from pathlib import Path

import pytest

from fp8lightning.app.configs import compose
from fp8lightning.app.data.encoding import Encoder
from fp8lightning.app.data.files import find_files
from fp8lightning.app.data.source import Source
from fp8lightning.app.errors import UserError
from fp8lightning.app.tokenizer import byte_tokenizer
from tests.app.program import corpus, write_records

ASKED = {"role": "user", "content": "search the weather"}
ANSWERED = {"role": "assistant", "content": "yo"}
ONLY_TURNS = "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def learned(name, *overrides):
    """The text of the targets, or of all tokens."""
    data = corpus(f"data.path={name}", *overrides)
    tokens = data.tokens if data.targets is None else data.tokens[data.targets.astype(bool)]
    return bytes(token for token in tokens.tolist() if token < 256).decode().strip()


def saved(*records):
    write_records(Path("a.jsonl"), list(records))
    return "a.jsonl"


def table(*rows):
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return "a.csv"


def replying(**fields):
    return {"messages": [ASKED, ANSWERED | fields]}


@pytest.mark.parametrize(
    ("record", "part"),
    [
        (replying(content="the weather", tool_calls=[{"name": "weather"}]), "the tool call"),
        (replying(content=None, tool_calls=[{"name": "assistant", "arguments": {"n": 5}}]), "the tool call"),
        (replying(reasoning_content="yo"), "the reasoning"),
        (replying() | {"tools": [{"name": "search"}]}, "the tools"),
        (replying() | {"system": "search"}, "the system message"),
    ],
)
def test_a_dropped_part_is_noticed_though_other_text_spells_it(record, part):
    Path("turns.jinja").write_text(ONLY_TURNS)
    with pytest.raises(UserError, match=f"leaves out {part}"):
        learned(saved(record), "data.chat_template=turns.jinja")
    assert learned(saved(record))


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_arguments_are_read_under_each_usual_name(key):
    assert '"city": "Oban"' in learned(saved(replying(tool_calls=[{"name": "f", key: {"city": "Oban"}}])))


def test_arguments_under_another_name_are_refused():
    with pytest.raises(UserError, match=r"This call has \['kwargs'\]"):
        learned(saved(replying(tool_calls=[{"name": "f", "kwargs": {"city": "Oban"}}])))


def test_a_refusal_takes_the_place_of_empty_content():
    assert learned(saved(replying(content="", refusal="No."))) == "No."


def test_chats_in_cells_are_never_learned_as_markup():
    header = ["prompt", "completion"]
    assert learned(table(header, [json.dumps([m], indent=2) for m in (ASKED, ANSWERED)])) == "yo"
    assert learned(table(["chat"], [json.dumps([ASKED, ANSWERED], indent=2)]), "data.column=chat") == "yo"
    with pytest.raises(UserError, match="string of JSON"):
        learned(table(header, [repr([ASKED]), repr([ANSWERED])]))
    with pytest.raises(UserError, match="type 'image'"):
        learned(table(header, [json.dumps([ASKED | {"content": [{"type": "image"}]}]), "a cat"]))


def test_a_response_that_is_meant_as_json_stays_text():
    route, chat = json.dumps([{"from": "Paris", "value": 3}]), json.dumps([ANSWERED])
    assert learned(table(["prompt", "completion"], ["Route?", route])) == route
    assert learned(saved({"prompt": "Write a chat", "completion": chat})) == chat


def test_an_empty_system_text_keeps_the_format_of_the_other_rows():
    tokens = corpus(f"data.path={table(['system', 'prompt', 'completion'], ['', 'p', 'c'])}").tokens
    assert b"User:" in bytes(token for token in tokens.tolist() if token < 256)


def test_a_row_is_not_taken_for_the_header():
    with pytest.raises(UserError, match=r"Frage.*Antwort"):
        learned(table(["Frage", "Antwort"], ["Was?", "Text"], ["Wo?", "Hier"]))


def test_an_indented_array_is_recognised_under_any_name():
    Path("a.txt").write_text(json.dumps([{"id": 1, "text": "one"}], indent=2))
    assert learned("a.txt") == "one"


@pytest.mark.parametrize(
    ("pattern", "kept", "left_out"),
    [
        ("d", ["alpaca_data.jsonl", "unit_test_tips.jsonl"], ["alpaca_test.jsonl", "alpaca_val.jsonl"]),
        ("d", ["trainset.jsonl"], ["testset.jsonl", "devset.jsonl"]),
        ("d/test*", ["test-0.parquet", "test-1.parquet"], []),
        ("d", ["train/blood test results.txt", "train/dev-diary.jsonl"], ["test/a.txt"]),
        ("d", ["The Night Train.txt", "The Turing Test.txt", "license-to-kill.txt"], ["license.txt"]),
    ],
)
def test_splits_are_told_from_titles(pattern, kept, left_out):
    for name in (*kept, *left_out):
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text("x")
    assert set(find_files(pattern).files) == {Path("d", name) for name in kept}


def test_the_token_that_ends_tokenized_replies_is_a_stop():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|end|>", "<|think|>"], special_tokens=True)
    end, think = tokenizer.convert_tokens_to_ids(["<|end|>", "<|think|>"])
    whole = {"input_ids": [1, 2, end, 10, 3], "loss_mask": [0, 1, 1, 1, 0]}
    cut = {"input_ids": [1, 2, think], "loss_mask": [0, 1, 1]}
    encoder = Encoder(Source(compose([f"data.path={saved(*[whole] * 30, cut)}"]).data), tokenizer)
    assert len(list(encoder.passages(lambda _: None))) == 31
    assert encoder.tally.stop_tokens == [end]


@pytest.mark.parametrize(
    ("name", "message"), [("a.txt", "git lfs pull"), ("a.parquet", "git lfs pull"), ("a.xlsx", "as CSV")]
)
def test_a_file_that_is_not_the_data_itself_is_refused(name, message):
    Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(UserError, match=message):
        learned(name)


def test_a_missing_template_file_is_not_looked_for_on_the_hub():
    with pytest.raises(UserError, match=r"none\.jinja does not exist"):
        learned(saved(replying()), "data.chat_template=none.jinja")
