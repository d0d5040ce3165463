//! Turns an HTTP response into an MCP tool's result.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, StatusCode,
    header::{CONTENT_DISPOSITION, CONTENT_TYPE, LINK},
};
use mime::Mime;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use toolway_mcp::RawJson;

use crate::{
    media::{self, MediaKind},
    names::cleaned,
};

/// How much of an error's body is shown, unless it is JSON. The rest is usually the markup of a page.
const MAX_ERROR_CHARS: usize = 8000;

pub(crate) struct Reply {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

enum Content {
    Empty,
    Json(RawJson),
    Text(String),
    Binary(Mime),
}

impl Reply {
    pub(crate) fn into_result(self, shown_headers: &[HeaderName]) -> RawJson {
        let status = self.status.as_u16();
        let headers = self.values_of(shown_headers);
        let mut heading =
            format!("HTTP {status} {}", self.status.canonical_reason().unwrap_or_default()).trim().to_owned();
        for (name, value) in &headers {
            heading += &format!("\n{name}: {}", value.as_str().unwrap_or_default());
        }

        let (blocks, structured) = if self.status.is_success() {
            self.success(&heading, headers.contains_key(LINK.as_str()))
        } else {
            self.failure(heading)
        };
        let members = [
            ("content", Some(RawJson::array(blocks))),
            ("structuredContent", structured),
            ("isError", Some(RawJson::of(&!self.status.is_success()))),
            ("_meta", Some(RawJson::of(&json!({"toolway/response": {"status": status, "headers": headers}})))),
        ];
        members.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }

    fn success(&self, heading: &str, has_links: bool) -> (Vec<RawJson>, Option<RawJson>) {
        let (block, structured) = match self.content() {
            Content::Empty => return (vec![text_block(heading)], None),
            Content::Json(json) => (text_block(json.as_str()), Some(json)),
            Content::Text(text) => (text_block(&text), None),
            Content::Binary(media_type) => (self.binary_block(&media_type), None),
        };
        // Without the `Link` header, a model would take the first page of a list for all of it.
        ([block].into_iter().chain(has_links.then(|| text_block(heading))).collect(), structured)
    }

    fn failure(&self, mut text: String) -> (Vec<RawJson>, Option<RawJson>) {
        if matches!(self.status.as_u16(), 408 | 502 | 504) {
            text += "\nA proxy may have sent this status, so the operation may still have been carried out.";
        }
        let (shown, body) = match self.content() {
            Content::Empty => (String::new(), RawJson::of(&())),
            Content::Json(json) => (json.to_string(), json),
            Content::Text(text) => {
                // The `…` lets whoever masks secrets recognize one that was cut in two.
                let cut = text.char_indices().nth(MAX_ERROR_CHARS).map(|(end, _)| format!("{}…", &text[..end]));
                let shown = cut.unwrap_or(text);
                (shown.clone(), RawJson::of(&shown))
            }
            Content::Binary(media_type) => (format!("[{} bytes of {media_type}]", self.body.len()), RawJson::of(&())),
        };
        let structured = [("status", RawJson::of(&self.status.as_u16())), ("body", body)].into_iter().collect();
        (vec![text_block(format!("{text}\n\n{shown}").trim_end())], Some(structured))
    }

    fn values_of(&self, names: &[HeaderName]) -> Map<String, Value> {
        let shown = names.iter().filter(|name| self.headers.contains_key(*name));
        let value_of = |name| {
            let values = self.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
            values.collect::<Vec<_>>().join(", ")
        };
        shown.map(|name| (name.to_string(), value_of(name).into())).collect()
    }

    fn content(&self) -> Content {
        if self.body.is_empty() {
            return Content::Empty;
        }
        let declared = self.headers.get(CONTENT_TYPE).and_then(|value| media::parse(value.to_str().ok()?));
        let charset = declared.as_ref().and_then(|it| it.get_param(mime::CHARSET));
        let kind = declared.as_ref().map_or(MediaKind::Json, MediaKind::of);
        let binary = || Content::Binary(declared.clone().unwrap_or(mime::APPLICATION_OCTET_STREAM));
        if matches!(kind, MediaKind::Binary | MediaKind::Multipart) && charset.is_none() {
            return binary();
        }

        let encoding = charset.and_then(|label| encoding_rs::Encoding::for_label(label.as_str().as_bytes()));
        let (text, _, is_malformed) = encoding.unwrap_or(encoding_rs::UTF_8).decode(&self.body);
        let is_media = declared.as_ref().is_some_and(|it| matches!(it.type_().as_str(), "image" | "audio" | "video"));
        // Bytes that are not the text that they claim to be are passed on whole, rather than with gaps.
        if is_malformed || (kind == MediaKind::Binary && (is_media || text.contains('\0'))) {
            return binary();
        }
        let json = (kind == MediaKind::Json).then(|| RawJson::parse(text.to_string()).ok()).flatten();
        json.map_or_else(|| Content::Text(text.into_owned()), Content::Json)
    }

    fn binary_block(&self, media_type: &Mime) -> RawJson {
        let data = STANDARD.encode(&self.body);
        let essence = media_type.essence_str();
        RawJson::of(&match media_type.type_().as_str() {
            kind @ ("image" | "audio") => json!({"type": kind, "data": data, "mimeType": essence}),
            // The request's URL may hold the credential, and tenants cannot see that of a shared server.
            _ => json!({"type": "resource", "resource": {
                "uri": format!("response:///{}", self.file_name()), "mimeType": essence, "blob": data,
            }}),
        })
    }

    fn file_name(&self) -> String {
        let disposition = self.headers.get(CONTENT_DISPOSITION).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let parameter =
            |key| disposition.iter().flat_map(|it| it.split(';')).find_map(|it| it.trim().strip_prefix(key));
        // The value of `filename*` is a charset, a language and the encoded name, with `'` between them.
        let named = parameter("filename=").or_else(|| parameter("filename*=")?.rsplit('\'').next());
        let name = percent_decode_str(named.unwrap_or_default()).decode_utf8_lossy();
        let name = format!("{:.200}", cleaned(&name).trim_matches(['.', '_']));
        if name.is_empty() { "body".to_owned() } else { name }
    }
}

fn text_block(text: &str) -> RawJson {
    [("type", RawJson::of("text")), ("text", RawJson::of(text))].into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result(status: u16, headers: &[(&'static str, &str)], body: &[u8]) -> RawJson {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        Reply { status: status.try_into().unwrap(), headers, body: Bytes::copy_from_slice(body) }
            .into_result(&crate::operation::Responses::default().shown_headers)
    }

    fn blocks(media_type: &str, body: &[u8]) -> Value {
        result(200, &[("content-type", media_type)], body).field("content").unwrap()
    }

    #[test]
    fn json_keeps_its_digits_in_both_places() {
        let json = r#"{"id":123456789012345678901234567890,"price":1.10}"#;
        let result = result(200, &[("content-type", "application/vnd.api+json; charset=UTF-8")], json.as_bytes());
        assert_eq!(result.get("structuredContent").unwrap().as_str(), json);
        assert_eq!(result.field::<Value>("content").unwrap(), json!([{"type": "text", "text": json}]));
    }

    #[test]
    fn text_is_decoded_by_its_charset() {
        assert_eq!(blocks("text/csv; charset=iso-8859-1", b"caf\xe9")[0]["text"], "café");
        assert_eq!(blocks("application/json", b"{broken")[0]["text"], "{broken");
    }

    #[test]
    fn bytes_become_the_block_of_their_type() {
        assert_eq!(
            blocks("image/png", b"\x89PNG"),
            json!([{"type": "image", "data": "iVBORw==", "mimeType": "image/png"}])
        );
        assert_eq!(blocks("audio/mpeg; charset=utf-8", b"ID3")[0]["type"], "audio");
        assert_eq!(blocks("text/plain", b"caf\xe9")[0]["resource"]["blob"], "Y2Fm6Q==");
    }

    #[test]
    fn a_file_is_named_as_its_response_says() {
        let headers =
            [("content-type", "application/pdf"), ("content-disposition", "attachment; filename=\"../a b.pdf\"")];
        let content: Value = result(200, &headers, b"%PDF").field("content").unwrap();
        assert_eq!(content[0]["resource"]["uri"], "response:///a_b.pdf");
    }

    #[test]
    fn another_status_is_an_error_with_the_status_and_the_body() {
        let result: Value = result(429, &[("retry-after", "3")], br#"{"error":"slow"}"#).read().unwrap();
        assert_eq!(result["isError"], true);
        assert_eq!(result["structuredContent"], json!({"status": 429, "body": {"error": "slow"}}));
        assert_eq!(result["content"][0]["text"], "HTTP 429 Too Many Requests\nretry-after: 3\n\n{\"error\":\"slow\"}");
    }

    #[test]
    fn a_response_without_a_body_shows_its_status_and_location() {
        let content: Value = result(201, &[("location", "/pets/7")], b"").field("content").unwrap();
        assert_eq!(content, json!([{"type": "text", "text": "HTTP 201 Created\nlocation: /pets/7"}]));
    }
}
