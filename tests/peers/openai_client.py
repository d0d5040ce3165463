"""Uses Toolway through the official OpenAI client, which checks each answer against its types.

Usage: openai_client.py URL KEY
"""

import sys

import openai

url, key = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, _strict_response_validation=True)
assert [model.id for model in client.models.list()] == ["p/big", "p/small"]

messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "?"}]}]
asked = {"model": "p/big", "messages": messages, "temperature": 0, "extra_body": {"toolway": {"servers": ["demo"]}}}
whole = client.chat.completions.create(**asked)
choice = whole.choices[0]
assert (choice.message.content, choice.finish_reason, whole.usage.total_tokens) == ("It is 42.", "stop", 30), whole

chunks = list(client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}))
text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
assert (text, chunks[-2].choices[0].finish_reason) == ("Let me see.\n\nIt is 42.", "stop"), chunks
assert chunks[-1].usage.total_tokens == 30

for model, stream, kind, cause in [
    ("none/m", False, openai.NotFoundError, "no provider"),
    ("wrong/m", False, openai.InternalServerError, "Incorrect API key"),
    ("wrong/m", True, openai.APIError, "Incorrect API key"),
]:
    try:
        list(client.with_options(max_retries=0).chat.completions.create(model=model, messages=messages, stream=stream))
    except kind as error:
        assert cause in error.message, error.message
    else:
        raise AssertionError(f"{model} was answered")
print("checked")
