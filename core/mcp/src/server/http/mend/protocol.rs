//! The shapes of MCP's definitions and results. They combine the requirements of the TypeScript and Python SDKs, in
//! versions 1 and 2.

use super::shape::{
    Fallback::{Copy, Omit, Reject, Spell, Use},
    Member,
    Shape::{self, Custom, Flag, Fraction, Integer, List, Object, Text, Time, Word},
    Verdict,
};
use crate::RawJson;

const MAX_COMPLETIONS: usize = 100;

const ROLE: Shape = Word(&["user", "assistant"]);
const META: Member = ("_meta", Object(&[]), Omit);
const TITLE: Member = ("title", Text, Omit);
const DESCRIPTION: Member = ("description", Text, Omit);
const MIME_TYPE: Member = ("mimeType", Text, Omit);
const ICON: Shape = Object(&[
    ("src", Text, Reject),
    MIME_TYPE,
    ("sizes", List(&Text), Omit),
    ("theme", Word(&["light", "dark"]), Omit),
]);
const ICONS: Member = ("icons", List(&ICON), Omit);
const ANNOTATIONS: Member = (
    "annotations",
    Object(&[("audience", List(&ROLE), Omit), ("priority", Fraction, Omit), ("lastModified", Time, Omit)]),
    Omit,
);

const INPUT_SCHEMA: Shape = Object(&[
    ("type", Word(&["object"]), Use(r#""object""#)),
    ("$schema", Text, Omit),
    ("properties", Custom(judge_properties), Omit),
    ("required", List(&Text), Omit),
]);
const HINTS: Shape = Object(&[
    TITLE,
    ("readOnlyHint", Flag, Omit),
    ("destructiveHint", Flag, Omit),
    ("idempotentHint", Flag, Omit),
    ("openWorldHint", Flag, Omit),
]);
pub(super) const TOOL: Shape = Object(&[
    ("name", Text, Reject),
    TITLE,
    DESCRIPTION,
    ("inputSchema", INPUT_SCHEMA, Use(r#"{"type":"object"}"#)),
    ("outputSchema", Object(&[]), Omit),
    ("annotations", HINTS, Omit),
    ("execution", Object(&[("taskSupport", Word(&["required", "optional", "forbidden"]), Omit)]), Omit),
    ICONS,
    META,
]);

const ARGUMENT: Shape = Object(&[("name", Text, Reject), TITLE, DESCRIPTION, ("required", Flag, Omit)]);
pub(super) const PROMPT: Shape =
    Object(&[("name", Text, Reject), TITLE, DESCRIPTION, ("arguments", List(&ARGUMENT), Omit), ICONS, META]);
pub(super) const RESOURCE: Shape = Object(&[
    ("uri", Text, Reject),
    ("name", Text, Copy("uri")),
    ("size", Integer, Omit),
    TITLE,
    DESCRIPTION,
    MIME_TYPE,
    ANNOTATIONS,
    ICONS,
    META,
]);
pub(super) const TEMPLATE: Shape = Object(&[
    ("uriTemplate", Text, Reject),
    ("name", Text, Copy("uriTemplate")),
    TITLE,
    DESCRIPTION,
    MIME_TYPE,
    ANNOTATIONS,
    ICONS,
    META,
]);
/// The members of a list's result other than its items.
pub(super) const PAGE: Shape = Object(&[("nextCursor", Text, Omit), META]);

const URI: Member = ("uri", Text, Use(r#""about:blank""#));
const TEXT_CONTENTS: Shape = Object(&[URI, MIME_TYPE, META, ("text", Text, Spell)]);
const BLOB_CONTENTS: Shape = Object(&[URI, MIME_TYPE, META]);
const CONTENTS: Shape = Custom(judge_contents);
const TEXT_BLOCK: Shape = Object(&[("text", Text, Spell), ANNOTATIONS, META]);
const MEDIA_BLOCK: Shape =
    Object(&[("data", Text, Reject), ("mimeType", Text, Use(r#""application/octet-stream""#)), ANNOTATIONS, META]);
const RESOURCE_BLOCK: Shape = Object(&[("resource", CONTENTS, Reject), ANNOTATIONS, META]);
const BLOCK: Shape = Custom(judge_block);
const MESSAGE: Shape =
    Object(&[("role", ROLE, Use(r#""user""#)), ("content", BLOCK, Use(r#"{"type":"text","text":""}"#))]);

pub(super) const TOOL_RESULT: Shape =
    Object(&[("content", Custom(judge_content), Use("[]")), ("isError", Flag, Omit), META]);
pub(super) const PROMPT_RESULT: Shape = Object(&[("messages", List(&MESSAGE), Use("[]")), DESCRIPTION, META]);
pub(super) const RESOURCE_RESULT: Shape = Object(&[("contents", List(&CONTENTS), Use("[]")), META]);
const COMPLETION: Shape =
    Object(&[("values", Custom(judge_completions), Use("[]")), ("total", Integer, Omit), ("hasMore", Flag, Omit)]);
pub(super) const COMPLETION_RESULT: Shape = Object(&[("completion", COMPLETION, Use(r#"{"values":[]}"#)), META]);
pub(super) const ERROR: Shape = Object(&[("code", Integer, Use("-32603")), ("message", Text, Spell)]);

pub(super) const IDENTITY: Shape =
    Object(&[("name", Text, Spell), ("version", Text, Spell), TITLE, DESCRIPTION, ("websiteUrl", Text, Omit), ICONS]);
const LIST_CAPABILITY: Shape = Custom(judge_capability);
pub(super) const CAPABILITIES: Shape = Object(&[
    ("tools", LIST_CAPABILITY, Omit),
    ("resources", LIST_CAPABILITY, Omit),
    ("prompts", LIST_CAPABILITY, Omit),
]);

fn judge_capability(capability: &RawJson) -> Verdict {
    const SETTINGS: Shape = Object(&[("listChanged", Flag, Omit), ("subscribe", Flag, Omit)]);
    if capability.as_str() == "true" { Verdict::Mended(RawJson::empty_object()) } else { SETTINGS.judge(capability) }
}

/// Checks an input schema's `properties`. A property whose value is not a schema is kept, with `{}` as its schema.
fn judge_properties(properties: &RawJson) -> Verdict {
    if !properties.is_object() {
        return Verdict::Unusable;
    }
    let is_schema = |value: &RawJson| matches!(value.as_bytes()[0], b'{' | b't' | b'f');
    let members = properties.members();
    if members.iter().all(|(_, value)| is_schema(value)) {
        return Verdict::Fits;
    }
    let mend = |(name, value)| (name, if is_schema(&value) { value } else { RawJson::empty_object() });
    Verdict::Mended(members.into_iter().map(mend).collect())
}

fn judge_contents(contents: &RawJson) -> Verdict {
    let is_blob = contents.get("blob").is_some_and(|blob| matches!(Text.judge(&blob), Verdict::Fits));
    if is_blob { BLOB_CONTENTS.judge(contents) } else { TEXT_CONTENTS.judge(contents) }
}

/// Checks a tool result's `content`. A single block or string is wrapped in an array.
fn judge_content(content: &RawJson) -> Verdict {
    const BLOCKS: Shape = List(&BLOCK);
    match content.as_bytes()[0] {
        b'{' | b'"' => Verdict::Mended(BLOCKS.mend(RawJson::array([content.clone()]))),
        _ => BLOCKS.judge(content),
    }
}

/// Checks a content block. A block of an unknown type passes unchanged. A value that is not a usable block becomes a
/// text block, so that no data is lost.
fn judge_block(block: &RawJson) -> Verdict {
    let verdict = match block.get("type").as_ref().and_then(RawJson::text).as_deref() {
        Some("text") => TEXT_BLOCK.judge(block),
        Some("image" | "audio") => MEDIA_BLOCK.judge(block),
        Some("resource") => RESOURCE_BLOCK.judge(block),
        Some("resource_link") => RESOURCE.judge(block),
        Some(_) => Verdict::Fits,
        None => Verdict::Unusable,
    };
    if !matches!(verdict, Verdict::Unusable) || block.as_bytes() == "null" {
        return verdict;
    }
    let as_text = [("type", RawJson::literal(r#""text""#)), ("text", block.clone())].into_iter().collect();
    Verdict::Mended(TEXT_BLOCK.mend(as_text))
}

fn judge_completions(values: &RawJson) -> Verdict {
    const TEXTS: Shape = List(&Text);
    match values.items().get(..=MAX_COMPLETIONS) {
        Some([first @ .., _]) => Verdict::Mended(TEXTS.mend(RawJson::array(first.iter().cloned()))),
        _ => TEXTS.judge(values),
    }
}
