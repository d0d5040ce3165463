import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

const PAGES = ["source/console/**", "source/chat/chat.js"];

export default [
  js.configs.recommended,
  ...typescript.configs.recommended.map((config) => ({ ...config, files: ["*.ts"] })),
  { ignores: PAGES, languageOptions: { globals: globals.node } },
  { files: PAGES, languageOptions: { globals: globals.browser } },
];
