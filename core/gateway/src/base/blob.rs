//! Reads the base64 data in MCP content.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use encoding_rs::{Encoding, UTF_8};

const ANY_PADDING: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Decodes leniently. Servers also send base64 that is wrapped into lines, uses the URL-safe alphabet, or is a whole
/// `data:` URL.
pub(crate) fn decode(base64: &str) -> Option<Vec<u8>> {
    let data = base64.strip_prefix("data:").and_then(|url| url.split_once(',')).map_or(base64, |(_, data)| data);
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    ANY_PADDING.decode(data.bytes().filter(|it| !it.is_ascii_whitespace()).map(standard).collect::<Vec<_>>()).ok()
}

/// The data as text, with its encoding, if its label starts with `text/` or if it decodes without errors. The label
/// alone is not enough, because JSON, SVG and source files come under many media types.
pub(crate) fn text_of(bytes: &[u8], label: &str) -> Option<(String, &'static Encoding)> {
    let label = label.to_ascii_lowercase();
    let charset = label.split(';').find_map(|parameter| parameter.trim().strip_prefix("charset="));
    let encoding = charset.and_then(|name| Encoding::for_label(name.trim_matches('"').as_bytes()));
    let (text, encoding, is_malformed) = encoding.unwrap_or(UTF_8).decode(bytes);
    let is_text = (label.starts_with("text/") || !is_malformed) && !text.contains('\0') && !text.starts_with("%PDF-");
    is_text.then(|| (text.into_owned(), encoding))
}
