// Completes tool loops with the AI SDK's OpenAI provider, each with one function of its own.
// Usage: node ai_sdk.js URL KEY
import assert from "node:assert/strict";

import { createOpenAI } from "@ai-sdk/openai";
import { generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

const [url, apiKey] = process.argv.slice(2);
const openai = createOpenAI({ baseURL: `${url}/v1`, apiKey });
const asked = [];
const lookup = tool({
  inputSchema: jsonSchema({ type: "object", properties: { order: { type: "integer" } }, required: ["order"] }),
  execute: ({ order }) => {
    asked.push(order);
    return "shipped";
  },
});

// The provider's default is the Responses API.
for (const model of [openai("p/m"), openai.chat("p/m")]) {
  for (const generate of [generateText, streamText]) {
    const prompt = "What does order 7 cost?";
    const result = await generate({ model, prompt, tools: { lookup }, stopWhen: stepCountIs(3), maxRetries: 0 });
    assert.deepEqual(JSON.parse(await result.text), { state: "shipped", total: 42 });
    assert.equal((await result.steps).length, 2);
  }
}
assert.deepEqual(asked, [7, 7, 7, 7]);
console.log("checked");
