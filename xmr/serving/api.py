"""The HTTP routes."""

from __future__ import annotations

import asyncio
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pydantic_core
from fastapi import APIRouter, FastAPI, Request
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from xmr.core.errors import UserError
from xmr.data.item import Item
from xmr.search.query import Query, Selection, validate_fields
from xmr.serving import schemas
from xmr.serving.admission import AdmissionMiddleware
from xmr.serving.errors import handle_http_exception
from xmr.serving.parsing import describe_body, describe_parameters, parse_body, parse_fields
from xmr.serving.service import SearchService

PAGE_DIRECTORY = Path(__file__).parent / "page"
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'self'",
    "Cache-Control": "no-cache",
}

router = APIRouter(responses={status: {"model": schemas.ErrorResponse} for status in ("4XX", "5XX")})


class FastRoute(Route):
    """A Starlette route, which skips FastAPI's parameter handling."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = self  # for the metrics, as FastAPI's routes do
        await super().handle(scope, receive, send)


class PageFiles(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        """Require revalidation, or after an upgrade a browser could mix old and new modules."""
        response = super().file_response(*arguments, **options)
        response.headers.update(PAGE_HEADERS)
        return response


def create_app(service: SearchService) -> FastAPI:
    app = FastAPIOffline(
        title="xmr",
        version=version("xmr"),
        description="Search images by text and text by images.",
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        static_url="/docs/files",
        # The first two shadow their entries in `router`, which remain for OpenAPI.
        routes=[
            FastRoute("/search", search_items, methods=["POST"]),
            FastRoute("/v1/embeddings", create_embeddings, methods=["POST"]),
            *router.routes,
        ],
        exception_handlers={HTTPException: handle_http_exception},
    )
    app.state.service = service
    app.mount("/page", PageFiles(directory=PAGE_DIRECTORY))
    app.add_middleware(AdmissionMiddleware, keys=service.keys, metrics=service.metrics)
    openapi = app.openapi()
    openapi["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    openapi["security"] = [{"key": []}, {}]
    return app


def _get_service(request: Request) -> SearchService:
    service: SearchService = request.app.state.service
    return service


def _to_response(body: Any) -> Response:
    return Response(pydantic_core.to_json(body, inf_nan_mode="null"), media_type="application/json")


@router.post(
    "/search", response_model=schemas.SearchResponse, openapi_extra=describe_body(schemas.SearchRequest)
)
async def search_items(request: Request) -> Response:
    """Search by a text, an image or both, by an item's id, or by features."""
    query, images = await parse_body(request, schemas.SearchRequest)
    if len(images) > 1:
        raise UserError(f"A search takes one image, not {len(images)}.")
    return _to_response(await _get_service(request).search(query, *images))


@router.post(
    "/v1/embeddings",
    response_model=schemas.EmbeddingsResponse,
    openapi_extra=describe_body(schemas.EmbeddingsRequest),
)
async def create_embeddings(request: Request) -> Response:
    """OpenAI's embeddings API, for texts and for images."""
    body, _ = await parse_body(request, schemas.EmbeddingsRequest)
    return _to_response(await _get_service(request).create_embeddings(body))


@router.get("/search", response_model=schemas.SearchResponse, openapi_extra=describe_parameters(Query))
async def search_by_query_string(request: Request) -> Response:
    """Search by a text, by an item's id, or by features."""
    query = parse_fields(request.query_params.multi_items(), Query)
    return _to_response(await _get_service(request).search(query))


@router.get("/sample", response_model=schemas.SampleResponse, openapi_extra=describe_parameters(Selection))
async def sample_items(request: Request) -> Response:
    """Items spread evenly over the collection."""
    selection = parse_fields(request.query_params.multi_items(), Selection)
    return _to_response(await _get_service(request).sample_items(selection))


@router.get(
    "/items/{id:path}/image", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}}
)
async def get_thumbnail(request: Request, id: str) -> Response:
    """The thumbnail of the item's first image."""
    content = await _get_service(request).get_thumbnail(unquote(id))
    headers = {"ETag": f'"{zlib.crc32(content):x}-{len(content):x}"', "Cache-Control": "private, no-cache"}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type="image/jpeg")


@router.get("/items/{id:path}", response_model=schemas.ItemResponse)
async def get_item(request: Request, id: str) -> Response:
    return _to_response(await _get_service(request).get_item(unquote(id)))


@router.put(
    "/items/{id:path}", response_model=schemas.WriteResponse, openapi_extra=describe_body(schemas.ItemRequest)
)
async def put_item(request: Request, id: str) -> Response:
    """Add or replace an item. It is committed to storage before the response is sent."""
    body, images = await parse_body(request, schemas.ItemRequest)
    item = validate_fields(
        Item,
        id=unquote(id),
        images=images,
        texts=body.text or [],
        labels=body.labels,
        metadata=body.metadata,
        image_features=body.image_features or [],
        text_features=body.text_features or [],
    )
    return _to_response(await _get_service(request).put_item(item))


@router.delete("/items/{id:path}", response_model=schemas.WriteResponse)
async def delete_item(request: Request, id: str) -> Response:
    return _to_response(await _get_service(request).delete_item(unquote(id)))


@router.get("/health", response_model=dict[str, str])
async def check_health(request: Request) -> Response:
    """200 if a real search succeeds, otherwise 503."""
    await _get_service(request).check_health()
    return _to_response({"status": "ok"})


@router.get("/info", response_model=schemas.InfoResponse)
async def get_info(request: Request) -> Response:
    """The model version, the labels and fields, the limits, and any problems."""
    return _to_response(await asyncio.to_thread(_get_service(request).get_info))


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    content = await asyncio.to_thread(_get_service(request).metrics.render_text)
    return Response(content, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/", include_in_schema=False)
async def get_page() -> Response:
    return FileResponse(PAGE_DIRECTORY / "index.html", headers=PAGE_HEADERS)
