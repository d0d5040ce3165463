//! Reads the content blocks of a run's input, as MCP, OpenAI and Anthropic write them.
//!
//! A block is either understood or refused. Its type is taken from its bytes, because labels are often wrong.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;
use toolway_llm::Part;
use toolway_mcp::RawJson;

use super::{binary::image_type, block_to_part};
use crate::base::blob;

const PDF_START: &[u8] = b"%PDF-";
/// Readers of PDFs look this far for the start.
const PDF_START_WITHIN_BYTES: usize = 1024;
const NOT_INLINE: &str = "Toolway does not fetch URLs and has no store of files; send the file's content in base64";

/// Reads a block of a stored request. Release 0.1.0 stored blocks that are refused now, and those are shown as it did.
pub(in crate::runs) fn read_stored(block: &Value) -> Part {
    read(block).unwrap_or_else(|_| block_to_part(&RawJson::of(block)))
}

/// The error says why the block cannot be given to a model.
pub(in crate::runs) fn read(block: &Value) -> Result<Part, String> {
    let text = |key: &str| block[key].as_str().map(|text| Part::Text(text.into())).ok_or(format!("it has no `{key}`"));
    match block["type"].as_str().unwrap_or_default() {
        "text" | "input_text" | "output_text" => text("text"),
        "refusal" => text("refusal"),
        "resource_link" => Ok(block_to_part(&RawJson::of(block))),
        "resource" => read_resource(block),
        "image" | "document" if block["source"].is_object() => read_source(block),
        "image" => image(read_file(inline_data(block), &block["mimeType"], None)?),
        "image_url" | "input_image" => {
            let url = &block["image_url"];
            image(read_file(url.get("url").unwrap_or(url), &Value::Null, None)?)
        }
        "file" | "input_file" => {
            let file = block.get("file").unwrap_or(block);
            read_file(inline_data(file), &Value::Null, file["filename"].as_str())
        }
        "audio" | "input_audio" | "video" | "input_video" | "video_url" => {
            Err("a run takes text, images and PDFs, and no audio or video".into())
        }
        other => Err(format!("the type `{other:.100}` is not known; a run takes text, images and PDFs")),
    }
}

/// LangChain has names of its own for the member that holds a file.
fn inline_data(block: &Value) -> &Value {
    ["file_data", "data", "base64"].into_iter().find_map(|name| block.get(name)).unwrap_or(&Value::Null)
}

fn image(part: Part) -> Result<Part, String> {
    if part.is_attachment() { Ok(part) } else { Err("the image is not a PNG, JPEG, GIF or WebP".into()) }
}

/// MCP's embedded resource.
fn read_resource(block: &Value) -> Result<Part, String> {
    let resource = &block["resource"];
    match (resource["text"].as_str(), resource["blob"].is_string()) {
        (None, false) => Err("its `resource` has neither `text` nor `blob`".into()),
        (None | Some(""), true) => read_file(&resource["blob"], &resource["mimeType"], resource["uri"].as_str()),
        (Some(_), _) => Ok(block_to_part(&RawJson::of(block))),
    }
}

/// Anthropic's image or document.
fn read_source(block: &Value) -> Result<Part, String> {
    let (source, title) = (&block["source"], block["title"].as_str());
    match (source["type"].as_str(), source["data"].as_str()) {
        (Some("text"), Some(text)) => Ok(text_file(title, text)),
        (Some("base64" | "url" | "file"), _) => {
            let part = read_file(source.get("data").unwrap_or(&source["url"]), &source["media_type"], title)?;
            if block["type"] == "image" { image(part) } else { Ok(part) }
        }
        _ => Err("its `source` must have the `type` `base64` or `text`, and `data`".into()),
    }
}

/// `data` is base64, or a `data:` URL that holds base64.
fn read_file(data: &Value, media_type: &Value, name: Option<&str>) -> Result<Part, String> {
    let data = data.as_str().map(str::trim).filter(|data| !data.starts_with("http:") && !data.starts_with("https:"));
    let data = data.ok_or(NOT_INLINE)?;
    let url_head = data.strip_prefix("data:").map(|url| url.split(',').next().unwrap_or_default());
    if url_head.is_some_and(|head| !head.ends_with(";base64")) {
        return Err("a `data:` URL must be in base64".into());
    }
    let bytes = blob::decode(data).ok_or("its data is not base64")?;
    if bytes.is_empty() {
        return Err("the file is empty".into());
    }

    if let Some(media_type) = image_type(&bytes) {
        return Ok(Part::Image { media_type: media_type.into(), data: STANDARD.encode(&bytes) });
    }
    let label = url_head.or(media_type.as_str()).unwrap_or_default();
    let claims_pdf = label.contains("pdf") || name.is_some_and(|name| name.to_lowercase().ends_with(".pdf"));
    let mut head = bytes.windows(PDF_START.len()).take(if claims_pdf { PDF_START_WITHIN_BYTES } else { 1 });
    if head.any(|window| window == PDF_START) {
        return Ok(Part::Pdf { name: pdf_name(name), data: STANDARD.encode(&bytes) });
    }
    match blob::text_of(&bytes, label) {
        _ if claims_pdf => Err("the file is labelled as a PDF, but is none".into()),
        Some((text, _)) => Ok(text_file(name, &text)),
        None => Err("the file is not a PDF, a PNG, a JPEG, a GIF, a WebP, or text in UTF-8".into()),
    }
}

fn text_file(name: Option<&str>, text: &str) -> Part {
    Part::Text(format!("[file {:.200}]\n{text}", name.unwrap_or("without a name")))
}

/// OpenAI goes by the name's extension.
fn pdf_name(given: Option<&str>) -> String {
    let name = given.and_then(|name| name.rsplit('/').next()).filter(|name| !name.is_empty()).unwrap_or("document");
    format!("{:.200}.pdf", name.strip_suffix(".pdf").or(name.strip_suffix(".PDF")).unwrap_or(name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const PDF: &str = "JVBERi0xLjcK";

    #[test]
    fn a_pdf_is_read_in_each_spelling() {
        let url = format!("data:application/pdf;base64,{PDF}");
        for block in [
            json!({"type": "file", "file": {"filename": "a.pdf", "file_data": url}}),
            json!({"type": "input_file", "filename": "a.PDF", "file_data": PDF}),
            json!({"type": "file", "filename": "a.pdf", "base64": PDF, "mime_type": "application/pdf"}),
            json!({"type": "document", "title": "a", "source": {"type": "base64", "data": PDF}}),
            json!({"type": "resource", "resource": {"uri": "file:///x/a.pdf", "blob": PDF}}),
        ] {
            assert_eq!(read(&block), Ok(Part::Pdf { name: "a.pdf".into(), data: PDF.into() }), "{block}");
        }
    }

    #[test]
    fn a_file_of_text_is_read_as_text() {
        let block = json!({"type": "input_file", "filename": "a.csv", "file_data": "data:text/csv;base64,77u/YSxi"});
        assert_eq!(read(&block), Ok(Part::Text("[file a.csv]\na,b".into())));
    }

    #[test]
    fn a_block_that_no_model_can_be_given_is_refused_with_the_cause() {
        for (block, cause) in [
            (json!({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}), "does not fetch"),
            (json!({"type": "input_file", "file_id": "file-1"}), "no store of files"),
            (json!({"type": "document", "source": {"type": "url", "url": "https://example.com/a"}}), "does not fetch"),
            (json!({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "no audio"),
            (json!({"type": "tool_use", "id": "a"}), "`tool_use` is not known"),
            (json!({"type": "image", "mimeType": "image/svg+xml", "data": "PHN2Zy8+"}), "not a PNG"),
            (json!({"type": "input_file", "filename": "a.pdf", "file_data": "PGh0bWw+"}), "labelled as a PDF"),
            (json!({"type": "input_file", "filename": "a.docx", "file_data": "UEsDBAAA"}), "not a PDF"),
            (json!({"type": "image", "data": "?"}), "not base64"),
        ] {
            assert!(read(&block).is_err_and(|why| why.contains(cause)), "{block}");
        }
    }
}
