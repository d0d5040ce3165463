//! Fills `${VAR}` from the user's environment. It works on one value at a time, so no value can change a file's form.

pub(crate) struct Reference<'a> {
    pub(crate) written: &'a str,
    pub(crate) name: &'a str,
    default: Option<&'a str>,
}

/// A default also stands in for an empty value.
pub(crate) fn value(name: &str, default: Option<&str>) -> Option<String> {
    std::env::var(name).ok().filter(|it| !it.is_empty() || default.is_none()).or(default.map(str::to_owned))
}

impl Reference<'_> {
    pub(crate) fn value(&self) -> Option<String> {
        value(self.name, self.default)
    }

    pub(crate) fn complaint(&self) -> String {
        let cure = if self.written.starts_with("${") { "" } else { "; for a dollar sign, write $$" };
        format!("the variable {} is not set{cure}", self.name)
    }
}

fn name_at(text: &str) -> Option<&str> {
    let length = text.find(|it: char| !it.is_ascii_alphanumeric() && it != '_').unwrap_or(text.len());
    Some(&text[..length]).filter(|name| name.starts_with(|first: char| !first.is_ascii_digit()))
}

/// The reference that `text` begins with, and its length: `${VAR}`, `${env:VAR}`, `${VAR:-default}`, or `$VAR`.
pub(super) fn reference(text: &str, takes_bare: bool) -> Option<(Reference<'_>, usize)> {
    let (name, default, length) = match text.strip_prefix("${") {
        Some(rest) => {
            let rest = rest.strip_prefix("env:").unwrap_or(rest);
            let name = name_at(rest)?;
            let (default, after) = match rest[name.len()..].strip_prefix(":-") {
                Some(rest) => rest.split_once('}').map(|(default, after)| (Some(default), after))?,
                None => (None, rest[name.len()..].strip_prefix('}')?),
            };
            (name, default, text.len() - after.len())
        }
        None => name_at(text.strip_prefix('$')?).filter(|_| takes_bare).map(|name| (name, None, name.len() + 1))?,
    };
    Some((Reference { written: &text[..length], name, default }, length))
}

/// Puts what `fill` gives in the place of each reference. `$$` is a dollar sign.
pub(crate) fn expand<E>(mut text: &str, mut fill: impl FnMut(&Reference) -> Result<String, E>) -> Result<String, E> {
    let mut out = String::new();
    while let Some(start) = text.find('$') {
        out.push_str(&text[..start]);
        text = &text[start..];
        let (value, length) = match reference(text, true) {
            Some((reference, length)) => (fill(&reference)?, length),
            None => ("$".into(), if text.starts_with("$$") { 2 } else { 1 }),
        };
        out.push_str(&value);
        text = &text[length..];
    }
    Ok(out + text)
}

/// Writes a value for a config file, so that only its `${VAR}` are expanded.
pub(crate) fn quote(text: &str) -> String {
    let is_plain = |at: usize| text[at..].starts_with('$') && reference(&text[at..], false).is_none();
    text.char_indices().flat_map(|(at, it)| std::iter::repeat_n(it, 1 + usize::from(is_plain(at)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(text: &str) -> String {
        expand(text, |it| Ok::<_, ()>(format!("<{}{}>", it.name, it.default.unwrap_or_default()))).unwrap()
    }

    #[test]
    fn finds_each_spelling_and_leaves_what_is_no_reference() {
        let text = "${A}${env:B}${C:-d e} $D/$$E $1 ${input:x} ${ $";
        assert_eq!(marked(text), "<A><B><Cd e> <D>/$E $1 ${input:x} ${ $");
    }

    #[test]
    fn a_quoted_value_reads_as_it_was_given() {
        assert_eq!(marked(&quote("a$b$$c${D}$${E}é$")), "a$b$$c<D>$<E>é$");
    }
}
