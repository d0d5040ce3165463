// Generates a TypeScript client from each of `gateway.json` and `tools.json` in a folder. Then it compiles and runs
// use_clients.ts, and a program that is written from `cases.json`.
// Usage: node generate_clients.js FOLDER URL KEY
import assert from "node:assert/strict";
import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { createClient } from "@hey-api/openapi-ts";
import ts from "typescript";

const [folder] = process.argv.slice(2);
const read = (file) => readFileSync(`${folder}/${file}`, "utf8");

/** Generates a client, checks that it has every operation, and gives the function for each method and path. */
async function generate(name) {
  const output = { path: `${folder}/${name}`, module: { extension: ".js" } };
  await createClient({ input: `${folder}/${name}.json`, output, logs: { level: "silent", file: false } });
  const definition = /^export const (\w+) = .*?client\)(?:\.sse)?\.(\w+)<.*?url: '(.*?)'/gms;
  const found = read(`${name}/sdk.gen.ts`).matchAll(definition);
  const functions = new Map([...found].map(([, identifier, method, path]) => [`${method} ${path}`, identifier]));
  const paths = Object.entries(JSON.parse(read(`${name}.json`)).paths);
  const operations = paths.flatMap(([path, item]) => Object.keys(item).map((method) => `${method} ${path}`));
  assert.deepEqual([...functions.keys()].sort(), operations.sort());
  return functions;
}

/** The statements that call a tool with its good arguments, and that must not compile with its mistyped ones. */
function statements(call, { good, mistyped }) {
  const called = (body) => `${call}({ body: ${JSON.stringify(body)} })`;
  return [
    ...good.map((it) => `assert.deepEqual((await ${called(it)}).data?.structuredContent, ${JSON.stringify(it)});`),
    ...mistyped.map((it) => `// @ts-expect-error\nvoid (() => ${called(it)});`),
  ];
}

await generate("gateway");
const tools = await generate("tools");
const program = [
  'import assert from "node:assert/strict";',
  'import * as tools from "./tools/index.js";',
  ...JSON.parse(read("cases.json")).flatMap((it) => statements(`tools.${tools.get(`post ${it.path}`)}`, it)),
];
writeFileSync(`${folder}/cases.ts`, program.join("\n"));
writeFileSync(`${folder}/package.json`, JSON.stringify({ type: "module" }));
copyFileSync(`${import.meta.dirname}/use_clients.ts`, `${folder}/use_clients.ts`);

const compiler = ts.createProgram([`${folder}/use_clients.ts`, `${folder}/cases.ts`], {
  strict: true,
  skipLibCheck: true,
  module: ts.ModuleKind.NodeNext,
  target: ts.ScriptTarget.ES2022,
  typeRoots: [`${import.meta.dirname}/node_modules/@types`],
  types: ["node"],
});
const errors = [...ts.getPreEmitDiagnostics(compiler), ...compiler.emit().diagnostics];
assert.equal(errors.length, 0, ts.formatDiagnosticsWithColorAndContext(errors, ts.createCompilerHost({})));

// The first gives the clients their URL and key.
await import(`${folder}/use_clients.js`);
await import(`${folder}/cases.js`);
console.log("checked");
