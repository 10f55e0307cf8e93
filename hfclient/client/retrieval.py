"""`embed` and `rerank`."""

from hfclient.backends.base import read_whole
from hfclient.client.handle import ClientHandle
from hfclient.types.request import Request
from hfclient.types.retrieval import Embeddings, RankedDocument, Ranking


async def embed(handle: ClientHandle, texts: object, *, dimensions: object, truncate: object) -> Embeddings:
    listed = (texts,) if isinstance(texts, str) else tuple(texts)
    request = Request("embedding", texts=listed, dimensions=dimensions, truncate=truncate)
    event, meta = await read_whole(handle.chain(), request, handle.new_context())
    return Embeddings(event.vectors, event.chunk.usage, meta)


async def rerank(
    handle: ClientHandle, query: object, documents: object, *, top_n: object, truncate: object
) -> Ranking:
    request = Request("rerank", prompt=query, texts=tuple(documents), truncate=truncate)
    event, meta = await read_whole(handle.chain(), request, handle.new_context())
    results = sorted((RankedDocument(*pair) for pair in enumerate(event.scores)), key=lambda one: -one.score)
    return Ranking(results[:top_n], event.chunk.usage, meta)
