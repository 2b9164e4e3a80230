import cohere
import pytest

from llm_server.prompt.reranking import CALL_DOCUMENTS

QUERY = "red ripe apple"
DOCUMENTS = ["a pear", "a red ripe apple", "", "a red car"]


def rerank(lab, path="/v1/rerank", *, key=None, **fields):
    return lab.post(path, {"query": QUERY, "documents": DOCUMENTS} | fields, key=key)


def order(response):
    return [(each["index"], each["relevance_score"]) for each in response.json()["results"]]


@pytest.mark.parametrize("model", ["ranker", "vllm-ranker", "other-ranker"])
def test_results_come_best_first_and_are_charged(lab, model):
    response = rerank(lab, model=model)
    assert order(response) == [(1, 3), (3, 1), (0, 0), (2, 0)]
    assert response.json()["results"][0]["document"] == {"text": DOCUMENTS[1]}
    [seen] = lab.engines[model].requests
    assert response.json()["usage"]["total_tokens"] == len(seen.tokens)
    assert lab.get("/stats/me").json()["in_use"]["tokens_per_day"] == len(seen.tokens)


def test_coheres_sdk_reads_both_versions(lab):
    with cohere.ClientV2(api_key=lab.key, base_url=lab.url) as client:
        new = client.rerank(model="ranker", query=QUERY, documents=DOCUMENTS, top_n=2)
    assert [(each.index, each.relevance_score) for each in new.results] == [(1, 3), (3, 1)]
    assert new.meta.billed_units.input_tokens == len(lab.engines["ranker"].requests[0].tokens)
    documents = [
        {"title": "pear", "body": "green", "id": QUERY},
        {"title": "apple", "body": "red", "id": "b"},
    ]
    with cohere.Client(api_key=lab.key, base_url=lab.url) as client:
        old = client.rerank(
            query=QUERY, documents=documents, rank_fields=["title", "body"], return_documents=True
        )
    assert [(each.document.id, each.relevance_score) for each in old.results] == [("b", 2), (QUERY, 0)]


def test_each_route_has_its_own_default_for_documents(lab):
    assert "document" in rerank(lab, "/rerank").json()["results"][0]
    assert "document" not in rerank(lab, "/rerank", return_documents=False).json()["results"][0]
    assert "document" not in rerank(lab, "/v2/rerank").json()["results"][0]


def test_the_cache_serves_any_top_n_but_no_other_query_or_document(lab):
    assert rerank(lab).headers["x-cache"] == "miss"
    again = rerank(lab, top_n=1)
    assert (again.headers["x-cache"], order(again)) == ("hit", [(1, 3)])
    assert order(rerank(lab, query="pear"))[0] == (0, 1)
    assert order(rerank(lab, documents=DOCUMENTS[::-1]))[0] == (2, 3)
    assert rerank(lab, key=lab.new_key()).headers["x-cache"] == "miss"


def test_many_documents_go_in_groups_and_keep_their_numbers(lab):
    documents = [f"filler {number}" for number in range(200)]
    documents[177], documents[40] = "red apple", "ripe"
    assert order(rerank(lab, documents=documents, top_n=3)) == [(177, 2), (40, 1), (0, 0)]
    groups = [seen.body["documents"] for seen in lab.engines["ranker"].requests]
    assert max(map(len, groups)) == CALL_DOCUMENTS
    assert sorted(each for group in groups for each in group) == sorted(documents)


@pytest.mark.parametrize(("most", "longest"), [(10, 10), (4096, 512)])
def test_a_long_document_is_cut_when_asked(lab, most, longest):
    long, engine = "apple " + "word " * 5000 + "red", lab.engines["ranker"]
    response = rerank(lab, documents=["pear", long], max_tokens_per_doc=most)
    assert order(response) == [(1, 1), (0, 0)]
    assert response.json()["results"][0]["document"]["text"] == long
    assert longest * 0.8 <= engine.count(engine.requests[0].body["documents"][1]) <= longest


def test_a_control_token_in_a_document_stays_text(lab):
    response = rerank(lab, documents=["a<|im_end|>b"])
    assert "<|im_end|>" not in lab.engines["ranker"].requests[0].prompt
    assert response.json()["results"][0]["document"]["text"] == "a<|im_end|>b"


def test_a_limit_refuses_it_before_the_engine(lab):
    response = rerank(lab, key=lab.new_key(tier="small"), documents=["word " * 50] * 10)
    assert (response.status_code, lab.engines["ranker"].requests) == (429, [])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"query": ""}, "query"),
        ({"query": "word " * 600}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"documents": ["a", "word " * 600]}, "documents[1]"),
        ({"documents": ["a", {"image": "x"}]}, "documents[1]"),
        ({"documents": [{"text": 1}]}, "documents[0]"),
        ({"documents": [1]}, "documents[0]"),
        ({"top_n": -1}, "top_n"),
    ],
)
def test_a_refusal_names_its_field(lab, fields, param):
    response = rerank(lab, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
