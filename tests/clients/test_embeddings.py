"""Trained all-MiniLM-L6-v2 beside Granite, on one server and under one memory cap."""

import os
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest
from capped import own_cgroup
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from server import Server

CAP_MIB = 1024
DOCUMENTS = [
    "The office is closed on public holidays.",
    "The lighthouse keeper's cat is called Marzipan.",
    "Invoices are due within thirty days.",
    "The ferry to the island leaves at 7:45 in the morning.",
]


@pytest.fixture(scope="module")
def both(granite, minilm, tmp_path_factory):
    """Where no control group can be made, the peak of the resident size stands for the cap."""
    home = tmp_path_factory.mktemp("home")
    (home / "models").mkdir()
    (home / "models/granite").symlink_to(granite)
    (home / "models/minilm").symlink_to(minilm)
    group, limit, _ = own_cgroup()
    cap = CAP_MIB if os.access(group, os.W_OK) and (group / limit).exists() else None
    flags = ["--device=cpu", *([] if cap else [f"--memory={CAP_MIB}MiB"])]
    with Server(None, home, *flags, cap_mib=cap) as server:
        yield server
        status = Path(f"/proc/{server.pid}/status").read_text()
        assert int(status.split("VmHWM:")[1].split()[0]) >> 10 <= CAP_MIB


def test_ollamas_package_embeds_and_cuts_only_when_told(both):
    client = ollama.Client(both.url)
    reply = client.embed("minilm", [*DOCUMENTS, "When does the boat go?"])
    *documents, question = np.array(reply.embeddings)
    assert np.argmax(documents @ question) == 3
    assert question.shape == (384,) and np.linalg.norm(question) == pytest.approx(1, abs=1e-5)
    assert reply.prompt_eval_count > 40
    single = client.embeddings("minilm", DOCUMENTS[0]).embedding
    assert single == pytest.approx(documents[0], abs=1e-6)
    assert client.show("minilm").capabilities == ["embedding"]

    long = " ".join(DOCUMENTS * 20)
    with pytest.raises(ollama.ResponseError, match="`input` is too long.*truncate"):
        client.embed("minilm", long)
    cut = client.embed("minilm", [long, f"{long} More."], truncate=True).embeddings
    assert cut[0] == cut[1]


def test_openais_package_gets_the_same_vectors_in_either_encoding(both):
    embeddings = openai.OpenAI(base_url=f"{both.url}/v1", api_key="none").embeddings
    packed = embeddings.create(model="minilm", input=DOCUMENTS)
    plain = embeddings.create(model="minilm", input=DOCUMENTS[2], encoding_format="float")
    assert [it.index for it in packed.data] == [0, 1, 2, 3]
    assert np.array_equal(*np.float32([packed.data[2].embedding, plain.data[0].embedding]))
    assert packed.usage.total_tokens > plain.usage.prompt_tokens > 0
    with pytest.raises(openai.BadRequestError, match="makes no embeddings"):
        embeddings.create(model="granite", input="Hi")


def test_langchain_answers_a_question_over_documents_and_the_chat_keeps_its_cache(both):
    embeddings = OllamaEmbeddings(model="minilm", base_url=both.url)
    retriever = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).as_retriever(
        search_kwargs={"k": 1}
    )
    chain = (
        {"text": retriever | (lambda found: found[0].page_content), "q": RunnablePassthrough()}
        | ChatPromptTemplate.from_template("{text}\n\nAnswer briefly: {q}")
        | ChatOllama(model="granite", base_url=both.url, temperature=0, num_predict=24)
        | StrOutputParser()
    )
    question = "What is the name of the keeper's pet?"
    assert "Marzipan" in chain.invoke(question)
    cached, sent = both.metric("cached_tokens_total"), both.metric("prompt_tokens_total")
    assert "Marzipan" in chain.invoke(question)
    assert both.metric("cached_tokens_total") - cached == sent - 1
    assert "from disk" not in "".join(both.log)
    loaded = {it.model for it in ollama.Client(both.url).ps().models}
    assert loaded == {"granite:latest", "minilm:latest"}
