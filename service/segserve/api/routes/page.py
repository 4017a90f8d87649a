"""The try-it page and the API reference. Every URL in them is relative, and none leaves the server."""

from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from segserve.system.built_in import SAMPLE_PHOTO

_OWN = files("segserve.api") / "static"
_SWAGGER = files("fastapi_offline") / "static"
_FILES: dict[str, tuple[Traversable, str]] = {
    "/": (_OWN / "index.html", "text/html"),
    "/static/page.css": (_OWN / "page.css", "text/css"),
    "/static/docs.css": (_OWN / "docs.css", "text/css"),
    **{
        f"/static/{file.name}": (file, "text/javascript")
        for file in _OWN.iterdir()
        if file.name.endswith(".js")
    },
    "/static/sample.jpg": (SAMPLE_PHOTO, "image/jpeg"),
    "/docs": (_OWN / "docs.html", "text/html"),
    "/static/swagger-ui.css": (_SWAGGER / "swagger-ui.css", "text/css"),
    "/static/swagger-ui.js": (_SWAGGER / "swagger-ui-bundle.js", "text/javascript"),
}
PATHS = {*_FILES, "/openapi.json", "/docs/"}
_POLICY = (
    "default-src 'self'; img-src 'self' blob: data:; media-src blob:; "
    "style-src 'self' 'unsafe-inline'"
)
router = APIRouter(include_in_schema=False)


def _static(request: Request) -> Response:
    file, media_type = _FILES[request.scope["path"]]
    return Response(file.read_bytes(), 200, {"Content-Security-Policy": _POLICY}, media_type)


@router.get("/docs/")
def _to_docs() -> Response:
    return RedirectResponse("../docs")


for _path in _FILES:
    router.add_api_route(_path, _static)
