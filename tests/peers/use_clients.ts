// Uses Toolway through the clients that generate_clients.js has made beside a copy of this file.
import assert from "node:assert/strict";
import { client as gatewayClient } from "./gateway/client.gen.js";
import * as gateway from "./gateway/index.js";
import { client as toolsClient } from "./tools/client.gen.js";
import * as tools from "./tools/index.js";

const [folder, baseUrl, auth] = process.argv.slice(2);
gatewayClient.setConfig({ baseUrl, auth });
toolsClient.setConfig({ baseUrl, auth });

async function useGateway() {
  const saved = await gateway.putServer({ path: { server: "demo" }, body: { builtin: "demo" } });
  assert.equal(saved.data?.name, "demo");
  assert((await gateway.listTools()).data?.data.some((tool) => tool.alias === "demo__now"));
  const described = await gateway.describeTools({ query: { servers: ["demo", "shop"] } });
  assert.equal(Object.keys(described.data?.paths ?? {}).length, 4);

  const sum = { path: { server: "everything", tool: "get-sum" }, body: { a: 2, b: 40 } };
  const { data: result } = await gateway.callTool(sum);
  assert(result && "content" in result);
  assert.match(result.content?.[0].text ?? "", /42/);
  const { data: begun } = await gateway.callTool({ ...sum, headers: { Prefer: "respond-async" } });
  assert(begun && "id" in begun);
  assert.equal((await gateway.getCall({ path: { id: begun.id }, query: { wait: 30 } })).data?.status, "succeeded");
  assert.equal((await gateway.callTool({ path: { server: "everything", tool: "nothing" } })).error?.code, "not_found");

  const { data: run } = await gateway.createRun({ body: { model: "p/m", input: "Hi.", servers: ["demo"] } });
  assert.equal(run?.output_text, "Hello.");
  const events: unknown[] = [];
  const { stream } = await gateway.streamRunEvents({ path: { id: run.id }, onSseEvent: (it) => events.push(it.event) });
  for await (const data of stream) assert.equal(typeof data, "object");
  assert.deepEqual(events.filter(Boolean), ["run.started", "round.started", "message.completed", "run.completed"]);

  const config = JSON.stringify({ mcpServers: { imported: { url: `${baseUrl}/unused`, disabled: true } } });
  const imported = await gateway.importServers({ body: new Blob([`// A comment.\n${config}`]) });
  assert.equal(imported.data?.data[0].name, "imported");

  // @ts-expect-error A run needs an input.
  assert.equal((await gateway.createRun({ body: { model: "p/m" } })).error?.code, "invalid_request");
  // @ts-expect-error There is no such scope.
  assert.equal((await gateway.createKey({ body: { scopes: ["all"] } })).error?.code, "invalid_request");
}

async function useRealTools() {
  const weather = await tools.everythingGetStructuredContent({ body: { location: "Chicago" } });
  assert.equal(weather.data?.structuredContent?.humidity satisfies number | undefined, 82);
  assert((await tools.everythingGetTinyImage()).data?.content?.some((block) => block.mimeType === "image/png"));
  const read = await tools.filesReadTextFile({ body: { path: `${folder}/package.json` } });
  assert.match(read.data?.structuredContent?.content ?? "", /module/);
  assert((await tools.filesReadTextFile({ body: { path: `${folder}/nothing` } })).data?.isError);

  const body: tools.ShopOrderInput = {
    items: [{ name: "bicycle", cents: 500, parts: [{ name: "bell", cents: 1 }] }],
    payment: { kind: "voucher", code: "x" },
    speed: "express",
  };
  const order = () => tools.shopOrder({ body, headers: { "Idempotency-Key": "once" }, throwOnError: true });
  const [first, again] = [await order(), await order()];
  assert.equal(first.response.headers.get("Toolway-Call-Id"), again.response.headers.get("Toolway-Call-Id"));
  const receipt = first.data.structuredContent;
  assert.deepEqual([receipt?.cents, receipt?.items[0].parts?.[0].name, receipt?.speed], [501, "bell", "express"]);
  // @ts-expect-error A receipt has no such member.
  assert.equal(receipt?.dollars, undefined);

  // @ts-expect-error The city is not one of the tool's.
  const nowhere = await tools.everythingGetStructuredContent({ body: { location: "Atlantis" } });
  assert.equal(nowhere.error?.errors?.[0].pointer, "/location");
  // @ts-expect-error A card has a number, and no code.
  const unpaid = await tools.shopOrder({ body: { ...body, payment: { kind: "card", code: "x" } } });
  assert.equal(unpaid.error?.code, "invalid_arguments");

  const waiting = await tools.shopRefund({ body: { cents: 5 }, headers: { "Toolway-User": "ada" } });
  const action = waiting.error?.actions?.[0];
  assert.equal(action?.user, "ada");
  const answered = await gateway.answerAction({ path: { id: action.id }, body: { approve: true } });
  assert.equal(answered.data?.status, "approved");
}

await useGateway();
await useRealTools();
