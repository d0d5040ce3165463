// The page in examples/chat.
import { button, field, journey, page, sees, stage } from "./browser.js";

await journey(stage.link, async () => {
  await page.context().addCookies([{ name: "user", value: "alices-account", url: stage.link }]);
  await button("Connect your tracker").click();
  await sees("Your tracker is connected");
  for (const [question, answer] of [
    ["Who am I?", "You are <b>signed in</b>."],
    ["And now?", "Still you."],
  ]) {
    await field("Message").fill(question);
    await button("Send").click();
    await sees(answer);
  }
  await sees("Calling whoami");
});
