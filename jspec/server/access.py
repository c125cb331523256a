"""Who may call the server, and whose cached prefixes a request may reuse."""

import hashlib
import ipaddress
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import Request

from jspec.errors import JspecError
from jspec.server.bodies import Body
from jspec.server.errors import Refusal

ANY_ORIGIN = "*"


@dataclass(frozen=True)
class Access:
    keys: Sequence[str]
    origins: Sequence[str]  # of the web pages that may call
    host: str  # as the server was told to listen on it
    waived: bool  # whether it may be reached from anywhere, though it has no key

    @property
    def only_local(self) -> bool:
        return not self.keys and not self.waived

    def check_browser(self, request: Request) -> None:
        """A browser sends any page's requests, also to the user's own machine."""
        origin = request.headers.get("origin")
        if origin is not None and {origin.lower(), ANY_ORIGIN}.isdisjoint(self.origins):
            message = "Requests from this web page are refused; name it in --allowed-origins."
            raise Refusal(403, message, code="origin_not_allowed")
        # A page can make its own name point here. It then reads replies, and GET has no Origin.
        name = re.sub(r":\d*$", "", request.headers.get("host", "localhost")).strip("[]").lower()
        if self.only_local and not (_is_local_name(name) or name == self.host.lower()):
            message = "Call this server as localhost, or start it with --api-key or --no-api-key."
            raise Refusal(403, message, code="host_not_allowed")

    def client(self, request: Request) -> str:
        """Check the key, and return a name for the caller: its key's number, or its address."""
        if not self.keys:
            return request.client.host if request.client else ""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        # Anthropic's clients send the other header.
        given = token if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
        sent = given.encode("latin-1").strip()
        if not any(matches := [secrets.compare_digest(sent, key.encode()) for key in self.keys]):
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")
        return str(matches.index(True))

    def salt(self, request: Request, client: str, body: Body) -> str:
        """Return a salt that is equal only where all that names a request's sender is."""
        # Anyone can send this header, so it only divides the callers at one address further.
        forwarded = [] if self.keys else request.headers.getlist("x-forwarded-for")
        names = [client, forwarded, body.user, body.safety_identifier, body.cache_salt]
        return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def check_keys(given: Sequence[str]) -> list[str]:
    """Each value holds one key on each of its lines."""
    if not all(text.strip() for text in given):
        raise JspecError("--api-key is empty; give a key, or leave it out.")
    return [key.strip() for text in given for key in text.splitlines() if key.strip()]


def check_origins(given: Sequence[str]) -> list[str]:
    """Each value holds origins that are separated by commas, or vLLM's JSON list of them."""
    listed = ",".join(re.sub(r'^\s*\[(?=\s*")|(?<=")\s*]\s*$', "", text) for text in given)
    origins = [x.strip(' "').rstrip("/").lower() for x in listed.split(",")] if given else []
    for origin in origins:
        if origin != ANY_ORIGIN and not re.fullmatch(r"[a-z][a-z\d+.-]*://[^\s/*]+", origin):
            raise JspecError(
                f"--allowed-origins takes origins such as http://localhost:3000, or *, "
                f"not {origin!r}."
            )
    return origins


def _is_local_name(name: str) -> bool:
    """No DNS server can redirect these names, nor an address."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
