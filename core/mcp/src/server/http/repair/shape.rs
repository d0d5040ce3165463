//! Describes the form that clients require of a JSON value, and makes the smallest change that gives a value that form.

use chrono::{DateTime, Timelike};

use crate::RawJson;

pub(super) enum Shape {
    Text,
    Boolean,
    Integer,
    /// A number from 0 to 1.
    UnitInterval,
    /// An RFC 3339 timestamp with a time zone.
    Time,
    /// One of these strings.
    OneOf(&'static [&'static str]),
    /// An object with these members, and any others.
    Object(&'static [Member]),
    /// An array of items in this shape. Items that cannot be repaired are dropped.
    List(&'static Shape),
    Custom(fn(&RawJson) -> Verdict),
}

/// A member of an object: its name, its shape, and what to do if its value is absent or unusable.
pub(super) type Member = (&'static str, Shape, Fallback);

pub(super) enum Fallback {
    /// Leave the member out, since it is optional.
    Omit,
    /// Treat the whole object as unusable.
    Reject,
    /// Use this JSON instead.
    Use(&'static str),
    /// Use the value's JSON text as a string, or an empty string if it is absent or `null`.
    Stringify,
    /// Use the value of this other member.
    Copy(&'static str),
}

/// The result of checking a value against a shape.
pub(super) enum Verdict {
    Fits,
    Repaired(RawJson),
    Unusable,
}

impl Verdict {
    fn of(fits: bool) -> Self {
        if fits { Self::Fits } else { Self::Unusable }
    }

    /// The value to use in place of `value`, or `None` if it is unusable.
    pub(super) fn applied_to(self, value: RawJson) -> Option<RawJson> {
        match self {
            Self::Fits => Some(value),
            Self::Repaired(repaired) => Some(repaired),
            Self::Unusable => None,
        }
    }
}

impl Shape {
    /// Repairs `value` to have this shape. A value that already fits, or cannot be repaired, is returned unchanged.
    pub(super) fn repair(&self, value: RawJson) -> RawJson {
        match self.check(&value) {
            Verdict::Repaired(repaired) => repaired,
            Verdict::Fits | Verdict::Unusable => value,
        }
    }

    pub(super) fn check(&self, value: &RawJson) -> Verdict {
        match self {
            Self::Text => Verdict::of(value.as_bytes().starts_with(b"\"")),
            Self::Boolean => match value.as_str() {
                "true" | "false" => Verdict::Fits,
                r#""true""# | "1" => Verdict::Repaired(RawJson::literal("true")),
                r#""false""# | "0" => Verdict::Repaired(RawJson::literal("false")),
                _ => Verdict::Unusable,
            },
            Self::Integer => {
                Verdict::of(value.read::<f64>().is_ok_and(|it| it.fract() == 0.0 && it.abs() < 2f64.powi(53)))
            }
            Self::UnitInterval => Verdict::of(value.read::<f64>().is_ok_and(|it| (0.0..=1.0).contains(&it))),
            Self::Time => Verdict::of(value.text().is_some_and(|text| is_time(&text))),
            Self::OneOf(words) => Verdict::of(value.text().is_some_and(|text| words.contains(&&*text))),
            Self::Object(members) => check_object(members, value),
            Self::List(shape) => check_list(shape, value),
            Self::Custom(check) => check(value),
        }
    }
}

/// The TypeScript SDK is stricter than RFC 3339: it accepts no space, no lowercase `t` or `z`, and no leap second.
fn is_time(text: &str) -> bool {
    let is_plain = text.is_ascii() && !text.contains([' ', 't', 'z']);
    is_plain && DateTime::parse_from_rfc3339(text).is_ok_and(|time| time.nanosecond() < 1_000_000_000)
}

fn check_object(members: &[Member], object: &RawJson) -> Verdict {
    if !object.is_object() {
        return Verdict::Unusable;
    }
    if members.is_empty() {
        return Verdict::Fits;
    }

    // If a member is repeated, check the last one, because that is the one that clients use.
    let mut values: smallvec::SmallVec<[_; 12]> = smallvec::smallvec![None; members.len()];
    object.each_member(|key, value| {
        if let Some(place) = members.iter().position(|(name, ..)| *name == key) {
            values[place] = Some(value);
        }
    });

    let mut repaired: Option<RawJson> = None;
    for ((name, shape, fallback), value) in members.iter().zip(values) {
        let replacement = match (value.as_ref().map(|value| shape.check(value)), fallback) {
            (Some(Verdict::Fits), _) | (None, Fallback::Omit) => continue,
            (Some(Verdict::Repaired(value)), _) => Some(value),
            (_, Fallback::Omit) => None,
            (_, Fallback::Reject) => return Verdict::Unusable,
            (_, Fallback::Use(json)) => Some(RawJson::literal(json)),
            (_, Fallback::Copy(other)) => object.get(other),
            (_, Fallback::Stringify) => {
                Some(RawJson::of(value.as_ref().map(RawJson::as_str).filter(|it| *it != "null").unwrap_or_default()))
            }
        };
        repaired = Some(repaired.as_ref().unwrap_or(object).with(name, replacement));
    }
    repaired.map_or(Verdict::Fits, Verdict::Repaired)
}

fn check_list(shape: &Shape, list: &RawJson) -> Verdict {
    if !list.as_bytes().starts_with(b"[") {
        return Verdict::Unusable;
    }

    let mut items = list.items();
    let mut is_changed = false;
    items.retain_mut(|item| match shape.check(item) {
        Verdict::Fits => true,
        Verdict::Repaired(repaired) => {
            *item = repaired;
            is_changed = true;
            true
        }
        Verdict::Unusable => {
            is_changed = true;
            false
        }
    });
    if is_changed { Verdict::Repaired(RawJson::array(items)) } else { Verdict::Fits }
}
