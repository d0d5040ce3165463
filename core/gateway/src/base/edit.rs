//! The conditions of an edit, and the ETags that they compare.

use chrono::{DateTime, Utc};

use super::{Code, Error, Result};

/// Something that has an ETag.
pub trait Versioned {
    /// When it was last changed, or `None` if it has not been saved.
    fn updated_at(&self) -> Option<DateTime<Utc>>;

    /// Its ETag, with the quotes. It changes whenever its settings do.
    fn etag(&self) -> Option<String> {
        self.updated_at().map(|time| format!("\"{}\"", tag(time)))
    }
}

fn tag(updated_at: DateTime<Utc>) -> String {
    format!("{:x}", updated_at.timestamp_micros())
}

/// How to make an edit. By default it has no conditions and is stored.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EditOptions {
    /// The `If-Match` header: the stored version must have one of these ETags. `*` matches any version.
    pub if_match: Option<String>,
    /// The `If-None-Match` header: the stored version must have none of these ETags. With `*`, there must be none.
    pub if_none_match: Option<String>,
    /// Whether to check the edit and give its result, but store nothing.
    pub dry_run: bool,
}

impl EditOptions {
    /// Checks the conditions against the stored version's `updated_at`, if there is one. Call it under the edit's lock.
    pub(crate) fn check(&self, updated_at: Option<DateTime<Utc>>) -> Result<()> {
        // A proxy that compresses an answer marks its ETag as weak. It still names exactly one version.
        let is_current = |listed: &str| {
            let listed = listed.trim();
            updated_at
                .is_some_and(|time| listed == "*" || listed.trim_start_matches("W/").trim_matches('"') == tag(time))
        };
        let matches = |list: &Option<String>| list.as_ref().map(|list| list.split(',').any(is_current));
        let detail = match (matches(&self.if_match), matches(&self.if_none_match)) {
            (Some(false), _) if updated_at.is_none() => "`If-Match` was given, but there is nothing of this name",
            (Some(false), _) => "`If-Match` is not the current ETag; get it again to see what has changed",
            (_, Some(true)) => "`If-None-Match` was given, and it exists",
            _ => return Ok(()),
        };
        Err(Error::new(Code::PreconditionFailed, detail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn if_match_takes_a_list_a_weak_tag_or_a_star() {
        let stored = DateTime::from_timestamp_micros(0xabc);
        let holds = |list: &str, stored| {
            EditOptions { if_match: Some(list.into()), ..Default::default() }.check(stored).is_ok()
        };
        for list in [r#""abc""#, r#"W/"abc""#, r#""x", "abc""#, "*"] {
            assert!(holds(list, stored) && !holds(list, None), "{list}");
        }
        for list in [r#""ab""#, "", r#""*""#] {
            assert!(!holds(list, stored), "{list}");
        }
    }
}
