"""A FastMCP server that is its own authorization server, with the official SDK's OAuth routes.

It requires a scope, and gives a new client none by default. It runs on FastMCP 3 with SDK 1, and on FastMCP 4 with SDK
2.

Usage: protected.py PORT
"""

import hashlib
import sys
from importlib.metadata import version

from fastmcp import FastMCP
from fastmcp.server.auth.providers.in_memory import InMemoryOAuthProvider
from fastmcp.server.dependencies import get_access_token
from mcp.server.auth.settings import ClientRegistrationOptions, RevocationOptions

port = int(sys.argv[1])
provider = InMemoryOAuthProvider(
    base_url=f"http://127.0.0.1:{port}",
    client_registration_options=ClientRegistrationOptions(enabled=True, valid_scopes=["tools"]),
    revocation_options=RevocationOptions(enabled=True),
    required_scopes=["tools"],
)
server = FastMCP("protected", auth=provider)


def major_version(package: str) -> int:
    return int(version(package).split(".")[0])


@server.tool
def about_token() -> dict:
    token = get_access_token()
    return {
        "digest": hashlib.sha256(token.token.encode()).hexdigest(),
        "scopes": token.scopes,
        "logins": len(provider.refresh_tokens),
        "fastmcp": major_version("fastmcp"),
        "sdk": major_version("mcp"),
    }


@server.tool
def expire_token() -> None:
    """Ends the caller's access token, and leaves its refresh token."""
    del provider.access_tokens[get_access_token().token]


server.run(transport="http", host="127.0.0.1", port=port, show_banner=False)
