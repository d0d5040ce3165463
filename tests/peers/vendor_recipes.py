"""Compares what Toolway sends under the manual's recipes with what the vendors' SDKs send.

Usage: vendor_recipes.py FILE, where FILE has the `url` and `headers` of Toolway's request for each recipe, by its name.
"""

import json
import sys
from pathlib import Path

import anthropic
import httpx2
import openai
from openai.providers import bedrock


class Sent(BaseException):
    """Carries a request out of the SDK before anything leaves this process."""


def stop(request):
    raise Sent(request)


def client(make, **options):
    return make(http_client=httpx2.Client(transport=httpx2.MockTransport(stop)), **options)


def sent_by(call):
    try:
        call()
    except Sent as sent:
        return sent.args[0]
    raise AssertionError("nothing was sent")


def credentials(headers):
    return {name: headers[name] for name in ("authorization", "api-key", "x-api-key") if name in headers}


endpoint, messages = "https://resource.openai.azure.com", [{"role": "user", "content": "Hi"}]
azure = client(openai.AzureOpenAI, base_url=f"{endpoint}/openai/v1", api_version="v1", api_key="KEY")
dated = client(openai.AzureOpenAI, azure_endpoint=endpoint, api_version="2024-10-21", api_key="KEY")
runtime = client(openai.OpenAI, provider=bedrock(endpoint="runtime", region="us-east-1", api_key="KEY"))
mantle = client(anthropic.AnthropicBedrockMantle, aws_region="us-east-1", api_key="KEY")
calls = {
    "Azure OpenAI": lambda: azure.responses.create(model="m", input="Hi"),
    "Azure OpenAI, dated API": lambda: dated.chat.completions.create(model="DEPLOYMENT", messages=messages),
    "Bedrock, OpenAI's APIs": lambda: runtime.chat.completions.create(model="m", messages=messages),
    "Bedrock, Claude": lambda: mantle.messages.create(model="m", messages=messages, max_tokens=1),
}
ours = json.loads(Path(sys.argv[1]).read_bytes())
for name, call in calls.items():
    theirs = sent_by(call)
    # `v1` is the version that this API takes when none is named.
    url = str(theirs.url).removesuffix("?api-version=v1")
    assert ours[name]["url"] == url, f"{name}: {ours[name]['url']} != {url}"
    assert credentials(ours[name]["headers"]) == credentials(theirs.headers), name
print("checked")
