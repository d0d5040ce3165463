//! Reads an argument that is a file.

use base64::{
    Engine,
    alphabet::STANDARD,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use mime::Mime;
use percent_encoding::percent_decode_str;
use toolway_mcp::RawJson;

use super::style::Problem;
use crate::media;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub(super) struct File {
    pub(super) bytes: Vec<u8>,
    pub(super) name: Option<String>,
    pub(super) media_type: Option<Mime>,
}

impl File {
    /// Reads base64, or a `data:` URL whose parameter `name` may name the file.
    pub(super) fn read(value: &RawJson) -> Result<Self, Problem> {
        let text = value.text().ok_or("a file is a string, in base64 or as a `data:` URL")?;
        let Some(url) = text.strip_prefix("data:") else {
            return Ok(Self { bytes: from_base64(&text)?, name: None, media_type: None });
        };

        let (head, data) = url.split_once(',').ok_or("a `data:` URL has a comma before its data")?;
        let parameters: Vec<_> = head.split(';').collect();
        let name = parameters.iter().find_map(|it| it.strip_prefix("name=").or(it.strip_prefix("filename=")));
        let name = name.map(|name| percent_decode_str(name).decode_utf8_lossy().into_owned());
        if name.as_ref().is_some_and(|name| name.contains(['/', '\\']) || name.trim_matches('.').is_empty()) {
            return Err("a file's `name` cannot be empty or be a path");
        }
        let media_type = media::parse(parameters[0]).or_else(|| mime_guess::from_path(name.as_ref()?).first());
        let bytes =
            if parameters.contains(&"base64") { from_base64(data)? } else { percent_decode_str(data).collect() };
        Ok(Self { bytes, name, media_type })
    }
}

/// Line breaks are ignored, as `base64` writes them. Spaces are not, so that a sentence is not taken for base64.
fn from_base64(text: &str) -> Result<Vec<u8>, Problem> {
    let decoded = BASE64.decode(text.replace(['\r', '\n'], ""));
    decoded.map_err(|_| "a file is given in base64; for text, use a URL such as `data:text/plain;name=a.txt,Hello`")
}
