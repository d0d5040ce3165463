import { signIn } from "../client/session.js";
import { form } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { errorBox } from "../ui/feedback.js";
import { fields } from "../ui/fields.js";

/**
 * @param {() => Promise<void>} enter
 * @param {unknown} error Why this tab's previous token was rejected.
 */
export function signInPage(enter, error) {
  const description = "A tenant's key, a user's token or the operator's token. It is kept until this tab closes.";
  const token = { type: "string", format: "password", title: "Key or token", description };
  const given = fields({ properties: { token }, required: ["token"] });
  const earlier = error ? errorBox(error) : null;
  const submit = () => {
    earlier?.remove();
    signIn(given.read().token.trim());
    return enter();
  };
  return h(
    "main",
    "sign-in",
    h("h1", "brand", h("img", { src: "console/icon.svg", alt: "" }), "Toolway"),
    h("div", "card stack", earlier, form(given.element, "Sign in", submit)),
    h("small", {}, h("code", {}, "toolway dev"), " prints a link that signs you in."),
  );
}
