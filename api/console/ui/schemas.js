// Schemas for the console's own forms.

/**
 * @param {string} title
 * @param {string} [description]
 * @param {string} [example]
 */
export const text = (title, description, example) => ({ type: "string", title, description, examples: [example] });

/**
 * @param {string} title
 * @param {string} [description]
 */
export const texts = (title, description) => ({ type: "array", title, description, items: { type: "string" } });

export const NAME = text("Name", "Letters, digits, - and _.");
export const SECRET = {
  type: "string",
  format: "password",
  description: "It is never shown again.",
};
