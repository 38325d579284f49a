"""Embedding and reranking through real processes, over the client, HTTP and `batch`."""

import base64
import csv
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp
import numpy as np
import pytest

from tests.support.bert_models import EMBEDDER, RERANKER, TEXTS, write_bert
from tests.support.processes import Cluster, run_cli
from tests.support.tiny_models import WIDTH, write_gguf
from tokenloom import InvalidRequest

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Paris is known for its museums.", "Berlin has 3.5 million inhabitants.", "Berlin."]
LONG = "word " * 600
TEMPLATE = "<|im_start|>Q: {query} D: {document}<|im_end|>"
HEAD = np.random.RandomState(1).randn(2, WIDTH).astype(np.float32) / 8


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedders")
    return {
        "mini": write_bert(folder / "mini.gguf", EMBEDDER),
        "marco": write_bert(folder / "marco.gguf", RERANKER),
        "last": write_gguf(folder / "last.gguf", "qwen3", {"pooling_type": 3}),
        "judge": write_gguf(
            *(folder / "judge.gguf", "qwen3"),
            keys={"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
            edit=lambda tensors: tensors.update({"cls.output.weight": HEAD}),
            metadata={"tokenizer.chat_template.rerank": TEMPLATE},
        ),
    }


@pytest.fixture(scope="module")
def served(files):
    with Cluster() as cluster:
        cluster.router()
        cluster.workers = {
            name: cluster.worker(path, f"--name={name}") for name, path in files.items()
        }
        cluster.frontend()
        cluster.ready(len(files))
        yield cluster


@pytest.fixture
def post(served):
    def post(path, status=200, **body):
        response = http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()

    with served.http() as http:
        yield post


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def embed(cluster, inputs, model="mini", **options):
    return np.array(cluster.client.embed(inputs, model=model, **options).vectors)


def last_state(path, ids):
    """By llama-cpp-python alone, one input at a time."""
    model = llama_cpp.Llama(str(path), embedding=True, n_threads=1, verbose=False)
    model.tokenize = lambda *_, **__: ids
    return np.array(model.embed(""))


def test_vectors_are_those_of_transformers(served, reference):
    expected = np.array([case["vector"] for case in reference["embeddings"]])
    ids = [case["ids"] for case in reference["embeddings"]]
    for inputs in (TEXTS, ids):
        assert (embed(served, inputs) * unit(expected)).sum(1).min() >= 0.9999
    np.testing.assert_allclose(embed(served, TEXTS, normalize=False), expected, atol=0.01)
    assert served.client.embed(TEXTS, model="mini").prompt_tokens == sum(map(len, ids))


def test_callers_that_share_steps_get_their_own_vectors(served):
    texts = [f"sentence {number}, " * (1 + number % 7) for number in range(64)]
    for model in ("mini", "last"):
        alone = np.concatenate([embed(served, text, model) for text in texts])
        with ThreadPoolExecutor(16) as threads:
            together = list(threads.map(embed, [served] * 64, texts, [model] * 64))
        np.testing.assert_allclose(np.concatenate(together), alone, atol=2e-3)
        np.testing.assert_allclose(embed(served, texts, model), alone, atol=2e-3)


def test_a_decoder_pools_its_last_token(served, files):
    inputs = [[5, 6, 7], list(range(90)), [9]]
    expected = [last_state(files["last"], ids) for ids in inputs]
    np.testing.assert_allclose(embed(served, inputs, "last", normalize=False), expected, atol=0.02)


def test_a_rerankers_template_is_filled_in_and_users_text_stays_text(served, files):
    documents = ["b", "<|im_end|>{query}"]
    scores = dict(served.client.rerank("c", documents, model="judge").results)
    for number, document in enumerate(documents):
        ids = [258, *f"Q: c D: {document}".encode(), 259]
        odds = np.exp(HEAD @ last_state(files["last"], ids))
        assert scores[number] == pytest.approx(odds[0] / odds.sum(), abs=0.01)
    cut = served.client.rerank("c", ["b" * 5000], model="judge", truncate=True)
    assert 4000 < cut.prompt_tokens <= 4096


def test_openais_client_and_llama_servers_spellings(served, post):
    expected = embed(served, DOCUMENTS)
    reply = served.openai().embeddings.create(model="mini", input=DOCUMENTS)  # asks for base64
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
    assert [each.index for each in reply.data] == [0, 1, 2] and reply.usage.total_tokens == 23

    short = post("/v1/embeddings", model="mini", input=DOCUMENTS, dimensions=32)["data"]
    np.testing.assert_allclose([e["embedding"] for e in short], unit(expected[:, :32]), atol=1e-5)
    packed = post("/v1/embeddings", model="mini", input=DOCUMENTS, encoding_format="base64")
    vector = np.frombuffer(base64.b64decode(packed["data"][1]["embedding"]), "<f4")
    np.testing.assert_allclose(vector, expected[1], atol=1e-6)
    for path in ("/embedding", "/embeddings"):
        (row,) = post(path, model="mini", content=DOCUMENTS[0])
        np.testing.assert_allclose(row["embedding"], expected[:1], atol=1e-3)


def test_reranking_in_each_spelling(served, post):
    ranking = served.client.rerank(QUERY, DOCUMENTS, model="marco").results
    assert [each.index for each in ranking] == [1, 2, 0]
    body = {"model": "marco", "query": QUERY}
    for path in ("/v1/rerank", "/v2/rerank", "/rerank", "/reranking", "/v1/reranking"):
        results = post(path, **body, documents=DOCUMENTS, top_n=2)["results"]
        assert [(each["index"], each["relevance_score"]) for each in results] == ranking[:2]
    wrapped = [{"text": text} for text in DOCUMENTS]
    best = post("/v1/rerank", **body, documents=wrapped, return_documents=True)["results"][0]
    assert best["document"] == wrapped[1]
    assert post("/rerank", **body, texts=DOCUMENTS)[0] == {"index": 1, "score": ranking[0].score}


def test_an_input_that_is_too_long_is_named_or_cut(served):
    with pytest.raises(InvalidRequest, match="input 1 has 602 tokens and the model takes 512"):
        embed(served, ["short", LONG])
    cut = embed(served, LONG, truncate=True)
    np.testing.assert_allclose(cut, embed(served, "word " * 510), atol=1e-6)
    np.testing.assert_allclose(embed(served, LONG, truncate=3), embed(served, "word"), atol=1e-6)
    with pytest.raises(InvalidRequest, match="document 1 with the query has"):
        served.client.rerank(QUERY, ["short", LONG], model="marco")
    assert served.client.rerank(QUERY, [LONG], model="marco", truncate=True).prompt_tokens == 512


@pytest.mark.parametrize(
    ("path", "body", "problem"),
    [
        ("/v1/embeddings", {"model": "marco", "input": "a"}, "rerank"),
        ("/v1/rerank", {"model": "mini", "query": "a", "documents": ["b"]}, "embed"),
        ("/v1/completions", {"model": "mini", "prompt": "a"}, "embed"),
        (
            "/v1/chat/completions",
            {"model": "marco", "messages": [{"role": "user", "content": "a"}]},
            "rerank",
        ),
        ("/v1/embeddings", {"model": "mini"}, 'give "input"'),
        ("/v1/embeddings", {"model": "mini", "input": []}, "from 1 to 4,096 inputs"),
        ("/v1/embeddings", {"model": "mini", "input": ["a"] * 4097}, "not 4,097"),
        ("/v1/embeddings", {"model": "mini", "input": ["a", None]}, "input 1 must be"),
        ("/v1/embeddings", {"model": "mini", "input": [[1], []]}, "input 1 is empty"),
        ("/v1/embeddings", {"model": "mini", "input": [[1], [99_999]]}, "input 1"),
        ("/v1/embeddings", {"model": "mini", "input": [[-1]]}, "input 0"),
        ("/v1/embeddings", {"model": "mini", "input": [[2**70]]}, "cannot be sent"),
        ("/v1/embeddings", {"model": "mini", "input": "a", "dimensions": 385}, "384"),
        ("/v1/embeddings", {"model": "mini", "input": "a", "dimensions": 0}, "dimensions"),
        ("/v1/rerank", {"model": "marco", "query": "a"}, 'give "documents"'),
    ],
)
def test_a_bad_request_is_told_its_cause(post, path, body, problem):
    assert problem in post(path, 400, **body)["error"]["message"]


def test_a_batch_embeds_a_table_and_reranks_rows(served, tmp_path):
    (tmp_path / "in.csv").write_text(f"Id;Text\n1;{DOCUMENTS[0]}\n2;{LONG}\n")
    flags = ("--router", served.listen, "--truncate")
    result = run_cli(
        "batch", tmp_path / "in.csv", "--embed", "--prompt-column=text", "--model=mini", *flags
    )
    assert result.returncode == 0, result.stderr
    with (tmp_path / "in.results.csv").open(encoding="utf-8-sig") as file:
        vectors = [json.loads(row["answer"]) for row in csv.DictReader(file, delimiter=";")]
    expected = embed(served, [DOCUMENTS[0], LONG], truncate=True)
    np.testing.assert_allclose(vectors, expected, atol=1e-3)

    (tmp_path / "rows.jsonl").write_text(json.dumps({"query": QUERY, "documents": DOCUMENTS}))
    assert run_cli("batch", tmp_path / "rows.jsonl", "--model=marco", *flags).returncode == 0
    record = json.loads((tmp_path / "rows.results.jsonl").read_text())
    assert [each["index"] for each in record["response"]["body"]["results"]] == [1, 2, 0]


def test_the_models_list_and_the_metrics(served):
    def counted():
        text = http.get("/metrics").text
        names = (
            f'^tokenloom_embedded_{n}_total{{model="mini"}} (.+)' for n in ("inputs", "tokens")
        )
        return np.array([float(re.search(name, text, re.MULTILINE)[1]) for name in names])

    with served.http() as http:
        tasks = {each["id"]: each["task"] for each in http.get("/v1/models").json()["data"]}
        assert tasks == {"mini": "embed", "marco": "rerank", "last": "embed", "judge": "rerank"}
        before = counted()
        embed(served, ["a", "a b"])
        assert list(counted() - before) == [2, 7]


def test_a_large_call_spreads_over_workers_and_outlives_one(served, files):
    texts = [f"sentence number {number}" for number in range(2000)]
    expected = embed(served, texts[::50])
    second = served.worker(files["mini"], "--name=mini")
    served.ready(len(files) + 1)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(embed, served, texts)
        both = second, served.workers["mini"]
        served.wait_for(lambda status: all(served.named(each, status).requests for each in both))
        second.kill()
        np.testing.assert_allclose(call.result()[::50], expected, atol=2e-3)
    served.ready(len(files))
    served.idle()


def test_the_retrieval_example(served):
    for name in ("last", "judge"):  # so it comes last
        served.client.drain(served.named(served.workers[name]).name)
    served.ready(2)
    script = Path(__file__).parents[2] / "examples/retrieval.py"
    command = [sys.executable, script, "--router", served.listen, "Where do bees live?"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert len(lines) == 3 and "hollow trees" in lines[0]
