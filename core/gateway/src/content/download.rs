//! Takes a resource's bytes out of the result of `resources/read`.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use serde::Deserialize;
use toolway_mcp::RawJson;

use crate::base::{Code, Error, Result};

/// Standard base64, with or without padding.
const LENIENT_BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A resource's content.
#[derive(Debug)]
#[non_exhaustive]
pub struct Download {
    /// The media type that the server gave. It has not been checked, and must not be trusted.
    pub media_type: Option<String>,
    /// The resource's text as UTF-8, or its decoded blob.
    pub bytes: Vec<u8>,
}

#[derive(Deserialize)]
struct ReadResult {
    contents: Vec<Part>,
}

#[derive(Deserialize)]
struct Part {
    uri: Option<String>,
    #[serde(rename = "mimeType")]
    media_type: Option<String>,
    text: Option<String>,
    blob: Option<String>,
}

impl Download {
    /// If the result has several parts, the one with the requested `uri` is taken. `server` is for errors.
    pub(super) fn from_result(result: &RawJson, server: &str, uri: &str) -> Result<Self> {
        let unusable = |why: &str| Error::new(Code::UpstreamError, format!("server `{server}`: the resource {why}"));

        let mut parts = result.read::<ReadResult>().map_err(|_| unusable("is not a list of `contents`"))?.contents;
        if parts.len() > 1 {
            parts.retain(|part| part.uri.as_deref() == Some(uri));
        }
        let Ok([part]) = <[Part; 1]>::try_from(parts) else {
            return Err(Error::new(Code::Conflict, "the resource does not have exactly one part; use resources/read"));
        };

        let bytes = match (part.blob, part.text) {
            (Some(mut blob), _) => {
                // MIME's base64 has line breaks.
                blob.retain(|character| !character.is_ascii_whitespace());
                LENIENT_BASE64.decode(blob).map_err(|_| unusable("is not base64"))?
            }
            (None, Some(text)) => text.into_bytes(),
            (None, None) => return Err(unusable("has neither `text` nor `blob`")),
        };
        Ok(Self { media_type: part.media_type, bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn download(result: &'static str) -> Result<Vec<u8>> {
        Download::from_result(&RawJson::parse(result).unwrap(), "files", "file:///a").map(|download| download.bytes)
    }

    #[test]
    fn a_blob_may_have_line_breaks_and_no_padding() {
        assert_eq!(download(r#"{"contents":[{"blob":"aGVs\r\nbG8"}]}"#).unwrap(), b"hello");
    }

    #[test]
    fn of_several_parts_the_requested_one_is_taken() {
        let result = r#"{"contents":[{"uri":"file:///b","text":"b"},{"uri":"file:///a","text":"a"}]}"#;
        assert_eq!(download(result).unwrap(), b"a");
    }

    #[test]
    fn a_resource_without_parts_is_a_conflict() {
        assert_eq!(download(r#"{"contents":[]}"#).unwrap_err().code, Code::Conflict);
    }
}
