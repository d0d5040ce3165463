"""A FastAPI service whose users sign in with OAuth, at an authorization server of its own.

The account to sign in as is in the cookie `user`.

Usage: notes_api.py PORT
"""

import base64
import hashlib
import secrets
import sys
from typing import Annotated
from urllib.parse import urlencode

import uvicorn
from fastapi import Cookie, FastAPI, Form, Header, HTTPException, Query, Response, Security, UploadFile
from fastapi.responses import RedirectResponse
from fastapi.security import OAuth2AuthorizationCodeBearer
from pydantic import BaseModel

CLIENT = ("gateway", "the-clients-secret")
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="

app = FastAPI(title="Notes", generate_unique_id_function=lambda route: route.name)
scheme = OAuth2AuthorizationCodeBearer("oauth/authorize", "oauth/token", scopes={"notes": "Read and write notes"})
codes: dict[str, tuple[str, str]] = {}
access_tokens: dict[str, str] = {}
refresh_tokens: dict[str, str] = {}


class Note(BaseModel):
    title: str
    stars: int | None = None
    replies: list["Note"] = []


notes: dict[str, dict[str, Note]] = {}


@app.get("/oauth/authorize", include_in_schema=False)
def authorize(redirect_uri: str, state: str, scope: str, code_challenge: str, user: Annotated[str, Cookie()]):
    if scope != "notes":
        raise HTTPException(400, "unknown scope")
    code = secrets.token_hex()
    codes[code] = (user, code_challenge)
    return RedirectResponse(f"{redirect_uri}?{urlencode({'code': code, 'state': state})}")


class TokenRequest(BaseModel):
    client_id: str
    client_secret: str
    code: str = ""
    code_verifier: str = ""
    refresh_token: str = ""


@app.post("/oauth/token", include_in_schema=False)
def issue_tokens(request: Annotated[TokenRequest, Form()]) -> dict[str, str]:
    proof = base64.urlsafe_b64encode(hashlib.sha256(request.code_verifier.encode()).digest()).decode().rstrip("=")
    user, challenge = codes.pop(request.code, None) or (refresh_tokens.pop(request.refresh_token, ""), proof)
    if not user or challenge != proof or (request.client_id, request.client_secret) != CLIENT:
        raise HTTPException(400, "invalid_grant")
    access, refresh = secrets.token_hex(), secrets.token_hex()
    access_tokens[access] = refresh_tokens[refresh] = user
    return {"access_token": access, "refresh_token": refresh, "token_type": "Bearer"}


def signed_in(token: Annotated[str, Security(scheme)]) -> str:
    if token not in access_tokens:
        raise HTTPException(401, "unknown token", {"WWW-Authenticate": "Bearer"})
    return access_tokens[token]


User = Annotated[str, Security(signed_in, scopes=["notes"])]


@app.put("/notes/{name}")
def put_note(user: User, name: str, note: Note) -> Note:
    """Saves a note under a name."""
    notes.setdefault(user, {})[name] = note
    return note


@app.get("/notes/{name}")
def get_note(user: User, name: str) -> Note:
    if name not in notes.get(user, {}):
        raise HTTPException(404, f"{user} has no such note")
    return notes[user][name]


@app.get("/notes/{name}/thumbnail", response_class=Response)
def get_thumbnail(user: User, name: str) -> Response:
    return Response(base64.b64decode(PIXEL), media_type="image/png")


@app.get("/whoami")
def whoami(
    user: User, tag: Annotated[list[str] | None, Query()] = None, x_trace: Annotated[str | None, Header()] = None
) -> dict[str, object]:
    return {"user": user, "tag": tag, "trace": x_trace}


@app.post("/attachments")
async def attach(user: User, files: list[UploadFile], caption: Annotated[str, Form()]) -> dict[str, object]:
    return {"caption": caption, "files": [[it.filename, it.content_type, (await it.read()).hex()] for it in files]}


@app.post("/feedback")
def give_feedback(user: User, text: Annotated[str, Form()], topics: Annotated[list[str], Form()]) -> list[object]:
    return [text, topics]


@app.delete("/tokens", status_code=204)
def expire_tokens(user: User) -> None:
    """Ends all access tokens, and leaves the refresh tokens."""
    access_tokens.clear()


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
