"""What is trained on: the split, the order, and which tokens carry loss."""

from collections import Counter

import numpy as np
import pytest

from fp8lightning.app.configs import compose
from fp8lightning.app.data.batches import Batches
from fp8lightning.app.data.layouts import IGNORED
from fp8lightning.app.data.shuffle import shuffled
from fp8lightning.app.errors import UserError
from fp8lightning.app.preview import preview
from fp8lightning.app.tokenizer import byte_tokenizer
from tests.app.program import downloaded, prepared, sentences, write_pairs, write_records, write_text

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Say Hello"},
    {"role": "assistant", "content": "No"},
]


def rows(sequences):
    found = [sequences[index] for index in range(len(sequences))]
    assert all(
        sequences.count_targets(n) == (labels[1:] != IGNORED).sum() for n, (_, labels) in enumerate(found)
    )
    return found


def texts_and_targets(tokenizer, *overrides):
    data = prepared(*overrides, "validation.tokens=0")
    return [(tokenizer.decode(x), tokenizer.decode(y[y != IGNORED])) for x, y in rows(data.training)]


@pytest.mark.parametrize("size", [1, 2, 3, 17, 64, 65, 1000])
def test_a_shuffle_is_a_permutation(size):
    order = shuffled(np.arange(size), size, [1, 0])
    assert sorted(order) == list(range(size))
    assert size < 17 or list(order) != list(shuffled(np.arange(size), size, [1, 1]))


def test_a_shuffle_mixes():
    order = shuffled(np.arange(10_000), 10_000, [0])
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


@pytest.mark.parametrize("documents", [1, 3, 200])
@pytest.mark.parametrize("copies", [1, 2])
def test_validation_never_overlaps_training_even_through_copies(documents, copies):
    tokenizer = byte_tokenizer()
    words = [f"<{n}>" for n in range(2000)]
    tokenizer.add_tokens(words)  # every token of the corpus is now unique, but for its copy
    tokenizer.save_pretrained("unique")
    records = [{"text": "".join(part)} for part in np.array_split(words, documents)] * copies
    data = prepared(write_records("a.jsonl", records), "data.tokenizer=unique", "data.seq_len=8")
    training, validation = (
        {*np.concatenate([x for x, _ in rows(part)])} - {256} for part in (data.training, data.validation)
    )
    assert not training & validation
    assert 190 <= len(validation) <= 230 * copies
    assert len(training | validation) > 2000 - 2 * 8


def test_held_out_examples_and_their_copies_are_not_trained_on():
    records = [{"prompt": "q", "response": text} for text in sentences(40)] * 3
    data = prepared("data=prompt_response", write_records("a.jsonl", records))
    training, validation = (
        Counter(tuple(x) for x, _ in rows(part)) for part in (data.training, data.validation)
    )
    assert validation and not training & validation
    assert set(training.values()) == {3} and len(training + validation) == 40


def test_too_little_text():
    with pytest.raises(UserError, match=r"corpus.txt is too little text.*lower data.seq_len"):
        prepared(write_text(count=3))


@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 3), (2, 1), (3, 2), (8, 2)])
def test_a_step_holds_the_same_sequences_on_any_ranks(ranks, accumulate):
    training = prepared(*write_pairs(), "validation.tokens=0").training

    def step(number, ranks, accumulate):
        loaders = [
            Batches(training, range(number, number + 1), 5, 64, r, ranks, accumulate, 0, 2)
            for r in range(ranks)
        ]
        batches = [batch for loader in loaders for batch in loader]
        assert len(batches) == ranks * accumulate
        assert {batch["step_targets"] for batch in batches} == {sum(batch["targets"] for batch in batches)}
        return sorted(
            bytes(x[x < 256].tolist()).rstrip(b"\0") for b in batches if b["tokens"] for x in b["input_ids"]
        )

    steps = [step(number, ranks, accumulate) for number in range(10)]
    assert steps == [step(number, 1, 1) for number in range(10)]
    assert [len(sequences) for sequences in steps] == [5] * 9 + [1]
    assert list(Counter(row for sequences in steps for row in sequences).values()) == [2] * 23


def test_only_the_response_carries_loss():
    path = write_records("a.jsonl", [{"question": "2+2=", "answer": "4"}])
    options = ["data=prompt_response", path, "data.prompt_column=question", "data.column=answer"]
    assert texts_and_targets(byte_tokenizer(), *options) == [("2+2=4<|endoftext|>", "4<|endoftext|>")]


def test_only_the_assistant_carries_loss():
    [(text, targets)] = texts_and_targets(
        byte_tokenizer(), "data=chat", write_records("a.jsonl", [{"messages": CHAT}])
    )
    assert text.startswith("System:\nBe brief.\n\nUser:\nHi\n\nAssistant:\nHello<|endoftext|>User:")
    assert targets == "Hello<|endoftext|>No<|endoftext|>"


def test_a_models_own_chat_template_is_used():
    tokenizer = downloaded(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    path = write_records("a.jsonl", [{"messages": CHAT, "prompt": "Hi", "response": "Hello"}])
    with pytest.raises(
        UserError, match=r"(?s)line 1: the columns .* 2 ways.*data=chat.*data=prompt_response"
    ):
        prepared(path)
    assert texts_and_targets(tokenizer, f"model={name}", "data=chat", path) == [
        (tokenizer.apply_chat_template(CHAT, tokenize=False), "Hello<|im_end|>\nNo<|im_end|>\n")
    ]
    assert texts_and_targets(tokenizer, f"model={name}", "data=prompt_response", path) == [
        (tokenizer.apply_chat_template(CHAT[1:3], tokenize=False), "Hello<|im_end|>\n")
    ]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ '(think)' if loop.last and m.role == 'assistant' }}"
        "{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained("thinker")
    path = write_records("a.jsonl", [{"messages": CHAT[1:]}])
    assert texts_and_targets(tokenizer, "data=chat", "data.tokenizer=thinker", path) == [
        ("u:Hi;a:(think)Hello<|endoftext|>", "(think)Hello<|endoftext|>"),
        ("u:Hi;a:Hello;u:Say Hello;a:(think)No<|endoftext|>", "(think)No<|endoftext|>"),
    ]


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ("Hi", "a chat must be a list"),
        (CHAT[:2], "no assistant message"),
        ([{"role": "narrator", "content": "Hi"}], "the role 'narrator'"),
        ([CHAT[1], CHAT[2] | {"weight": 0.5}], "a message's weight must be 0 or 1"),
        ([CHAT[1], CHAT[2] | {"weight": 0}], "no assistant message that carries loss"),
        (
            [{"role": "user", "content": [{"type": "image_url"}]}, CHAT[2]],
            "a message has a part of type 'image_url'",
        ),
        ([CHAT[1], {"role": "assistant"}], "expected text"),
        (CHAT[1:3] * 501, "a chat may hold 1000 messages"),
    ],
)
def test_bad_chats(chat, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: {message}"):
        prepared("data=chat", write_records("a.jsonl", [{"messages": CHAT}, {"messages": chat}]))


def test_cut_examples_are_counted():
    records = [{"prompt": "p" * prompt, "response": "r" * 4} for prompt in (2, 6, 9)]
    options = ["data=prompt_response", write_records("a.jsonl", records), "validation.tokens=0"]
    report = preview(compose([*options, "data.seq_len=8"]), 0)
    assert "2 of 3 examples at data.seq_len=8, 1 before their response; 9 tokens are lost" in report
    assert "3 examples, 23 tokens, 7 targets" in report
    with pytest.raises(UserError, match="leaving no response"):
        prepared(*options, "data.seq_len=2")
