"""Holds Toolway's requests, and the scripted model's answers, against the vendors' own SDK types.

Usage: vendor_types.py URL KEY FILE, where FILE has the requests that the model at URL has got.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import anthropic
import openai
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter


def settled(value):
    """pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict):
        return {key: settled(member) for key, member in value.items()}
    return [settled(item) for item in value] if isinstance(value, list | Iterator) else value


url, key, file = sys.argv[1:]
strict = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
gpt, claude = openai.OpenAI(base_url=f"{url}/v1", **strict), anthropic.Anthropic(base_url=url, **strict)
apis = {
    "openai_chat": (TypeAdapter(CompletionCreateParamsStreaming), gpt.chat.completions),
    "openai_responses": (TypeAdapter(ResponseCreateParamsStreaming), gpt.responses),
    "anthropic": (TypeAdapter(MessageCreateParamsStreaming), claude.messages),
}
for request in json.loads(Path(file).read_bytes()):
    params, api = apis[request.pop("kind")]
    # Validation drops what the type does not know, so equality shows that there is nothing of that kind.
    known = settled(params.validate_python(request))
    assert known == request, f"{known}\n!=\n{request}"
    assert list(api.create(**request))
print("checked")
