//! Parses how long a provider asks us to wait before a retry.

use std::time::{Duration, SystemTime};

use serde_json::Value;

/// The phrases that introduce a delay in an error's message.
const PHRASES: [&str; 5] = ["try again in ", "try again after ", "retry in ", "retry after ", "please wait "];

/// The delay in `retry-after-ms` or `Retry-After`. `header` looks up a header by its name.
pub(super) fn in_headers<'a>(header: impl Fn(&'static str) -> Option<&'a str>) -> Option<Duration> {
    let number = |name| header(name)?.trim().parse::<f64>().ok();
    let seconds = number("retry-after-ms").map(|millis| millis / 1000.0).or(number("retry-after"));
    let until_date = || httpdate::parse_http_date(header("retry-after")?).ok()?.duration_since(SystemTime::now()).ok();
    seconds.and_then(duration).or_else(until_date)
}

/// The delay in an error object's members or in its `message`, which must be in lower case. An error inside a stream
/// has no HTTP headers to carry it.
pub(super) fn in_error(error: &Value, message: &str) -> Option<Duration> {
    // Google's `RetryInfo`, such as `"retryDelay": "1.5s"`.
    let details = error["details"].as_array().into_iter().flatten();
    let delays = details.filter_map(|detail| detail["retryDelay"].as_str());
    let in_message = PHRASES.iter().filter_map(|phrase| Some(message.split_once(phrase)?.1));

    let seconds = error["metadata"]["retry_after_seconds"].as_f64().or(error["retry_after"].as_f64());
    let stated = in_headers(|name| error["headers"][name].as_str()).or(seconds.and_then(duration));
    stated.or_else(|| delays.chain(in_message).find_map(time_at_start))
}

/// Parses a time such as `1m2.5s`, `20ms` or `26 seconds` at the start of a text.
fn time_at_start(text: &str) -> Option<Duration> {
    let mut seconds = 0.0;
    let mut rest = text;
    while let Some((amount, after)) = amount_at_start(rest) {
        seconds += amount;
        rest = after;
    }
    duration(seconds)
}

/// Parses one number with its unit. Returns it in seconds, and the text after it.
fn amount_at_start(text: &str) -> Option<(f64, &str)> {
    let after_number = text.trim_start_matches(|it: char| it.is_ascii_digit() || it == '.');
    let number: f64 = text[..text.len() - after_number.len()].parse().ok()?;

    let from_unit = after_number.trim_start();
    let rest = from_unit.trim_start_matches(char::is_alphabetic);
    let unit = match &from_unit[..from_unit.len() - rest.len()] {
        "ms" | "millisecond" | "milliseconds" => 0.001,
        "s" | "sec" | "second" | "seconds" => 1.0,
        "m" | "min" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        _ => return None,
    };
    Some((number * unit, rest.trim_start()))
}

/// `None` unless the number is a valid duration above zero.
fn duration(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok().filter(|wait| !wait.is_zero())
}
