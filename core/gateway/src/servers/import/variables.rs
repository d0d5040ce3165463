//! Finds the variables in a config file's values, in every client's spelling, and has them filled.
//!
//! A file does not say which client reads it, so all spellings count in every file. A value is filled once, and what a
//! variable holds is never read as a variable again.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashSet},
};

use crate::{
    Error, Result,
    servers::scrubber::{looks_like_a_key, names_a_secret},
};

/// A longer word after a `$` is a key that begins with one.
const MAX_NAME_LENGTH: usize = 64;
/// What the variables of one server may add up to.
const MAX_FILLED_BYTES: usize = 1 << 20;

/// A use of a variable in a config file.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reference<'a> {
    /// As the file has it, such as `${env:TOKEN}`.
    pub written: &'a str,
    /// The environment variable. What a client would ask for, as `${input:api-key}`, is `INPUT_API_KEY`.
    pub name: String,
    /// Its value if it is unset or empty.
    pub default: Option<&'a str>,
}

impl Reference<'_> {
    /// Whether its name is one that credentials have.
    pub fn is_secret(&self) -> bool {
        names_a_secret(&self.name)
    }
}

/// Gives a variable's value, or else the reason to skip its server.
pub type Resolve<'a> = &'a dyn Fn(&Reference) -> Result<String, String>;

/// What a `$` means in a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dollars {
    /// Nothing is a variable.
    Literal,
    /// `$NAME` is a variable where it looks like one, and not in the middle of a password.
    Usual,
    /// Every `$name` is a variable, and `$$` is a dollar sign.
    Mcp2cli,
}

enum Placeholder<'a> {
    Variable(Reference<'a>),
    Text(&'static str),
    /// Something that only its client can fill, such as a file's content or a command's output.
    Foreign,
}

pub(super) struct Filler<'a> {
    dollars: Dollars,
    resolve: Resolve<'a>,
    filled_bytes: Cell<usize>,
}

impl<'a> Filler<'a> {
    pub(super) fn new(dollars: Dollars, resolve: Resolve<'a>) -> Self {
        Self { dollars, resolve, filled_bytes: Cell::new(0) }
    }

    pub(super) fn fill(&self, text: &str) -> Result<String> {
        self.fill_from(text, &BTreeMap::new())
    }

    /// A variable that the entry's own `env` sets comes from there.
    pub(super) fn fill_from(&self, text: &str, env: &BTreeMap<String, String>) -> Result<String> {
        self.replace(text, |written, placeholder| match placeholder {
            Placeholder::Variable(it) => env.get(&it.name).map_or_else(|| self.value(&it), |own| self.fill(own)),
            Placeholder::Text(text) => Ok(text.into()),
            Placeholder::Foreign => Err(foreign(written)),
        })
    }

    /// Clients put a value into a URL as it is, so a key with one of the URL's own characters would be cut short.
    pub(super) fn fill_url(&self, url: &str, env: &BTreeMap<String, String>) -> Result<String> {
        self.replace(url, |written, _| {
            let value = self.fill_from(written, env)?;
            let is_in_query = url.contains('?') && url.contains(&format!("={written}"));
            if is_in_query && value.contains(['#', '&']) {
                return Err(Error::invalid("a variable in its URL holds a `#` or `&`; percent-encode the value"));
            }
            Ok(value)
        })
    }

    /// A shell fills what it knows itself. It would find the user's other variables empty.
    pub(super) fn fill_script(&self, script: &str, env: &BTreeMap<String, String>) -> Result<String> {
        let words = script.split_inclusive(|it| !is_in_name(it));
        let assigned: HashSet<_> = words.filter_map(|word| word.strip_suffix('=')).collect();
        self.replace(script, |written, placeholder| match placeholder {
            Placeholder::Variable(it) if written.starts_with('$') && !written.starts_with("${env") => {
                let is_known = env.contains_key(&it.name) || ["PATH", "PWD"].contains(&&*it.name);
                // `-e TOKEN=$TOKEN` passes a variable on, and does not set it.
                let is_assigned = assigned.contains(&*it.name) && !it.is_secret();
                if is_known || is_assigned { Ok(written.into()) } else { self.value(&it) }
            }
            Placeholder::Variable(it) => self.value(&it),
            Placeholder::Foreign if written.contains("{file:") => Err(foreign(written)),
            Placeholder::Text(_) | Placeholder::Foreign => Ok(written.into()),
        })
    }

    /// The value of a variable that a setting names, as `bearer_token_env_var` does.
    pub(super) fn named(&self, key: &str, name: &str) -> Result<String> {
        // People put the token itself there, so the text is not quoted.
        if name_at(name) != Some(name)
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

    fn replace(&self, text: &str, with: impl Fn(&str, Placeholder) -> Result<String>) -> Result<String> {
        let (last_brace, last_parenthesis) = (text.rfind('}'), text.rfind(')'));
        let last_closing = |close: char| if close == '}' { last_brace } else { last_parenthesis };
        let mut filled = String::new();
        let mut copied = 0;
        for (at, _) in text.match_indices(['$', '{', '%']).filter(|_| self.dollars != Dollars::Literal) {
            if at < copied {
                continue;
            }
            let Some((placeholder, length)) = self.placeholder(&text[..at], &text[at..], last_closing) else {
                continue;
            };
            let value = with(&text[at..at + length], placeholder)?;
            self.filled_bytes.set(self.filled_bytes.get() + value.len());
            if self.filled_bytes.get() > MAX_FILLED_BYTES {
                return Err(Error::invalid("its variables add up to more than 1 MiB"));
            }
            filled.extend([&text[copied..at], &value]);
            copied = at + length;
        }
        Ok(filled + &text[copied..])
    }

    /// The one that `text` begins with, and its length.
    fn placeholder<'t>(
        &self,
        before: &str,
        text: &'t str,
        last_closing: impl Fn(char) -> Option<usize>,
    ) -> Option<(Placeholder<'t>, usize)> {
        let between = |open: &str, close: char| {
            // A search either consumes what it has passed, or is not made. So a long text is read once.
            let rest = text.strip_prefix(open).filter(|_| last_closing(close) > Some(before.len()))?;
            rest.split_once(close).map(|(inner, _)| (inner, open.len() + inner.len() + 1))
        };
        let name_between = |open: &str, close: &str| {
            let rest = text.strip_prefix(open)?.trim_start_matches(' ');
            let name = name_at(rest)?;
            let after = rest[name.len()..].trim_start_matches(' ').strip_prefix(close)?;
            Some((name, text.len() - after.len()))
        };
        let variable = |name: &str, length: usize| {
            (Placeholder::Variable(Reference { written: &text[..length], name: name.into(), default: None }), length)
        };
        if self.dollars == Dollars::Mcp2cli && text.starts_with("$$") {
            return Some((Placeholder::Text("$"), 2));
        }
        if let Some((_, length)) = between("{file:", '}').or_else(|| between("$(", ')')) {
            return Some((Placeholder::Foreign, length));
        }
        if let Some((inner, length)) = between("${", '}').filter(|(inner, _)| !inner.is_empty()) {
            return Some((braced(&text[..length], inner), length));
        }
        let named = [("{env:", "}"), ("{{", "}}")];
        if let Some((name, length)) = named.into_iter().find_map(|(open, close)| name_between(open, close)) {
            return Some(variable(name, length));
        }
        if let Some(name) = text.strip_prefix("$env:").and_then(name_at) {
            return Some(variable(name, "$env:".len() + name.len()));
        }
        let name = name_at(&text[1..])?;
        let after = &text[1 + name.len()..];
        match text.chars().next()? {
            '$' if self.dollars == Dollars::Mcp2cli || is_bare_variable(before, name, after) => {
                Some(variable(name, 1 + name.len()))
            }
            '%' if is_windows_variable(name, after) => Some(variable(name, 2 + name.len())),
            _ => None,
        }
    }
}

fn foreign(written: &str) -> Error {
    // A command may hold a secret.
    let shown = if written.starts_with("$(") { "$(…)" } else { written };
    Error::invalid(format!("it uses {shown}, which only its own client can fill; put the value in"))
}

/// `${NAME}`, `${env:NAME}`, `${NAME:-default}`, `${NAME:?message}`, `${input:id}` and the like.
fn braced<'t>(written: &'t str, inner: &'t str) -> Placeholder<'t> {
    let variable = |name: &str, default| Placeholder::Variable(Reference { written, name: name.into(), default });
    if let Some(id) = inner.strip_prefix("input:").or(inner.strip_prefix("user_config.")) {
        return variable(&format!("INPUT_{}", id.to_ascii_uppercase().replace(|it| !is_in_name(it), "_")), None);
    }
    let rest = ["env:", "env.", "localEnv:"].iter().find_map(|prefix| inner.strip_prefix(prefix)).unwrap_or(inner);
    match name_at(rest).map(|name| rest.split_at(name.len())) {
        _ if ["/", "pathSeparator"].contains(&inner) => Placeholder::Text("/"),
        // A variable in another's default.
        _ if inner.contains('{') => Placeholder::Foreign,
        Some(("userHome", "")) => variable("HOME", None),
        Some((name, suffix)) if suffix.is_empty() || suffix.starts_with(":?") => variable(name, None),
        Some((name, suffix)) if suffix.starts_with(":-") => variable(name, suffix.strip_prefix(":-")),
        _ => Placeholder::Foreign,
    }
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn name_at(text: &str) -> Option<&str> {
    let length = text.find(|it| !is_in_name(it)).unwrap_or(text.len());
    Some(&text[..length]).filter(|name| name.starts_with(|first: char| !first.is_ascii_digit()))
}

fn is_upper_case(name: &str) -> bool {
    name.len() > 1 && !name.contains(|it: char| it.is_ascii_lowercase())
}

/// `Bearer $token`, `/$HOST/` and `-p$PASSWORD` have one. `pa$word`, `pa$WORD`, `?$filter=x` and `$2b$10$x` do not.
fn is_bare_variable(before: &str, name: &str, after: &str) -> bool {
    let starts_word = !before.ends_with(|last: char| last.is_ascii_alphanumeric() || last == '$');
    let is_whole_word = before.chars().next_back().is_none_or(|last| " =:".contains(last)) && after.is_empty();
    let signs = [starts_word, is_upper_case(name), name.contains('_') || names_a_secret(name)];
    name.len() <= MAX_NAME_LENGTH && (is_whole_word || signs.into_iter().filter(|sign| *sign).count() >= 2)
}

/// `%APPDATA%` is one. The `%C3%` of `%C3%A9` is not.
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
        Filler::new(Dollars::Usual, &mark).fill(text)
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
        let script = Filler::new(Dollars::Usual, &mark).fill_script("DIR=$(pwd); x $DIR $OWN $PATH -e KEY=$KEY", &env);
        assert_eq!(script.unwrap(), "DIR=$(pwd); x $DIR $OWN $PATH -e KEY=<KEY>");
    }
}
