use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::*;

const CARD: &str = "4111111111111111";

fn try_redact(json: &str, patterns: &[&str], time: Duration) -> Result<String, GaveUp> {
    let patterns: Vec<_> = patterns.iter().map(|it| it.to_string()).collect();
    let redactor = Redactor::new(&[Detector::CardNumber, Detector::Email], &patterns).unwrap();
    let json = RawJson::parse(json.to_owned()).unwrap();
    Ok(redact(&json, &[&redactor], Instant::now() + time)?.json.to_string())
}

fn redacted(json: &str, patterns: &[&str]) -> String {
    try_redact(json, patterns, Duration::from_secs(600)).unwrap()
}

fn redacted_value(value: &Value, patterns: &[&str]) -> Value {
    serde_json::from_str(&redacted(&value.to_string(), patterns)).unwrap()
}

fn redacted_text(text: &str) -> String {
    redacted_value(&json!({"text": text}), &[])["text"].as_str().unwrap().to_owned()
}

#[test]
fn a_card_is_found_as_people_write_it() {
    for card in [
        CARD,
        "4111 1111 1111 1111",
        "4111-1111-1111-1111",
        "4111 - 1111 - 1111 - 1111",
        "4111\u{a0}1111\u{a0}1111\u{a0}1111",
        "4111+1111+1111+1111",
        "4111 1111\r\n1111 1111",
        "4111&nbsp;1111&#32;1111&amp;nbsp;1111",
        r"4111\xa01111\xa01111\xa01111",
        "４１１１　１１１１－１１１１　１１１１",
        "5555&#x2D;5555&ndash;5555%2D4444",
        "3782+822463+10005",
        "3782 822463 10005",
        "3056 930902 5904",
        "2223003122003222",
        "4222222222222",
        "6205 5000 0000 0000 004",
    ] {
        assert_eq!(redacted_text(&format!("Paid by {card}.")), "Paid by [redacted].", "{card}");
    }
}

#[test]
fn a_card_is_found_beside_other_numbers() {
    assert_eq!(redacted_text("2024 4111 1111 1111 1111 12/29"), "2024 [redacted] 12/29");
    assert_eq!(redacted_text(&format!("7,{CARD},{CARD} {CARD}")), "7,[redacted],[redacted] [redacted]");
    assert_eq!(redacted_text(&format!("card{CARD}.0")), "card[redacted].0");
}

#[test]
fn other_long_numbers_stay() {
    for text in [
        "order 4111111111111112",
        "order 4111 1111 1111 1112",
        "at 1700000000004",
        "0.4111111111111111",
        "41111111111111110000000",
        "4 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1",
        "9ab4111111111111111cd0",
        "4111\n1111\n1111\n1111",
        "4111.1111\n1111.1111\n4111 1111\n1111 1111",
        "call +4915138470500",
    ] {
        assert_eq!(redacted_text(text), text);
    }
}

#[test]
fn an_address_is_found_without_the_punctuation_around_it() {
    for (text, expected) in [
        ("Write to ann.o'neil+x@mail.example.co.uk.", "Write to [redacted]."),
        ("{'to': 'ann@example.com'}", "{'to': '[redacted]'}"),
        ("<jörg@müller.example>, b@example.org", "<[redacted]>, [redacted]"),
        ("请联系ann@example.com谢谢", "请联系[redacted]谢谢"),
        (r#"Got {"e": "x\nann@example.com\u003cb@example.com"}"#, r#"Got {"e": "x\n[redacted]\u003c[redacted]"}"#),
        ("<img src=logo@2x.png> ann&#x40;example.com", "<img src=logo@2x.png> [redacted]"),
        ("/avatars/ann@example.com.png", "/avatars/[redacted]"),
        ("npm i left-pad@1.2.3, @ann, a@b", "npm i left-pad@1.2.3, @ann, a@b"),
    ] {
        assert_eq!(redacted_text(text), expected);
    }
}

#[test]
fn what_does_not_match_stays_byte_for_byte() {
    let json = format!(r#"{{ "a" : "\u00e9\/ \ud83d {CARD} \ud83d\ude00\n", "n": [1.10, 1e400, -0] }}"#);
    assert_eq!(redacted(&json, &[]), json.replace(CARD, "[redacted]"));
}

#[test]
fn a_value_is_found_under_any_escapes() {
    for written in [
        r"\u0034111111111111111",
        r"ann\u0040example.com",
        r"ann\\u0040example.com",
        r"ann\\\\u0040example.com",
        "ann%40example.com",
        "4111%201111%201111%201111",
    ] {
        assert_eq!(
            redacted(&format!(r#"{{"text":"to={written}&"}}"#), &[]),
            r#"{"text":"to=[redacted]&"}"#,
            "{written}"
        );
    }
}

#[test]
fn a_number_becomes_a_string() {
    let json = format!(r#"{{"structuredContent":{{"card":{CARD},"id":4111111111111112}}}}"#);
    assert_eq!(redacted(&json, &[]), r#"{"structuredContent":{"card":"[redacted]","id":4111111111111112}}"#);
}

#[test]
fn json_within_text_stays_json_at_every_depth() {
    let inner = json!({"card": 4_111_111_111_111_111_u64, "note": "line\nann@example.com"});
    let text = redacted_text(&json!({"body": inner.to_string()}).to_string());
    let body = serde_json::from_str::<Value>(&text).unwrap()["body"].as_str().unwrap().to_owned();
    assert_eq!(
        serde_json::from_str::<Value>(&body).unwrap(),
        json!({"card": "[redacted]", "note": "line\n[redacted]"})
    );
}

#[test]
fn keys_that_become_equal_are_numbered_within_their_object() {
    let result = json!({"structuredContent": [{"a@example.com": 1, "b@example.com": 2}, {"c@example.com": 3}]});
    let expected = json!({"structuredContent": [{"[redacted]": 1, "[redacted] (2)": 2}, {"[redacted]": 3}]});
    assert_eq!(redacted_value(&result, &[]), expected);
}

#[test]
fn text_in_a_blob_keeps_its_encoding() {
    type Encode = fn(&str) -> Vec<u8>;
    let utf_16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin_1 = |text: &str| text.chars().map(|it| it as u8).collect();
    let encodings: [(&str, Encode); 5] = [
        ("application/json", |text| text.into()),
        ("text/csv", utf_16),
        ("text/plain; charset=latin1", latin_1),
        ("text/csv", latin_1),
        ("application/xml", latin_1),
    ];
    for (label, encode) in encodings {
        let read = |text: &str| json!({"contents": [{"blob": STANDARD.encode(encode(text)), "mimeType": label}]});
        assert_eq!(redacted_value(&read(&format!("é {CARD}")), &[]), read("é [redacted]"), "{label}");
    }
}

#[test]
fn a_wide_pattern_breaks_neither_a_result_nor_its_pictures() {
    let image = json!({"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgoAAAANSUhEUg=="});
    let result = |text| json!({"content": [{"type": "text", "text": text}, image], "isError": false});
    assert_eq!(redacted_value(&result("secret"), &["[a-z]+"]), result("[redacted]"));

    let error = |message| json!({"code": -32602, "message": message});
    assert_eq!(redacted_value(&error("pin 1234"), &["[0-9]{4}"]), error("pin [redacted]"));
}

#[test]
fn data_that_uses_mcps_words_is_redacted() {
    let result = |it| json!({"structuredContent": {"code": it, "type": it, "data": it, "content": [{"role": it}]}});
    assert_eq!(redacted_value(&result("ACME1234"), &["ACME[0-9]+"]), result("[redacted]"));
}

#[test]
fn a_pattern_that_names_a_key_redacts_its_whole_value() {
    let record = |pin: Value| json!({"pin": pin, "n": 1, "in": [{"pin": pin}], "hint": "pin"});
    let result = |pin: Value| json!({"text": format!("{:#}", record(pin.clone())), "structuredContent": record(pin)});
    for pin in [json!("1234"), json!(1234), json!(["ann@example.com", {"a": 1}])] {
        for pattern in [r#""pin":"#, r#""pin":\s*\S"#, r#""pin":\S+"#, r#""pin": \S+"#] {
            assert_eq!(redacted_value(&result(pin.clone()), &[pattern]), result(json!("[redacted]")), "{pattern}");
        }
    }
    let spaced = |pin| format!(r#"{{"structuredContent": {{"pin" : {pin} }}}}"#);
    assert_eq!(redacted(&spaced("1234"), &[r#""pin":"#]), spaced(r#""[redacted]""#));
}

#[test]
fn a_pattern_that_names_a_key_leaves_nothing_of_its_value_in_prose() {
    for (text, expected) in [
        (r#"Got {"pin": "12 34", "n": 1}"#, r#"Got {[redacted], "n": 1}"#),
        (r#"Got {"pin": [12, 34]}."#, "Got {[redacted]}."),
        ("{\"pin\": \"12\nand more", "{[redacted]\nand more"),
    ] {
        assert_eq!(redacted_value(&json!({"text": text}), &[r#""pin":"#]), json!({"text": expected}));
    }
}

#[test]
fn a_key_is_named_however_it_is_escaped_and_wherever_mcp_does_not_define_it() {
    let result =
        |it| format!(r#"{{"pin":{it},"text":{},"content":[]}}"#, json!(format!(r#"{{"contrase\u00f1a": {it}}}"#)));
    assert_eq!(redacted(&result("1234"), &[r#""(contraseña|pin|content)":"#]), result(r#""[redacted]""#));
}

#[test]
fn prose_that_reads_as_a_row_of_json_values_is_searched_as_prose() {
    for text in [r#""Ann" 4111 1111 1111 1111 "Visa""#, "[1] 4111 1111 1111 1111 [2]"] {
        assert_eq!(redacted_text(text), text.replace("4111 1111 1111 1111", "[redacted]"));
    }
}

#[test]
fn json_lines_stay_json() {
    assert_eq!(redacted_text(&format!("{{\"a\":1}}\n{{\"card\":{CARD}}}\n")), "{\"a\":1}\n{\"card\":\"[redacted]\"}\n");
}

#[test]
fn overlapping_matches_leave_nothing_of_either() {
    assert_eq!(redacted(r#"{"text":"a ann@example.com/7 b"}"#, &[r"com/\d"]), r#"{"text":"a [redacted] b"}"#);
}

#[test]
fn redacting_twice_changes_nothing() {
    let once = redacted(r#"{"text":"word 1"}"#, &["[a-z]+"]);
    assert_eq!(redacted(&once, &["[a-z]+"]), once);
}

#[test]
fn a_search_that_is_out_of_time_gives_up() {
    let json = json!({"text": "A".repeat(100_000)}).to_string();
    assert_eq!(try_redact(&json, &[".*[^A-Z]|[A-Z]"], Duration::ZERO), Err(GaveUp::Deadline));
}

#[test]
fn any_mix_of_escapes_and_values_stays_valid_json_without_the_values() {
    use rand::{SeedableRng, rngs::StdRng, seq::IndexedRandom};

    let card = format!(" {CARD} ");
    let pieces =
        ["\\", "\\\\", "\"", "\\u00", "\\ud83d", "%", "%2", "é", "😀", "{", "[", "]", ":", "1", "@", ".", "\n"];
    let pieces: Vec<_> = pieces
        .into_iter()
        .chain([&*card, " ann@example.com ", "\\\"", "\\n", "&#", ";", "１", "\\x", "}", ","])
        .collect();
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..5000 {
        let mut text: String = (0..8).filter_map(|_| pieces.choose(&mut random).copied()).collect();
        for _ in 0..3 {
            text = json!({"text": text, "n": 4_111_111_111_111_111_u64}).to_string();
            let output = redacted(&text, &["[é😀]1"]);
            assert!(!output.contains(CARD) && !output.contains("ann@"), "{text} gave {output}");
        }
    }
}
