"""A FastMCP server that checks bearer tokens with FastMCP's own JWT verifier.

Usage: verifying.py PORT ISSUER
"""

import sys

from fastmcp import FastMCP
from fastmcp.server.auth.providers.jwt import JWTVerifier
from fastmcp.server.dependencies import get_access_token

port, issuer = int(sys.argv[1]), sys.argv[2]
verifier = JWTVerifier(
    jwks_uri=f"{issuer}/.well-known/jwks.json", issuer=issuer, audience=f"http://127.0.0.1:{port}/mcp"
)
server = FastMCP("verifying", auth=verifier)


@server.tool
def claims() -> dict:
    return get_access_token().claims


server.run(transport="http", host="127.0.0.1", port=port, show_banner=False)
