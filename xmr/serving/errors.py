"""Converts every exception to a JSON response, in the shape that OpenAI's clients parse."""

from __future__ import annotations

import logging
from http import HTTPStatus

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from xmr.core.errors import NotFound, RunError, TooLarge, UserError
from xmr.search.query import format_validation_error

# A subclass precedes its base class.
STATUS_BY_ERROR = {
    NotFound: 404,
    TooLarge: 413,
    ValidationError: 422,
    UserError: 400,
    RunError: 503,
    OSError: 503,
}
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

logger = logging.getLogger(__name__)


def build_error_response(error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    else:
        status = next((status for type_, status in STATUS_BY_ERROR.items() if isinstance(error, type_)), 500)
        message = format_validation_error(error) if isinstance(error, ValidationError) else str(error)
    if status == 500:
        logger.error("A request failed.", exc_info=error)
        message = f"The server failed with {type(error).__name__}: {error}"
    body = {"error": {"message": message, "type": HTTPStatus(status).name.lower()}}
    return JSONResponse(body, status, headers | HEADERS_BY_STATUS.get(status, {}))


async def handle_http_exception(_: Request, error: Exception) -> Response:
    return build_error_response(error)
