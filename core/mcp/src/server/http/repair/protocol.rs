//! The shapes of MCP's definitions and results. They combine the requirements of the TypeScript and Python SDKs, in
//! versions 1 and 2.

use super::shape::{
    Fallback::{Copy, Omit, Reject, Stringify, Use},
    Member,
    Shape::{self, Boolean, Custom, Integer, List, Object, OneOf, Text, Time, UnitInterval},
    Verdict,
};
use crate::RawJson;

const MAX_COMPLETIONS: usize = 100;

const ROLE: Shape = OneOf(&["user", "assistant"]);
const META: Member = ("_meta", Object(&[]), Omit);
const TITLE: Member = ("title", Text, Omit);
const DESCRIPTION: Member = ("description", Text, Omit);
const MIME_TYPE: Member = ("mimeType", Text, Omit);
const ICON: Shape = Object(&[
    ("src", Text, Reject),
    MIME_TYPE,
    ("sizes", List(&Text), Omit),
    ("theme", OneOf(&["light", "dark"]), Omit),
]);
const ICONS: Member = ("icons", List(&ICON), Omit);
const ANNOTATIONS: Member = (
    "annotations",
    Object(&[("audience", List(&ROLE), Omit), ("priority", UnitInterval, Omit), ("lastModified", Time, Omit)]),
    Omit,
);

const INPUT_SCHEMA: Shape = Object(&[
    ("type", OneOf(&["object"]), Use(r#""object""#)),
    ("$schema", Text, Omit),
    ("properties", Custom(check_properties), Omit),
    ("required", List(&Text), Omit),
]);
const HINTS: Shape = Object(&[
    TITLE,
    ("readOnlyHint", Boolean, Omit),
    ("destructiveHint", Boolean, Omit),
    ("idempotentHint", Boolean, Omit),
    ("openWorldHint", Boolean, Omit),
]);
pub(super) const TOOL: Shape = Object(&[
    ("name", Text, Reject),
    TITLE,
    DESCRIPTION,
    ("inputSchema", INPUT_SCHEMA, Use(r#"{"type":"object"}"#)),
    ("outputSchema", Object(&[]), Omit),
    ("annotations", HINTS, Omit),
    ("execution", Object(&[("taskSupport", OneOf(&["required", "optional", "forbidden"]), Omit)]), Omit),
    ICONS,
    META,
]);

const ARGUMENT: Shape = Object(&[("name", Text, Reject), TITLE, DESCRIPTION, ("required", Boolean, Omit)]);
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
const TEXT_CONTENTS: Shape = Object(&[URI, MIME_TYPE, META, ("text", Text, Stringify)]);
const BLOB_CONTENTS: Shape = Object(&[URI, MIME_TYPE, META]);
const CONTENTS: Shape = Custom(check_contents);
const TEXT_BLOCK: Shape = Object(&[("text", Text, Stringify), ANNOTATIONS, META]);
const MEDIA_BLOCK: Shape =
    Object(&[("data", Text, Reject), ("mimeType", Text, Use(r#""application/octet-stream""#)), ANNOTATIONS, META]);
const RESOURCE_BLOCK: Shape = Object(&[("resource", CONTENTS, Reject), ANNOTATIONS, META]);
const BLOCK: Shape = Custom(check_block);
const MESSAGE: Shape =
    Object(&[("role", ROLE, Use(r#""user""#)), ("content", BLOCK, Use(r#"{"type":"text","text":""}"#))]);

pub(super) const TOOL_RESULT: Shape =
    Object(&[("content", Custom(check_content), Use("[]")), ("isError", Boolean, Omit), META]);
pub(super) const PROMPT_RESULT: Shape = Object(&[("messages", List(&MESSAGE), Use("[]")), DESCRIPTION, META]);
pub(super) const RESOURCE_RESULT: Shape = Object(&[("contents", List(&CONTENTS), Use("[]")), META]);
const COMPLETION: Shape =
    Object(&[("values", Custom(check_completions), Use("[]")), ("total", Integer, Omit), ("hasMore", Boolean, Omit)]);
pub(super) const COMPLETION_RESULT: Shape = Object(&[("completion", COMPLETION, Use(r#"{"values":[]}"#)), META]);
pub(super) const ERROR: Shape = Object(&[("code", Integer, Use("-32603")), ("message", Text, Stringify)]);

pub(super) const IDENTITY: Shape = Object(&[
    ("name", Text, Stringify),
    ("version", Text, Stringify),
    TITLE,
    DESCRIPTION,
    ("websiteUrl", Text, Omit),
    ICONS,
]);
const LIST_CAPABILITY: Shape = Custom(check_capability);
pub(super) const CAPABILITIES: Shape = Object(&[
    ("tools", LIST_CAPABILITY, Omit),
    ("resources", LIST_CAPABILITY, Omit),
    ("prompts", LIST_CAPABILITY, Omit),
]);

fn check_capability(capability: &RawJson) -> Verdict {
    const SETTINGS: Shape = Object(&[("listChanged", Boolean, Omit), ("subscribe", Boolean, Omit)]);
    if capability.as_str() == "true" { Verdict::Repaired(RawJson::empty_object()) } else { SETTINGS.check(capability) }
}

/// Checks an input schema's `properties`. A property whose value is not a schema is kept, with `{}` as its schema.
fn check_properties(properties: &RawJson) -> Verdict {
    if !properties.is_object() {
        return Verdict::Unusable;
    }

    let is_schema = |value: &RawJson| matches!(value.as_bytes()[0], b'{' | b't' | b'f');
    let members = properties.members();
    if members.iter().all(|(_, value)| is_schema(value)) {
        return Verdict::Fits;
    }

    let repair = |(name, value)| (name, if is_schema(&value) { value } else { RawJson::empty_object() });
    Verdict::Repaired(members.into_iter().map(repair).collect())
}

fn check_contents(contents: &RawJson) -> Verdict {
    let is_blob = contents.get("blob").is_some_and(|blob| matches!(Text.check(&blob), Verdict::Fits));
    if is_blob { BLOB_CONTENTS.check(contents) } else { TEXT_CONTENTS.check(contents) }
}

/// Checks a tool result's `content`. A single block or string is wrapped in an array.
fn check_content(content: &RawJson) -> Verdict {
    const BLOCKS: Shape = List(&BLOCK);
    match content.as_bytes()[0] {
        b'{' | b'"' => Verdict::Repaired(BLOCKS.repair(RawJson::array([content.clone()]))),
        _ => BLOCKS.check(content),
    }
}

/// Checks a content block. A block of an unknown type passes unchanged. A value that is not a usable block becomes a
/// text block, so that no data is lost.
fn check_block(block: &RawJson) -> Verdict {
    let verdict = match block.get("type").as_ref().and_then(RawJson::text).as_deref() {
        Some("text") => TEXT_BLOCK.check(block),
        Some("image" | "audio") => MEDIA_BLOCK.check(block),
        Some("resource") => RESOURCE_BLOCK.check(block),
        Some("resource_link") => RESOURCE.check(block),
        Some(_) => Verdict::Fits,
        None => Verdict::Unusable,
    };
    if !matches!(verdict, Verdict::Unusable) || block.as_bytes() == "null" {
        return verdict;
    }

    let as_text = [("type", RawJson::literal(r#""text""#)), ("text", block.clone())].into_iter().collect();
    Verdict::Repaired(TEXT_BLOCK.repair(as_text))
}

fn check_completions(values: &RawJson) -> Verdict {
    const TEXTS: Shape = List(&Text);
    match values.items().get(..=MAX_COMPLETIONS) {
        Some([first @ .., _]) => Verdict::Repaired(TEXTS.repair(RawJson::array(first.iter().cloned()))),
        _ => TEXTS.check(values),
    }
}
