import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

export default [
  js.configs.recommended,
  ...typescript.configs.recommended.map((config) => ({ ...config, files: ["*.ts"] })),
  { ignores: ["source/console/**"], languageOptions: { globals: globals.node } },
  { files: ["source/console/**"], languageOptions: { globals: globals.browser } },
];
