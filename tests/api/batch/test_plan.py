import codecs
import json
import random
from itertools import groupby

import pytest

from llm_server.api.batch.plan import Plan, write_plan
from llm_server.config import LimitsConfig
from tests.support.stored import CHAT, chat_line, jsonl

LINES = [chat_line(id, f"Grüße\u2028\x85 {id}") for id in "abc"]
CLEAN = jsonl(LINES)


@pytest.fixture
def plan(tmp_path):
    """Gives a file's lines in the order of its plan, or else its problems."""

    def plan(data, **limits):
        source, order = tmp_path / "source", tmp_path / "plan"
        source.write_bytes(data)
        survey = write_plan(source, order, CHAT, LimitsConfig(**limits))
        if survey.problems:
            return survey.problems
        with source.open("rb") as file, order.open("rb") as places:
            lines = map(Plan(file, places).line, range(survey.total))
            return [(line.custom_id, json.loads(bytes(line.body))) for line in lines]

    return plan


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN,
        codecs.BOM_UTF8 + b"\r\n" + CLEAN,
        b"".join(codecs.BOM_UTF8 + jsonl([line]) for line in LINES),
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b"\n", b" \n\n\t\n"),
        CLEAN.rstrip(),
    ],
    ids=["bom", "bom alone", "joined files", "crlf", "cr", "blank lines", "no last newline"],
)
def test_file_as_people_save_it_reads_like_a_clean_one(plan, saved):
    assert sorted(plan(saved)) == [(line["custom_id"], line["body"]) for line in LINES]


@pytest.mark.parametrize(
    ("bad", "code", "cause"),
    [
        (b'{"custom_id": "x", "body": {', "invalid_json_line", "one JSON object"),
        (b"[1]", "invalid_json_line", "one JSON object"),
        (jsonl([LINES[0]]), "duplicate_custom_id", "also on line 1"),
        (b'{"body": {}}', "missing_required_parameter", "custom_id"),
        (b'{"custom_id": 4, "body": {}}', "invalid_value", "custom_id"),
        (b'{"custom_id": "x", "body": "Hi"}', "invalid_value", "body"),
        (jsonl([chat_line("x") | {"url": "/v1/embeddings"}]), "mismatched_endpoint", CHAT),
        (jsonl([chat_line("x") | {"method": "GET"}]), "invalid_method", "POST"),
        (jsonl([chat_line("x", "x" * 5000)]), "request_too_large", "max_body_bytes"),
        (b'{"custom_id": "x", "body": ' + b"[" * 200, "invalid_value", "max_json_depth"),
        (jsonl([chat_line("é")]).decode().encode("cp1252"), "invalid_encoding", "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_line_is_reported_with_its_number(plan, bad, code, cause):
    data = CLEAN + b"\r\n" + bad.rstrip() + b"\n" + jsonl([chat_line("z")])
    (problem,) = plan(data, max_body_bytes=1000)
    assert (problem.line, problem.code) == (5, code)
    assert cause in problem.message


def test_whole_file_problems_are_named_once(plan):
    for encoding in ("utf-16", "utf-16-be"):
        assert [problem.code for problem in plan(CLEAN.decode().encode(encoding))] == ["invalid_encoding"]
    assert [problem.code for problem in plan(b"\n\n")] == ["empty_file"]
    assert len(plan(b"no\n" * 1000)) == 100


@pytest.mark.slow
def test_a_file_may_have_50000_requests(plan):
    data = b"".join(b'{"custom_id":"%d","body":{}}\n' % number for number in range(50_001))
    assert [(problem.line, problem.code) for problem in plan(data)] == [(50_001, "too_many_tasks")]


def test_lines_that_share_a_prefix_become_neighbours(plan):
    draw = random.Random(0)
    rules = [draw.randbytes(500).hex() for _ in range(3)]
    documents = [draw.randbytes(300).hex() for _ in range(4)]
    lines = [
        chat_line(f"{r} {d} {question}", f"{rule} {document} {draw.randbytes(100).hex()}")
        for r, rule in enumerate(rules)
        for d, document in enumerate(documents)
        for question in range(200)
    ]
    draw.shuffle(lines)
    ids = [id for id, _ in plan(jsonl(lines))]
    assert len(set(ids)) == len(lines)
    assert len(list(groupby(ids, lambda id: id[:1]))) == 3
    assert len(list(groupby(ids, lambda id: id[:3]))) == 12


def test_line_is_held_to_the_limits_of_a_body_before_it_is_decoded(plan):
    dense = chat_line("b", "Hi") | {"body": {"messages": [{}] * 200_000}}
    (problem,) = plan(jsonl([LINES[0], dense]))
    assert problem.message.startswith("Line 2: The JSON has more objects and arrays")
    assert all("max_json_values" in problem.message for problem in plan(CLEAN, max_json_values=5))
