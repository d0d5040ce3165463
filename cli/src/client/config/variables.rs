//! Expands `${VAR}` from the user's environment. Values are expanded one at a time, after the file is parsed, so that a
//! variable cannot change the file's structure.

use toolway_gateway::import::Reference;

/// The variable's value. Its default applies if it is unset or empty.
pub(crate) fn value(reference: &Reference) -> Option<String> {
    match (std::env::var(&reference.name), reference.default) {
        (Ok(value), Some(default)) if value.is_empty() => Some(default.to_owned()),
        (Ok(value), _) => Some(value),
        (Err(_), default) => default.map(str::to_owned),
    }
}

/// The error message for a variable that is not set.
pub(super) fn unset_message(reference: &Reference) -> String {
    let hint = if reference.is_braced() { "" } else { "; for a dollar sign, write $$" };
    format!("the variable {} is not set{hint}", reference.name)
}

/// Replaces each reference in `text` with what `resolve` returns for it, and each `$$` with a dollar sign.
pub(super) fn expand<E>(mut text: &str, mut resolve: impl FnMut(&Reference) -> Result<String, E>) -> Result<String, E> {
    let mut expanded = String::new();
    while let Some(start) = text.find('$') {
        expanded.push_str(&text[..start]);
        text = &text[start..];

        if let Some(reference) = Reference::parse(text) {
            expanded.push_str(&resolve(&reference)?);
            text = &text[reference.written.len()..];
        } else {
            expanded.push('$');
            text = text.strip_prefix("$$").unwrap_or(&text[1..]);
        }
    }
    Ok(expanded + text)
}

/// Escapes a value for a config file: doubles every `$` that does not start a `${VAR}`, so that only those are
/// expanded.
pub(crate) fn quote(text: &str) -> String {
    let mut quoted = String::new();
    for (at, character) in text.char_indices() {
        if character == '$' && !Reference::parse(&text[at..]).is_some_and(|reference| reference.is_braced()) {
            quoted.push('$');
        }
        quoted.push(character);
    }
    quoted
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
