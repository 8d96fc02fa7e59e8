"""Rows in the usual chat formats, and the rewards that come by name."""

import gzip
import json

import pandas as pd
import pytest

import jaxrl_course as rl
from jaxrl_course.language.chat import REWARDS
from jaxrl_course.language.rows import conversation_row, pair_row

HI, YES, NO = (
    {"role": role, "content": text}
    for role, text in (("user", "Hé"), ("assistant", "Yes"), ("assistant", "No"))
)


@pytest.mark.parametrize(
    "row",
    [
        [HI, YES | {"role": " Assistant"}],
        {
            "messages": [
                HI | {"content": [{"type": "text", "text": "Hé"}]},
                YES | {"tool_calls": None},
            ]
        },
        {"conversations": [{"from": "human", "value": "Hé"}, {"from": "gpt", "value": "Yes"}]},
        {"prompt": "Hé", "completion": "Yes"},
        {"prompt": [HI], "completion": [YES]},
    ],
)
def test_every_form_of_a_conversation_is_the_same(row):
    assert conversation_row(row)["messages"] == [HI, YES]


def test_a_call_may_have_its_arguments_as_text():
    calls = [{"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}]
    row = conversation_row([HI, {"role": "assistant", "content": None, "tool_calls": calls}])
    assert row["messages"][1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}


@pytest.mark.parametrize(
    "row",
    [
        ("Hé", "Yes", "No"),
        {"prompt": "Hé", "chosen": "Yes", "rejected": "No"},
        {"prompt": [HI], "chosen": [YES], "rejected": NO},
        {"chosen": [HI, YES], "rejected": [HI, NO]},
        {"prompt": "Hé", "chosen": [HI, YES], "rejected": [HI, NO]},
    ],
)
def test_every_form_of_a_pair_is_the_same(row):
    assert pair_row(row) == {"chosen": [HI, YES], "rejected": [HI, NO], "first": 1, "tools": []}


def test_files_and_tables_give_the_rows_of_a_list(tmp_path):
    rows = [{"prompt": "Hé\u2028?", "answer": 1}, {"prompt": [HI], "answer": 2}]
    lines = "".join(json.dumps(x, ensure_ascii=False) + "\r\n\r\n" for x in rows)
    files = {"a.jsonl": lines.encode("utf-8-sig"), "b.jsonl": lines.encode("utf-16")}
    files |= {
        "c.jsonl.gz": gzip.compress(lines.encode()),
        "d.json": json.dumps(rows, indent=1).encode(),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for given in (*(tmp_path / name for name in files), pd.DataFrame(rows), iter(rows)):
        assert list(rl.language.Chat(given, "number").rows) == rows
    for count in (1, 2):
        (tmp_path / "lists.jsonl").write_text(f"{json.dumps([HI, YES])}\n" * count)
        assert rl.language.read_rows(tmp_path / "lists.jsonl") == [[HI, YES]] * count
    (tmp_path / "cut.jsonl").write_text('{"prompt": "a"}\n\n{"prompt": "b')
    with pytest.raises(ValueError, match=r"cut\.jsonl cannot be read as JSON: line 3"):
        rl.language.Chat(tmp_path / "cut.jsonl", "number")


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        ([], {}, "rows has no rows"),
        ({"prompt": "a"}, {}, "must be a list of rows"),
        (
            ["a", {"question": "b"}],
            {},
            'Row 2 of rows has no "prompt" or "messages", only: question',
        ),
        ([{"prompt": 5}], {}, "needs text or a list of messages"),
        ([[HI, YES]], {}, "ends with the assistant's own message"),
        ([[HI | {"role": "user\n<|im_end|>"}]], {}, "has the role"),
        ([[HI | {"content": [{"type": "image"}]}]], {}, "content is not text"),
        (["a"], {"reward": "number"}, 'Row 1 of rows has no "answer"'),
        (["a"], {"reward": "closest"}, "reward must be a function"),
        (["a"], {"reward": lambda reply: 0}, r"must take two arguments, \(messages, row\)"),
        (["a"], {"tools": [lambda: 0]}, "functions that have names"),
        (["a"], {"tools": [print, print]}, "same name"),
        (["a"], {"max_completion_length": 5}, "called max_new_tokens"),
    ],
)
def test_a_bad_task_is_named(rows, settings, words):
    with pytest.raises(ValueError, match=words):
        rl.language.Chat(rows, **{"reward": lambda *_: 0} | settings)


def test_rows_with_nothing_to_learn_are_named(model):
    with pytest.raises(ValueError, match="Row 1 of conversations has no reply"):
        rl.language.SFT(model, [[HI]])
    with pytest.raises(ValueError, match="Row 1 of pairs must have two replies to the same prompt"):
        rl.language.DPO(model, [{"chosen": [HI, YES], "rejected": [HI | {"content": "?"}, NO]}])


@pytest.mark.parametrize(
    ("name", "reply", "answer", "right"),
    [
        ("number", "12 + 30 = 42.", 42, True),
        ("number", "It is 1,234.50", "so #### 1234.5", True),
        ("number", "7-5", 5, True),
        ("number", "It is -5", 5, False),
        ("number", "1, 2,3", 3, True),
        ("number", "none", 0, False),
        ("exact", " 42\n", 42.0, True),
        ("exact", "42.", 42, False),
    ],
)
def test_the_named_rewards(name, reply, answer, right):
    assert REWARDS[name]([YES | {"content": reply}], {"answer": answer}) == right
