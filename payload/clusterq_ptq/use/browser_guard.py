"""A key in front of a web application that has no authentication of its own."""

import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, quote

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

_FORM = b"""<!doctype html>
<title>Key</title>
<form>
<label>The job's key: <input name="token" type="password" size="50" autofocus></label>
<button>Open</button>
</form>
"""


class BrowserGuard:
    """Refuses every request that lacks the key. It speaks WSGI.

    A script sends the key as a bearer token. A browser gives it once, as `?token=`, and gets it back as a cookie.
    """

    def __init__(self, app: "WSGIApplication", key: str, cookie_name: str) -> None:
        self._app, self._key, self._cookie_name = app, key, cookie_name

    def __call__(self, environ: "WSGIEnvironment", start_response: "StartResponse") -> Iterable[bytes]:
        cookie = f"{self._cookie_name}={self._key}"
        tokens = parse_qs(environ.get("QUERY_STRING", "")).get("token", [])
        if _is_among(self._key, tokens):
            # The key leaves the address bar. Two slashes would name another site.
            path = "/" + quote(environ.get("PATH_INFO", "").lstrip("/"), encoding="latin-1")
            headers = [("Location", path), ("Set-Cookie", f"{cookie}; Path=/; HttpOnly; SameSite=Lax")]
            start_response("303 See Other", [*headers, ("Content-Length", "0")])
            return []
        cookies = [item.strip() for item in environ.get("HTTP_COOKIE", "").split(";")]
        if _is_among(cookie, cookies) or _is_among(
            f"Bearer {self._key}", [environ.get("HTTP_AUTHORIZATION", "")]
        ):
            return self._app(environ, start_response)
        start_response(
            "401 Unauthorized", [("Content-Type", "text/html"), ("Content-Length", str(len(_FORM)))]
        )
        return [_FORM]


def _is_among(secret: str, given: list[str]) -> bool:
    return any(secrets.compare_digest(secret.encode(), item.encode(errors="replace")) for item in given)
