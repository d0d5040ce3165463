//! Converts base64 data to an image, a text or a note for a model. An image's type is detected from its bytes, because
//! providers refuse an image whose declared type is wrong.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig, general_purpose::STANDARD},
};
use encoding_rs::{Encoding, UTF_8};
use imagesize::ImageType;
use toolway_llm::Part;

use super::MAX_IMAGE_BYTES;

/// Anthropic's limit for an image's width and height.
const MAX_PIXELS: usize = 8000;
const ANY_PADDING: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// `label` is the media type that the server declared for the data.
pub(super) fn to_part(base64: &str, label: &str) -> Part {
    let label = if label.is_empty() { "unknown type" } else { label };
    let note = |why: &str| Part::Text(format!("[data of {label:.100}, which cannot be shown here: {why}]"));

    let Some(bytes) = decode(base64) else { return note("it is not base64") };
    if bytes.is_empty() && !label.starts_with("text/") {
        return note("it is empty");
    }
    let Some(media_type) = image_type(&bytes) else {
        return text_of(&bytes, label).map_or_else(|| note(&format!("{} bytes, not text", bytes.len())), Part::Text);
    };

    let data = STANDARD.encode(&bytes);
    match imagesize::blob_size(&bytes) {
        Ok(size) if size.width.max(size.height) > MAX_PIXELS => {
            note(&format!("the image has {}x{} pixels, and a side may have {MAX_PIXELS}", size.width, size.height))
        }
        _ if data.len() > MAX_IMAGE_BYTES => note(&format!("the image has {} bytes, which is too large", bytes.len())),
        _ => Part::Image { media_type: media_type.into(), data },
    }
}

/// Decodes leniently. Servers also send base64 that is wrapped into lines, uses the URL-safe alphabet, or is a whole
/// `data:` URL.
fn decode(base64: &str) -> Option<Vec<u8>> {
    let data = base64.strip_prefix("data:").and_then(|url| url.split_once(',')).map_or(base64, |(_, data)| data);
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    ANY_PADDING.decode(data.bytes().filter(|it| !it.is_ascii_whitespace()).map(standard).collect::<Vec<_>>()).ok()
}

/// The media type, if the bytes are an image in one of the four formats that providers accept.
fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match imagesize::image_type(bytes).ok()? {
        ImageType::Png => Some("image/png"),
        ImageType::Jpeg => Some("image/jpeg"),
        ImageType::Gif => Some("image/gif"),
        ImageType::Webp => Some("image/webp"),
        _ => None,
    }
}

/// The data as text, if its label starts with `text/` or if it decodes without errors. The label alone is not enough,
/// because JSON, SVG and source files come under many media types.
fn text_of(bytes: &[u8], label: &str) -> Option<String> {
    let label = label.to_ascii_lowercase();
    let charset = label.split(';').find_map(|parameter| parameter.trim().strip_prefix("charset="));
    let encoding = charset.and_then(|name| Encoding::for_label(name.trim_matches('"').as_bytes()));
    let (text, _, is_malformed) = encoding.unwrap_or(UTF_8).decode(bytes);
    let is_text = (label.starts_with("text/") || !is_malformed) && !text.contains('\0') && !text.starts_with("%PDF-");
    is_text.then(|| text.into_owned())
}
