// The link that `toolway dev` prints.
import { button, journey, open, sees, stage } from "./browser.js";

await journey(stage.link, async () => {
  await sees("built-in demo");
  await open("Calls");
  await button("mine.add").waitFor();
  await open("Tenants");
});
