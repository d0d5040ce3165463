use toolway_mcp::RawJson;

use super::*;
use crate::base::Attributes;

fn evaluate(source: &str, arguments: &str) -> Result<bool, Unevaluable> {
    let json = |text: &str| RawJson::parse(text.to_owned()).unwrap();
    let facts = Facts {
        tenant: "acme".parse().unwrap(),
        user: None,
        attributes: Attributes::from_header(r#"{"limit": 50, "on_call": true}"#).unwrap(),
        server: "shop".into(),
        tool: Some("refund".into()),
        toolset: None,
        arguments: Some(json(arguments)),
        definition: Some(json(r#"{"annotations": {"destructiveHint": true}}"#)),
        history: Some(json(r#"[{"server": "web", "args": {"n": 1}}, {"server": "shop", "args": {"n": 2}}]"#)),
        time: "2030-01-04T09:30:00Z".parse().unwrap(),
        call_id: None,
        run_id: None,
    };
    Evaluation::new(&facts, WORK_LIMIT).holds(&Condition::compile(source).unwrap())
}

/// `None` if the condition cannot be evaluated with this JSON as `args.x`.
fn with_x(source: &str, x: &str) -> Option<bool> {
    evaluate(source, &format!(r#"{{"x": {x}}}"#)).ok()
}

fn refusal(source: &str) -> String {
    Condition::compile(source).err().expect("it must be refused").to_string()
}

#[test]
fn usual_conditions_hold() {
    let arguments =
        r#"{"amount": 150, "price": 2.5, "to": " Ann@Example.com", "items": [{"n": 1}, {"n": 2}], "no": null}"#;
    for source in [
        "args.amount > 100 && args.amount <= 150.0 && args.amount > attributes.limit",
        "args.amount * args.price == 375 && args.amount / 100 == 1.5 && args.amount % 2 == 0 && 7 / 2 == 3",
        "server == 'shop' && tool in ['refund', 'void'] && tenant == 'acme' && user == null && toolset != 'support'",
        "annotations.destructiveHint && attributes.on_call && !has(attributes.other) && 'limit' in attributes",
        "args.to.trim().lowerAscii().endsWith('@example.com') && args.to.split('@')[1] == 'Example.com'",
        "args.to.matches('(?i)^ ann@') && !matches(tool, '^get_')",
        "args.items.all(it, it.n < 3) && args.items.exists_one(it, it.n == 2) && size(args.items) == 2",
        "args.items.map(it, it.n) == [1, 2] && args.items + [3] == [{'n': 1}, {'n': 2}, 3] && args.items[1].n == 2",
        "history.exists(c, c.server == 'web') && history.filter(c, c.args.n > 1).size() == 1",
        "args.no == null && args.?missing.orValue(7) == 7 && args.all(key, key != 'admin')",
        "type(args.to) == string && type(args.items) == list && string(args.amount) == '150' && int(args.price) == 2",
        "timestamp('2030-01-02T00:00:00Z') - timestamp('2030-01-01T00:00:00Z') > duration('1h')",
        "now.getHours('Europe/Berlin') == 10 && now - timestamp('2030-01-01T00:00:00Z') > duration('72h')",
        "history.map(c, c.args.n).sum() + args.amount == 153 && [].sum() == 0 && [1, 2.5].sum() == 3.5",
        "history.all(c, args.items.all(c, c.n > 0))",
        "history.map(c, c.args).exists(it, it.n == 2)",
        "args.missing > 1 || true",
    ] {
        assert_eq!(evaluate(source, arguments), Ok(true), "{source}");
    }
}

#[test]
fn a_missing_value_is_named() {
    assert_eq!(evaluate("args.amount > 1", "{}"), Err(Unevaluable::Error("`amount` is missing".into())));
}

#[test]
fn every_spelling_of_a_number_has_the_same_value() {
    for x in ["150", "150.0", "1.5e2", "15E+1", "150.000000000000000000000"] {
        assert_eq!(with_x("args.x == 150 && args.x / 100 > 1 && args.x in [150]", x), Some(true), "{x}");
    }
}

#[test]
fn a_value_of_another_type_cannot_be_compared() {
    for (source, x) in [
        ("args.x > 100", r#""5000""#),
        ("args.x == 22", r#""22""#),
        ("args.x != 22", r#""22""#),
        ("args.x in [22, 23]", r#""22""#),
        ("args.x in {22: true}", r#""22""#),
        ("22 in args.x", r#"["22"]"#),
        ("args.x == '22'", "22"),
        ("args.x == true", "1"),
        ("args.x == true", r#""true""#),
        ("args.x == 'production'", r#"["production"]"#),
        ("args.x == [22]", r#"["22"]"#),
        ("args.x > 100", "null"),
        ("double(args.x) > 100", r#""NaN""#),
        ("args.x.sum() > 100", r#"[1, "500"]"#),
        ("args.x", "1"),
    ] {
        assert_eq!(with_x(source, x), None, "{source} with {x}");
    }
}

#[test]
fn a_long_number_is_compared_only_where_rounding_cannot_matter() {
    for (source, x, expected) in [
        ("args.x > 100", "100.00000000000000000001", None),
        ("args.x > 100", "99.10000000000000000001", Some(false)),
        ("args.x > 100", "18446744073709551621", Some(true)),
        ("args.x > 100", "1e400", None),
        ("args.x > 0", "1e-400", None),
        ("args.x == 9007199254740993", "9007199254740993", Some(true)),
        ("args.x == 9007199254740992", "9007199254740993", None),
        ("args.x > 9007199254740992.0", "9007199254740993", None),
        ("args.x > 0.3", "0.30000000000000004", Some(true)),
        ("args.x + 1 > 101", "100.00000000000000000001", None),
    ] {
        assert_eq!(with_x(source, x), expected, "{source} with {x}");
    }
}

#[test]
fn escapes_in_keys_and_text_are_undone() {
    assert_eq!(evaluate("args.stage == 'prod'", r#"{"st\u0061ge": "pr\u006fd"}"#), Ok(true));
}

#[test]
fn what_parsers_read_differently_cannot_be_evaluated() {
    for (source, arguments) in [
        ("args.amount > 100", r#"{"amount": 5, "Amount": 5000}"#),
        ("has(args.force)", r#"{"FORCE": true}"#),
        ("'stage' in args", r#"{"ſtage": 1}"#),
        ("args.to == 'x'", r#"{"to": "x\ud83d"}"#),
        ("args.exists(key, key != 'a')", r#"{"a": 1, "\ud83d": 2}"#),
    ] {
        assert!(evaluate(source, arguments).is_err(), "{source} with {arguments}");
    }
}

#[test]
fn work_is_limited_whatever_causes_it() {
    let long_text = format!(r#"{{"x": "{}"}}"#, "a".repeat(1 << 20));
    let long_list = format!(r#"{{"x": [{}0]}}"#, "0,".repeat(20_000));
    let doubling = format!("[args.x]{}.size() > 0", ".map(a, [a, a])".repeat(20));
    for (source, arguments) in [
        ("args.x.all(a, args.x.all(b, a == b)) || true", &long_list),
        (&format!("[args.x]{}.size() > 0", ".map(a, a + a)".repeat(20)), &long_text),
        (&doubling, &long_text),
        ("args.x.split('').size() > 0", &long_text),
        ("args.x.matches('(a|b){400}c')", &long_text),
    ] {
        assert_eq!(evaluate(source, arguments), Err(Unevaluable::TooMuchWork), "{source}");
    }
}

#[test]
fn long_arguments_are_within_the_limit() {
    let arguments = format!(r#"{{"text": "{}", "rows": [{}0]}}"#, "a".repeat(7 << 20), "0,".repeat(100_000));
    assert_eq!(evaluate("args.text.contains('b') || args.rows.exists(it, it > 0)", &arguments), Ok(false));
}

#[test]
fn a_refusal_has_the_position_and_the_cause() {
    for (source, expected) in [
        ("args.amount >", "line 1, column 14: Syntax error"),
        ("true &&\n  arg.amount > 1", "line 2, column 3: there is no variable `arg`"),
        ("'é' == tool && arg", "line 1, column 16: there is no variable `arg`"),
        ("history.exists(c, d.server == 'web')", "column 19: there is no variable `d`"),
        ("tool.lower() == 'a'", "there is no function `lower`"),
        ("tool.matches('(')", "column 14: the regular expression is not valid"),
        ("tool.matches(args.x)", "written as a string"),
        ("history.exists(c, c.sever == 'web')", "has no `sever`"),
        ("history.exists(c, c.status == 'success')", "there is no status `success`"),
        ("history.exists(c, c.status in ['failed', 'ok'])", "there is no status `ok`"),
        ("now - timestamp(args.at) > duration('30d')", "a duration is written like '720h'"),
        ("now > timestamp('2030-01-01')", "a timestamp is written like"),
        ("args.all(key, value, true)", "`list.all(item, expression)`"),
        ("history.filter(c, c.server == 'a').exists(d, d.status == 'success')", "there is no status"),
        ("history.size > 1", "`history` is a list"),
        ("now.getHours('Europe/Berlinn') > 17", "`now` is used as in"),
        ("now.hour > 17", "`now` is used as in"),
        ("now > '2030-01-01'", "`now` is used as in"),
        ("sum(args.amounts) > 1", "`list.sum()`"),
        ("tool = 'a'", "CEL's operators are =="),
        (" ", "`when` is empty"),
    ] {
        assert!(refusal(source).contains(expected), "{source}: {}", refusal(source));
    }
}

#[test]
fn size_and_depth_are_limited() {
    assert!(refusal(&"1 + ".repeat(3000)).contains("8192 bytes"));
    for (open, close) in [("(", ")"), ("[", "]"), ("", " + 1"), ("", ".a"), ("true ? 1 : ", "")] {
        assert!(
            refusal(&format!("{}args{}", open.repeat(500), close.repeat(500))).contains("not valid"),
            "{open}{close}"
        );
    }
}
