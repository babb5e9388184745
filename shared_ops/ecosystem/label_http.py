"""MONAI Label's web app, restricted to local origins; by default it accepts any origin."""

from typing import Any
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from monailabel.app import app

from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError

_LOCAL_HOSTS = {"127.0.0.1", "localhost"}


@app.middleware("http")
async def reject_nonlocal_request(request: Request, call_next: Any) -> Response:
    origin = urlsplit(request.headers.get("origin", "http://localhost")).hostname
    if {origin, request.url.hostname} <= _LOCAL_HOSTS:
        return await call_next(request)
    return Response("The Host and Origin headers must be 127.0.0.1 or localhost.", 403)


@app.exception_handler(UsageError)
@app.exception_handler(ImageError)
async def report_user_error(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, 422)
