//! Converts base64 data to an image, a text or a note for a model. An image's type is detected from its bytes, because
//! providers refuse an image whose declared type is wrong.

use base64::{Engine, engine::general_purpose::STANDARD};
use imagesize::ImageType;
use toolway_llm::Part;

use super::MAX_IMAGE_BYTES;
use crate::base::blob;

/// Anthropic's limit for an image's width and height.
const MAX_PIXELS: usize = 8000;
/// `label` is the media type that the server declared for the data.
pub(super) fn to_part(base64: &str, label: &str) -> Part {
    let label = if label.is_empty() { "unknown type" } else { label };
    let note = |why: &str| Part::Text(format!("[data of {label:.100}, which cannot be shown here: {why}]"));

    let Some(bytes) = blob::decode(base64) else { return note("it is not base64") };
    if bytes.is_empty() && !label.starts_with("text/") {
        return note("it is empty");
    }
    let Some(media_type) = image_type(&bytes) else {
        return blob::text_of(&bytes, label)
            .map(|(text, _)| text)
            .map_or_else(|| note(&format!("{} bytes, not text", bytes.len())), Part::Text);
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

/// The media type, if the bytes are an image in one of the four formats that providers accept.
pub(super) fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match imagesize::image_type(bytes).ok()? {
        ImageType::Png => Some("image/png"),
        ImageType::Jpeg => Some("image/jpeg"),
        ImageType::Gif => Some("image/gif"),
        ImageType::Webp => Some("image/webp"),
        _ => None,
    }
}
