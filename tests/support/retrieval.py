"""Servers of embeddings whose vectors tell which text they are for, and the real models' names."""

from hfclient.testing.fake.raw import document
from tests.support.fake import Answer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def numbered(count):
    return [f"text {number}" for number in range(count)]


def vector(text):
    return [float(text.split()[1]), 1.0]


def vectors(count):
    return [vector(text) for text in numbered(count)]


def openai_reply(values, **fields):
    data = [{"index": index, "embedding": value} for index, value in enumerate(values)]
    usage = {"prompt_tokens": 2 * len(values), "total_tokens": 2 * len(values)}
    return document({"data": data[::-1], "model": "m", "usage": usage} | fields)


def openai_embeddings(request):
    return openai_reply([vector(text) for text in request.body["input"]])


def play_tei(server, kind="embedding", batch=32, longest=100):
    """TEI 1.9, from its source. A text's tokens are its words."""
    info = {"model_id": "org/m", "version": "1.9.3", "model_type": {kind: {}}, "max_client_batch_size": batch}
    server.pages["/info"] = document(info)

    def refuse(status, error_type, message):
        return document({"error": message, "error_type": error_type}, status)

    def answer(request):
        if request.path not in ("/embed", "/rerank"):
            return Answer([], 404)
        texts = request.body["inputs" if request.path == "/embed" else "texts"]
        if (request.path == "/rerank") != (kind == "reranker"):
            wanted = "a re-ranker" if kind == "embedding" else "an embedding"
            return refuse(424, "Backend", f"Backend error: model is not {wanted} model")
        if len(texts) > batch:
            return refuse(422, "Validation", f"batch size {len(texts)} > maximum allowed batch size {batch}")
        most = max(len(text.split()) for text in texts)
        if most > longest and not request.body.get("truncate", True):
            message = f"Input validation error: `inputs` must have less than {longest} tokens. Given: {most}"
            return refuse(413, "Validation", message)
        if kind == "embedding":
            return document(list(map(vector, texts)), x_compute_tokens=str(2 * len(texts)))
        scores = [{"index": index, "score": vector(text)[0] % 50 / 50} for index, text in enumerate(texts)]
        return document(sorted(scores, key=lambda one: -one["score"]))

    return server.script(answer)
