"""OpenAI's paths, keys, errors and catalogue, and where Azure's differ."""

from __future__ import annotations

import re
from collections.abc import Iterable
from urllib.parse import quote

from ...bodies.fingerprint import Json
from ...errors import Fault
from ..base import Alias, Dialect, RouteKind, Service
from ..endpoint import RouteAddress
from ..state import Reference
from ..values import objs, text_of
from . import discounts, state
from .embeddings import Embeddings, is_google
from .generation import Chat, Completions, Images, Responses
from .lookups import InputTokens, Moderations, Rerank, RerankV2
from .passed import PASSED
from .refusals import OpenAIRefusals

_AZURE_PATH = re.compile(r"/openai(?:/v1|/deployments/(?P<deployment>[^/]+))?(?P<rest>/.+)")
# Azure wants the deployment in these paths. Its others name it in the body, or have none.
_BY_DEPLOYMENT = ("/chat/completions", "/completions", "/embeddings", "/images/", "/audio/")


class OpenAI(Dialect):
    name = "openai"
    kinds = (
        RouteKind(name="openai", base_url_hint="usually ends in /v1"),
        # Azure's catalogue names models, while callers name deployments.
        RouteKind(name="azure", lists_models=False, gen_ai_name="azure.ai.openai"),
    )
    endpoints = (
        *(Chat(), Responses(), Embeddings(), Images(), Completions()),
        *(Moderations(), InputTokens(), Rerank(), RerankV2()),
    )
    passed = PASSED
    refusals = OpenAIRefusals()
    service = Service(
        host="api.openai.com",
        base_url="https://api.openai.com/v1",
        key_variables=("OPENAI_API_KEY",),
    )
    key_headers = ("api-key",)
    timeout_headers = ("x-stainless-read-timeout", "x-stainless-timeout")
    forward_headers = ("openai-beta",)
    tiers = ("flex", "batch")
    route_parameters = ("api-version",)

    def alias(self, path: str) -> Alias | None:
        azure = _AZURE_PATH.fullmatch(path)
        if azure is None:
            return None
        return Alias(path=f"/v1{azure['rest']}", model=azure["deployment"])

    def references(self, body: Json) -> Iterable[Reference]:
        return state.references(body)

    def check_route(self, route: RouteAddress) -> None:
        if route.kind == "azure" and not route.api_version:
            raise ValueError("an azure route needs api_version")

    def is_service_path(self, path: str) -> bool:
        return False  # Here the version is part of a route's address, so the path must be kept.

    def bad_key_statuses(self, route: RouteAddress) -> tuple[int, ...]:
        return (400, 401) if is_google(route) else (401,)

    def usual_tiers(self, route: RouteAddress) -> tuple[str, ...]:
        return discounts.tiers_at(route)

    def max_batch_inputs(self, route: RouteAddress) -> int:
        return 100 if is_google(route) else super().max_batch_inputs(route)

    def address(self, route: RouteAddress, path: str, model: str, stream: bool) -> str:
        base, tail = route.base_url.rstrip("/"), path.removeprefix("/v1")
        if path == RerankV2.path:
            return base.removesuffix("/v1").removesuffix("/v2") + path
        if route.kind != "azure":
            return base + tail
        by_deployment = model and tail.startswith(_BY_DEPLOYMENT)
        deployment = f"/deployments/{quote(model, safe='')}" if by_deployment else ""
        return f"{base}/openai{deployment}{tail}?api-version={route.api_version}"

    def credentials(self, route: RouteAddress, key: str) -> dict[str, str]:
        return {"api-key": key} if route.kind == "azure" else {"authorization": f"Bearer {key}"}

    def error(self, fault: Fault) -> Json:
        kind = "invalid_request_error" if fault.http_status < 429 else "carpool_error"
        return {
            "error": {"message": fault.message, "type": kind, "param": None, "code": fault.code}
        }

    def prompt(self, model: str, text: str, temperature: float | None) -> tuple[str, Json]:
        body: Json = {"model": model, "messages": [{"role": "user", "content": text}]}
        return Chat.path, body if temperature is None else body | {"temperature": temperature}

    def embed(self, model: str, texts: list[str], dimensions: int | None) -> tuple[str, Json]:
        width = {"dimensions": dimensions} if dimensions else {}
        return Embeddings.path, {"model": model, "input": texts, **width}

    def catalogue_address(self, route: RouteAddress, page: str) -> str:
        return f"{route.base_url.rstrip('/')}/models"

    def catalogue_page(self, data: Json) -> tuple[dict[str, Json], str]:
        entries = objs(data["data"])
        return {text_of(each.get("id")).removeprefix("models/"): each for each in entries}, ""

    def model(self, name: str, entry: Json) -> Json:
        return {"object": "model", "created": 0, "owned_by": "carpool"} | entry | {"id": name}

    def listing(self, models: dict[str, Json]) -> Json:
        return {
            "object": "list",
            "data": [self.model(name, entry) for name, entry in models.items()],
        }
