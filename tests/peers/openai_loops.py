"""Completes tool loops with the official OpenAI client and the Agents SDK, each with one function of its own.

Usage: openai_loops.py URL KEY
"""

import asyncio
import json
import sys

import agents
import openai
import pydantic

url, key = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)
QUESTION = {"role": "user", "content": "What does order 7 cost?"}
ANSWER = '{"state": "shipped", "total": 42}'
asked = []


class Lookup(pydantic.BaseModel):
    order: int


class Answer(pydantic.BaseModel):
    state: str
    total: int


def lookup(order: int) -> str:
    """Finds an order."""
    asked.append(order)
    return "shipped"


def chat(stream):
    def turn(messages):
        tools = [openai.pydantic_function_tool(Lookup, name="lookup")]
        request = {"model": "p/m", "messages": messages, "tools": tools}
        if not stream:
            return client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    first = turn([QUESTION])
    [call] = first.message.tool_calls
    assert first.finish_reason == "tool_calls", first
    result = {"role": "tool", "tool_call_id": call.id, "content": lookup(**json.loads(call.function.arguments))}
    return turn([QUESTION, first.message, result]).message.content


def responses(stream, by_id):
    def turn(**request):
        request |= {"model": "p/m", "tools": [openai.pydantic_function_tool(Lookup, name="lookup")]}
        if not stream:
            return client.responses.parse(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()

    first = turn(input=[QUESTION])
    [call] = [item for item in first.output if item.type == "function_call"]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": lookup(call.parsed_arguments.order)}
    if by_id:
        return turn(input=[result], previous_response_id=first.id).output_text
    return turn(input=[QUESTION, *first.output, result]).output_text


async def with_agents_sdk():
    agents.set_tracing_disabled(True)
    own_client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        tools = [agents.function_tool(lookup)]
        agent = agents.Agent(
            "shop", instructions="Help.", model=kind("p/m", own_client), tools=tools, output_type=Answer
        )
        whole = await agents.Runner.run(agent, QUESTION["content"])
        streamed = agents.Runner.run_streamed(agent, QUESTION["content"])
        async for _ in streamed.stream_events():
            pass
        assert whole.final_output == streamed.final_output == Answer(state="shipped", total=42)


for streams in (False, True):
    assert chat(streams) == responses(streams, by_id=False) == responses(streams, by_id=True) == ANSWER
asyncio.run(with_agents_sdk())
assert asked == [7] * 10, asked
print("checked")
