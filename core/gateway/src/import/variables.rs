//! Finds and expands the variables in a config file's values, in the syntax of every known MCP client.
//!
//! A file does not say which client it was written for, so every syntax is recognised in every file. A value is
//! expanded once: a variable's value is never searched for more variables.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashSet},
};

use crate::{
    base::{Error, Result},
    masking::{is_secret_name, looks_like_a_key},
};

/// The longest variable name. A longer word after a `$` is taken for an API key that starts with a dollar sign.
const MAX_NAME_LENGTH: usize = 64;
/// The limit on the total size of the expanded values in one server's entry.
const MAX_EXPANDED_BYTES: usize = 1 << 20;

/// A reference to a variable in a config file.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reference<'a> {
    /// The reference as the file writes it, such as `${env:TOKEN}`.
    pub written: &'a str,
    /// The name of the environment variable. An input that a client would prompt for, such as `${input:api-key}`, gets
    /// the name `INPUT_API_KEY`.
    pub name: String,
    /// The value to use if the variable is unset or empty.
    pub default: Option<&'a str>,
}

impl<'a> Reference<'a> {
    /// Parses the reference at the start of `text`: `${NAME}`, `${env:NAME}`, `${NAME:-default}` or `$NAME`. These are
    /// the forms that the CLI's own config files allow. The reference is `written.len()` bytes long.
    pub fn parse(text: &'a str) -> Option<Self> {
        if let Some(opening) = ["${env:", "${"].into_iter().find(|opening| text.starts_with(opening)) {
            return Self::parse_braced(text, opening.len());
        }

        let name = leading_name(text.strip_prefix('$')?)?;
        Some(Self { written: &text[..1 + name.len()], name: name.into(), default: None })
    }

    /// Parses a reference in braces, whose `NAME}` or `NAME:-default}` begins at the offset `name_start` of `text`.
    fn parse_braced(text: &'a str, name_start: usize) -> Option<Self> {
        let name = leading_name(&text[name_start..])?;
        let after_name = &text[name_start + name.len()..];
        let (default, after) = match after_name.strip_prefix(":-") {
            Some(rest) => rest.split_once('}').map(|(default, after)| (Some(default), after))?,
            None => (None, after_name.strip_prefix('}')?),
        };
        Some(Self { written: &text[..text.len() - after.len()], name: name.into(), default })
    }

    /// Whether the reference is written as `${…}`, a form that is unlikely to occur in a value by accident.
    pub fn is_braced(&self) -> bool {
        self.written.starts_with("${")
    }

    /// Whether the variable's name suggests a credential, as `API_KEY` does.
    pub fn is_secret(&self) -> bool {
        is_secret_name(&self.name)
    }
}

/// Returns a variable's value, or the reason to skip the server that uses the variable.
pub type Resolve<'a> = &'a dyn Fn(&Reference) -> Result<String, String>;

/// Which text in a file counts as a variable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum VariableSyntax {
    /// Nothing is a variable.
    Literal,
    /// A bare `$NAME` is a variable only where it looks like one, and so not in the middle of a password.
    Heuristic,
    /// mcp2cli's syntax: every `$name` is a variable, and `$$` is a dollar sign.
    Mcp2cli,
}

/// A part of a value that a client replaces before it uses the value.
enum Placeholder<'a> {
    Variable(Reference<'a>),
    /// Stands for fixed text, as `${pathSeparator}` stands for `/`.
    Text(&'static str),
    /// Something that only the original client can expand, such as a file's content or a command's output.
    ClientOnly,
}

/// Expands the variables in the values of one server's entry.
pub(super) struct Expander<'a> {
    syntax: VariableSyntax,
    resolve: Resolve<'a>,
    expanded_bytes: Cell<usize>,
}

impl<'a> Expander<'a> {
    pub(super) fn new(syntax: VariableSyntax, resolve: Resolve<'a>) -> Self {
        Self { syntax, resolve, expanded_bytes: Cell::new(0) }
    }

    pub(super) fn expand(&self, text: &str) -> Result<String> {
        self.expand_with_env(text, &BTreeMap::new())
    }

    /// Like [`Self::expand`], but a variable that the entry's own `env` sets takes its value from there.
    pub(super) fn expand_with_env(&self, text: &str, env: &BTreeMap<String, String>) -> Result<String> {
        self.replace_placeholders(text, |written, placeholder| match placeholder {
            Placeholder::Variable(variable) => match env.get(&variable.name) {
                Some(value) => self.expand(value),
                None => self.value(&variable),
            },
            Placeholder::Text(text) => Ok(text.into()),
            Placeholder::ClientOnly => Err(client_only_error(written)),
        })
    }

    /// Expands a URL. Clients do not percent-encode a variable's value, so a `#` or `&` in it would cut a query
    /// parameter short. Such a value is an error.
    pub(super) fn expand_url(&self, url: &str, env: &BTreeMap<String, String>) -> Result<String> {
        self.replace_placeholders(url, |written, _| {
            let value = self.expand_with_env(written, env)?;
            let is_in_query = url.contains('?') && url.contains(&format!("={written}"));
            if is_in_query && value.contains(['#', '&']) {
                return Err(Error::invalid("a variable in its URL holds a `#` or `&`; percent-encode the value"));
            }
            Ok(value)
        })
    }

    /// Expands a shell script, such as the argument of `sh -c`. Variables that the shell will know are left to the
    /// shell. The user's other variables are expanded here, because the shell would find them empty.
    pub(super) fn expand_script(&self, script: &str, env: &BTreeMap<String, String>) -> Result<String> {
        let words = script.split_inclusive(|it| !is_name_character(it));
        let assigned: HashSet<_> = words.filter_map(|word| word.strip_suffix('=')).collect();
        self.replace_placeholders(script, |written, placeholder| match placeholder {
            Placeholder::Variable(variable) if written.starts_with('$') && !written.starts_with("${env") => {
                let is_in_env = env.contains_key(&variable.name) || ["PATH", "PWD"].contains(&&*variable.name);
                // `-e TOKEN=$TOKEN` looks like an assignment, but only passes the user's variable on.
                let is_assigned = assigned.contains(&*variable.name) && !variable.is_secret();
                if is_in_env || is_assigned { Ok(written.into()) } else { self.value(&variable) }
            }
            Placeholder::Variable(variable) => self.value(&variable),
            Placeholder::ClientOnly if written.contains("{file:") => Err(client_only_error(written)),
            Placeholder::Text(_) | Placeholder::ClientOnly => Ok(written.into()),
        })
    }

    /// Resolves the variable `name`, which the setting `key` names, as `bearer_token_env_var` does.
    pub(super) fn resolve_named(&self, key: &str, name: &str) -> Result<String> {
        // People put the token itself in such a setting, so the error must not quote `name`.
        if leading_name(name) != Some(name)
            || name.len() > MAX_NAME_LENGTH
            || (!is_upper_case(name) && looks_like_a_key(name))
        {
            return Err(Error::invalid(format!("`{key}` has to be the name of a variable, and not its value")));
        }
        self.value(&Reference { written: name, name: name.into(), default: None })
    }

    fn value(&self, reference: &Reference) -> Result<String> {
        (self.resolve)(reference).map_err(Error::invalid)
    }

    /// Replaces each placeholder in `text` with what `replacement` returns for its written and its parsed form.
    fn replace_placeholders(
        &self,
        text: &str,
        replacement: impl Fn(&str, Placeholder) -> Result<String>,
    ) -> Result<String> {
        if self.syntax == VariableSyntax::Literal {
            return Ok(text.to_owned());
        }

        let last_brace = text.rfind('}');
        let last_parenthesis = text.rfind(')');
        let last_closing = |close: char| if close == '}' { last_brace } else { last_parenthesis };

        let mut expanded = String::new();
        let mut copied = 0;
        for (at, _) in text.match_indices(['$', '{', '%']) {
            if at < copied {
                continue;
            }
            let Some((placeholder, length)) = self.parse_placeholder(&text[..at], &text[at..], last_closing) else {
                continue;
            };

            let value = replacement(&text[at..at + length], placeholder)?;
            self.expanded_bytes.set(self.expanded_bytes.get() + value.len());
            if self.expanded_bytes.get() > MAX_EXPANDED_BYTES {
                return Err(Error::invalid("its variables add up to more than 1 MiB"));
            }

            expanded.extend([&text[copied..at], &value]);
            copied = at + length;
        }
        Ok(expanded + &text[copied..])
    }

    /// Parses the placeholder at the start of `text`, and returns it with its length. `before` is the part of the value
    /// that precedes `text`. `last_closing` gives the offset of the last `}` or `)` in the whole value.
    fn parse_placeholder<'t>(
        &self,
        before: &str,
        text: &'t str,
        last_closing: impl Fn(char) -> Option<usize>,
    ) -> Option<(Placeholder<'t>, usize)> {
        let between = |open: &str, close: char| {
            let rest = text.strip_prefix(open)?;
            // Search only if the closing character is still to come. Otherwise each of many unclosed openings would
            // scan the rest of the value, which takes quadratic time.
            if last_closing(close)? <= before.len() {
                return None;
            }
            rest.split_once(close).map(|(inner, _)| (inner, open.len() + inner.len() + 1))
        };
        let name_between = |open: &str, close: &str| {
            let rest = text.strip_prefix(open)?.trim_start_matches(' ');
            let name = leading_name(rest)?;
            let after = rest[name.len()..].trim_start_matches(' ').strip_prefix(close)?;
            Some((name, text.len() - after.len()))
        };
        let variable = |name: &str, length: usize| {
            (Placeholder::Variable(Reference { written: &text[..length], name: name.into(), default: None }), length)
        };

        if self.syntax == VariableSyntax::Mcp2cli && text.starts_with("$$") {
            return Some((Placeholder::Text("$"), 2));
        }
        if let Some((_, length)) = between("{file:", '}').or_else(|| between("$(", ')')) {
            return Some((Placeholder::ClientOnly, length));
        }
        if let Some((inner, length)) = between("${", '}').filter(|(inner, _)| !inner.is_empty()) {
            return Some((braced_placeholder(&text[..length], inner), length));
        }
        let named = [("{env:", "}"), ("{{", "}}")];
        if let Some((name, length)) = named.into_iter().find_map(|(open, close)| name_between(open, close)) {
            return Some(variable(name, length));
        }
        if let Some(name) = text.strip_prefix("$env:").and_then(leading_name) {
            return Some(variable(name, "$env:".len() + name.len()));
        }

        let name = leading_name(&text[1..])?;
        let after = &text[1 + name.len()..];
        match text.chars().next()? {
            '$' if self.syntax == VariableSyntax::Mcp2cli || is_bare_variable(before, name, after) => {
                Some(variable(name, 1 + name.len()))
            }
            '%' if is_windows_variable(name, after) => Some(variable(name, 2 + name.len())),
            _ => None,
        }
    }
}

fn client_only_error(written: &str) -> Error {
    // A command may hold a secret, so the error does not quote it.
    let shown = if written.starts_with("$(") { "$(…)" } else { written };
    Error::invalid(format!("it uses {shown}, which only its own client can fill; put the value in"))
}

/// Parses a placeholder in braces: `${NAME}`, `${env:NAME}`, `${NAME:-default}`, `${NAME:?message}`, `${input:id}` and
/// the like. `inner` is the text between the braces.
fn braced_placeholder<'t>(written: &'t str, inner: &'t str) -> Placeholder<'t> {
    let variable = |name: &str| Placeholder::Variable(Reference { written, name: name.into(), default: None });
    if let Some(id) = inner.strip_prefix("input:").or(inner.strip_prefix("user_config.")) {
        return variable(&format!("INPUT_{}", id.to_ascii_uppercase().replace(|it| !is_name_character(it), "_")));
    }
    if ["/", "pathSeparator"].contains(&inner) {
        return Placeholder::Text("/");
    }
    // A variable nested in another's default, as in `${A:-${B}}`, is not supported.
    if inner.contains('{') {
        return Placeholder::ClientOnly;
    }

    let prefix = ["env:", "env.", "localEnv:"].into_iter().find(|prefix| inner.starts_with(prefix)).unwrap_or_default();
    let rest = &inner[prefix.len()..];
    if rest == "userHome" {
        return variable("HOME");
    }
    if let Some(name) = leading_name(rest)
        && rest[name.len()..].starts_with(":?")
    {
        return variable(name);
    }
    Reference::parse_braced(written, "${".len() + prefix.len()).map_or(Placeholder::ClientOnly, Placeholder::Variable)
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The variable name at the start of `text`, if there is one.
fn leading_name(text: &str) -> Option<&str> {
    let length = text.find(|it| !is_name_character(it)).unwrap_or(text.len());
    let name = &text[..length];
    name.starts_with(|first: char| !first.is_ascii_digit()).then_some(name)
}

fn is_upper_case(name: &str) -> bool {
    name.len() > 1 && !name.contains(|it: char| it.is_ascii_lowercase())
}

/// Guesses whether the `$name` between `before` and `after` is a variable. `Bearer $token`, `/$HOST/` and `-p$PASSWORD`
/// hold one. `pa$word`, `pa$WORD`, `?$filter=x` and `$2b$10$x` do not.
fn is_bare_variable(before: &str, name: &str, after: &str) -> bool {
    let starts_word = !before.ends_with(|last: char| last.is_ascii_alphanumeric() || last == '$');
    let is_whole_word = before.chars().next_back().is_none_or(|last| " =:".contains(last)) && after.is_empty();
    let signs = [starts_word, is_upper_case(name), name.contains('_') || is_secret_name(name)];
    name.len() <= MAX_NAME_LENGTH && (is_whole_word || signs.into_iter().filter(|sign| *sign).count() >= 2)
}

/// Whether `%name`, followed by `after`, is a Windows variable such as `%APPDATA%`. The `%C3%` in the percent-encoded
/// `%C3%A9` is not one.
fn is_windows_variable(name: &str, after: &str) -> bool {
    let is_escape = |text: &str| text.as_bytes().get(..2).is_some_and(|two| two.iter().all(u8::is_ascii_hexdigit));
    let Some(after) = after.strip_prefix('%') else { return false };
    name.len() > 2 && is_upper_case(name) && !(is_escape(name) && is_escape(after))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(reference: &Reference) -> Result<String, String> {
        Ok(format!("<{}{}>", reference.name, reference.default.unwrap_or_default()))
    }

    fn marked(text: &str) -> Result<String> {
        Expander::new(VariableSyntax::Heuristic, &mark).expand(text)
    }

    #[test]
    fn each_clients_spelling_is_a_variable() {
        for spelling in
            ["${KEY}", "${env:KEY}", "$KEY", "{env:KEY}", "%KEY%", "$env:KEY", "{{ KEY }}", "${KEY:?set it}"]
        {
            assert_eq!(marked(&format!("Bearer {spelling}")).unwrap(), "Bearer <KEY>");
            assert_eq!(marked(&format!("é?k={spelling}&x=1")).unwrap(), "é?k=<KEY>&x=1");
        }
        let others = "${input:api-key} ${A:-b (c)} ${userHome}${/}x -p$PASSWORD &k=$apiKey& $token";
        assert_eq!(marked(others).unwrap(), "<INPUT_API_KEY> <Ab (c)> <HOME>/x -p<PASSWORD> &k=<apiKey>& <token>");
    }

    #[test]
    fn a_reference_is_parsed_only_in_the_forms_of_the_clis_own_files() {
        for (written, default) in [("${KEY}", None), ("${env:KEY}", None), ("${KEY:-a b}", Some("a b")), ("$KEY", None)]
        {
            let text = format!("{written}/rest}}");
            let reference = Reference::parse(&text).unwrap();
            assert_eq!((reference.written, &*reference.name, reference.default), (written, "KEY", default));
        }
        for text in ["KEY", " $KEY", "$$KEY", "$1", "${", "${KEY", "${KEY:-a", "${KEY:?a}", "${input:key}", "%KEY%"] {
            assert!(Reference::parse(text).is_none(), "{text}");
        }
    }

    #[test]
    fn a_password_or_an_encoded_url_is_left_alone() {
        for text in
            ["pa$word", "pa$WORD", "pa$$W0RD", "$2b$10$abc", "?$filter=a&$top=1", "%C3%A9T%C3%A9", "100%", "$", "${"]
        {
            assert_eq!(marked(text).unwrap(), text);
        }
        assert_eq!(marked(r#"{"a": {"b": "{{.Name}}"}}"#).unwrap(), r#"{"a": {"b": "{{.Name}}"}}"#);
    }

    #[test]
    fn what_only_a_client_can_fill_is_an_error() {
        for text in ["{file:~/key}", "${file:~/key}", "$(gh auth token)", "${{ secrets.KEY }}", "${A:-${B}}"] {
            assert!(marked(text).unwrap_err().to_string().contains("only its own client"), "{text}");
        }
    }

    #[test]
    fn a_script_keeps_the_variables_that_its_shell_knows() {
        let env = [("OWN".to_owned(), String::new())].into();
        let script = Expander::new(VariableSyntax::Heuristic, &mark)
            .expand_script("DIR=$(pwd); x $DIR $OWN $PATH -e KEY=$KEY", &env);
        assert_eq!(script.unwrap(), "DIR=$(pwd); x $DIR $OWN $PATH -e KEY=<KEY>");
    }
}
