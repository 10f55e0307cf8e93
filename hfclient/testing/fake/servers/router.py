"""Hugging Face's serverless router."""

import dataclasses
import re
from collections.abc import Callable

from hfclient.testing.fake import retrieval
from hfclient.testing.fake.raw import RawResponse, document
from hfclient.testing.fake.script import RecordedRequest, ScriptItem
from hfclient.testing.fake.servers.openai import FakeOpenAI, FakeRoute, coded_error
from hfclient.types.json import Json


class FakeRouter(FakeOpenAI):
    """The router, with one provider for each task."""

    name = "router"

    def model_card(self) -> Json:
        return {**super().model_card(), "providers": [{"provider": "featherless-ai", "status": "live"}]}

    def post_routes(self) -> dict[str, FakeRoute]:
        routes = super().post_routes()
        routes["/featherless-ai/v1/completions"] = routes.pop("/v1/completions")
        return routes

    def handle(
        self, request: RecordedRequest, script: Callable[[RecordedRequest], ScriptItem]
    ) -> RawResponse:
        """It plays the Hub's list of providers too, and hf-inference's pipelines for any model."""
        if request.path.startswith("/api/models/"):
            offer = {"status": "live", "task": "feature-extraction"}
            return document({"inferenceProviderMapping": {"hf-inference": offer}})
        pipeline = re.sub(r"^/hf-inference/models/.+/pipeline/", "/pipeline/", request.path)
        return super().handle(dataclasses.replace(request, path=pipeline), script)

    def retrieval_routes(self) -> dict[str, Callable[[Json], RawResponse]]:
        return {"/pipeline/feature-extraction": self._extract, "/pipeline/text-ranking": self._rank}

    def truncates(self, body: Json) -> bool:
        return bool(body.get("truncate", True))

    def _extract(self, body: Json) -> RawResponse:
        texts, _ = self.fit_texts(body["inputs"], body)
        return document([retrieval.embed(text, body.get("dimensions")) for text in texts])

    def _rank(self, body: Json) -> RawResponse:
        query, (texts, _) = body["inputs"]["query"], self.fit_texts(body["inputs"]["texts"], body)
        scores = sorted(
            ((self.relevance(query, text), index) for index, text in enumerate(texts)), reverse=True
        )
        return document([{"score": score, "index": index} for score, index in scores])

    def serves(self, model: str) -> bool:
        return model.partition(":")[0] == self.model.partition(":")[0]

    def unknown_model(self, name: str) -> RawResponse:
        return coded_error("model_not_supported", "model", f"The requested model '{name}' is not supported.")

    def loading(self, method: str) -> RawResponse | None:
        if method != "POST":
            return None
        return coded_error("model_pending_deploy", "model", "The model is warming up.")
