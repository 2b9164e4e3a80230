"""The text of a file, and the notes for what cannot be read."""

import base64

import pytest

from llm_server.api.fields import files
from llm_server.api.fields.files import FileReader
from tests.support.pdfs import pdf, slow_page


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.fixture(autouse=True)
def extractions(monkeypatch):
    """An empty cache, and the list of PDFs that have been parsed."""
    parsed, extract = [], files._extract
    monkeypatch.setattr(files, "_cache", files._TextCache())
    monkeypatch.setattr(files, "_extract", lambda data: parsed.append(data) or extract(data))
    return parsed


def test_a_pdf_is_parsed_once_for_each_account(extractions):
    data = pdf("Rent is due", "on Friday")
    assert FileReader("ann").text(data) == "Rent is due\n\non Friday"
    assert FileReader("ann").text(f"data:application/pdf;base64,{data}") == "Rent is due\n\non Friday"
    assert len(extractions) == 1
    FileReader("bob").text(data)
    assert len(extractions) == 2


def test_a_text_file_is_its_text():
    assert FileReader("ann").text(encoded("北京\r\n".encode("utf-8-sig"))) == "北京\r\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("A", "not base64"),
        ("é", "not base64"),
        (encoded(b"PK\x03\x04\xff"), "neither a PDF nor UTF-8"),
        (encoded(b"%PDF-1.7 and nothing else"), "damaged"),
        (pdf("Secret", password="x"), "locked"),
        (pdf(b""), "scan"),
    ],
    ids=["cut", "not-ascii", "zip", "damaged", "locked", "blank"],
)
def test_what_cannot_be_read_becomes_a_note_with_the_cause(data, cause):
    text = FileReader("ann").text(data)
    assert " omitted: " in text
    assert cause in text


def test_a_pdf_past_the_size_limit_is_not_opened(monkeypatch, extractions):
    monkeypatch.setattr(files, "MAX_PDF_BYTES", 100)
    assert "larger than" in FileReader("ann").text(pdf("Hi"))
    assert not extractions


def test_text_past_the_limit_is_cut_and_says_so(monkeypatch):
    monkeypatch.setattr(files, "MAX_PDF_TEXT_BYTES", 8)
    expected = "one\n\ntwo\n[rest of the PDF omitted: its text is longer than 8 bytes]"
    assert FileReader("ann").text(pdf("one", "two", "three")) == expected


@pytest.mark.slow
def test_a_slow_pdf_gives_the_pages_read_in_time_and_is_not_tried_again(monkeypatch, extractions):
    monkeypatch.setattr(files, "MAX_PDF_SECONDS", 5)
    data = pdf("Cover", slow_page())
    for _ in range(2):
        text = FileReader("ann").text(data)
        assert text == "Cover\n[rest of the PDF omitted: reading it took more than 5 seconds]"
    assert len(extractions) == 1


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["MAX_REQUEST_SECONDS", "MAX_REQUEST_CHARS"])
def test_a_request_has_a_limit_on_all_its_pdfs(monkeypatch, limit):
    monkeypatch.setattr(files, limit, 0.001)
    reader = FileReader("ann")
    assert reader.text(pdf("one")) == "one"
    assert "more PDFs than" in reader.text(pdf("two"))
    assert FileReader("ann").text(pdf("two")) == "two"


def test_the_cache_drops_what_was_used_least_recently(monkeypatch):
    monkeypatch.setattr(files, "_CACHE_BYTES", 25_000)
    cache = files._TextCache()
    for name in "abac":
        if not cache.get((name, b"")):
            cache.put((name, b""), name * 10_000)
    assert [name for name in "abc" if cache.get((name, b""))] == ["a", "c"]
