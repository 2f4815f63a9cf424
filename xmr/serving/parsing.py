"""Parses requests, and describes them for OpenAPI.

FastAPI's own parameter handling costs more than a search does, and cannot accept both JSON and a form.
"""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any

import pydantic_core
from pydantic import BaseModel
from starlette.datastructures import UploadFile
from starlette.requests import Request

from xmr.core.errors import UserError
from xmr.data.item import MAX_IMAGES
from xmr.serving.uploads import MAX_BODY_BYTES

# In a form or a query string:
JSON_FIELDS = ("filter", "features", "metadata", "image_features", "text_features")
LIST_FIELDS = ("labels", "facets")  # a list even if given once
FIELD_ALIASES = {"label": "labels", "facet": "facets"}


async def parse_body[Schema: BaseModel](request: Request, schema: type[Schema]) -> tuple[Schema, list[bytes]]:
    """Return the fields of a JSON body or a multipart form, and the content of its images."""
    images: list[bytes] = []
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with request.form(max_files=MAX_IMAGES, max_part_size=MAX_BODY_BYTES) as form:
            pairs = []
            for name, value in form.multi_items():
                if name == "image" and "image" in schema.model_fields:
                    images.append(
                        await value.read() if isinstance(value, UploadFile) else decode_base64(value)
                    )
                else:
                    pairs.append((name, value))
            return parse_fields(pairs, schema), images
    # Any other Content-Type is read as JSON, since `curl -d` labels JSON as a URL-encoded form.
    fields = schema.model_validate_json(await request.body())
    return fields, [decode_base64(encoded) for encoded in ensure_list(getattr(fields, "image", None))]


def parse_fields[Schema: BaseModel](pairs: Iterable[tuple[str, Any]], schema: type[Schema]) -> Schema:
    """Parse a form or a query string, in which a repeated name is a list."""
    values_by_name: dict[str, list[str]] = {}
    for name, value in pairs:
        if not isinstance(value, str):
            raise UserError(f"Only `image` can be a file, but {name[:100]!r} is one.")
        values_by_name.setdefault(FIELD_ALIASES.get(name, name), []).append(value)
    return schema.model_validate(
        {name: _parse_field(name, values) for name, values in values_by_name.items()}
    )


def _parse_field(name: str, values: list[str]) -> Any:
    if name not in JSON_FIELDS:
        return values if len(values) > 1 or name in LIST_FIELDS else values[0]
    if len(values) > 1:
        raise UserError(f"Invalid {name}: it is given {len(values)} times. Send one JSON value.")
    try:
        return pydantic_core.from_json(values[0])
    except ValueError as error:
        raise UserError(f"Invalid {name}: in a form or a query string it must be JSON ({error}).") from error


def ensure_list(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def decode_base64(text: str) -> bytes:
    payload = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode(payload.encode().translate(None, b" \r\n"), altchars=b"-_", validate=True)
    except ValueError as error:
        raise UserError(
            "An image must be base64, a data URI or an upload. The server fetches no URL and opens no path."
        ) from error


def describe_body(schema: type[BaseModel]) -> dict[str, Any]:
    json_schema = schema.model_json_schema()
    content = {"application/json": {"schema": json_schema}}
    if "image" in json_schema["properties"]:
        properties = json_schema["properties"] | {"image": {"type": "string", "format": "binary"}}
        content["multipart/form-data"] = {"schema": {"type": "object", "properties": properties}}
    return {"requestBody": {"required": True, "content": content}}


def describe_parameters(schema: type[BaseModel]) -> dict[str, Any]:
    def describe_parameter(name: str, field: dict[str, Any]) -> dict[str, Any]:
        value = {"schema": field.get("anyOf", [field])[0]}
        parameter = {"name": name, "in": "query", "description": field.get("description", "")}
        return parameter | ({"content": {"application/json": value}} if name in JSON_FIELDS else value)

    properties = schema.model_json_schema()["properties"]
    return {"parameters": [describe_parameter(name, field) for name, field in properties.items()]}
