//! Converts an entry with a `command`: a server that its client starts as a child process.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    members::{Members, scalar_text},
    proxy,
    variables::Expander,
};
use crate::{
    base::{Error, Result},
    masking::is_secret_name,
    settings::{Secrets, Server},
};

const SHELLS: [&str; 4] = ["sh", "bash", "zsh", "dash"];

/// A program's name without its folder, extension or version: `npx` for `/usr/bin/npx` or `C:\nodejs\npx.cmd`, and
/// `mcp-remote` for `mcp-remote@latest`.
pub(super) fn program_name(word: &str) -> &str {
    let file = word.rsplit(['/', '\\']).next().unwrap_or(word);
    file.split(['@', '.']).next().unwrap_or(file)
}

pub(super) fn read(command: Value, members: &mut Members, expander: &Expander) -> Result<Server> {
    let words = command_words(command, members.take_list(&["args"])?)?;
    let env = members.take_pairs(&["env", "environment", "envs"])?;
    if let Some(server) = proxy::read(&words, &env, members, expander)? {
        return Ok(server);
    }
    if members.take(&["envFile"]).is_some() {
        return Err(Error::invalid("`envFile` is not read; put its values in `env`"));
    }

    let (program, args) = words.split_first().ok_or_else(|| Error::invalid("`command` is empty"))?;
    let is_shell = SHELLS.contains(&program_name(program));
    let expand = |arg: &String| if is_shell { expander.expand_script(arg, &env) } else { expander.expand(arg) };
    let expanded_args = args.iter().map(expand).collect::<Result<Vec<_>>>()?;
    let expanded_env = environment(&words, &env, members, expander)?;

    Ok(Server {
        command: Some(expander.expand(program)?),
        args: (!expanded_args.is_empty()).then_some(expanded_args),
        env: (!expanded_env.is_empty()).then_some(expanded_env),
        cwd: members.take_text(&["cwd", "working_directory"])?.map(|cwd| expander.expand(&cwd)).transpose()?,
        ..Server::default()
    })
}

/// The program and its arguments. Besides `command` and `args`, opencode writes both in one list, and Cursor allows
/// both in one string.
fn command_words(command: Value, args: Option<Vec<String>>) -> Result<Vec<String>> {
    let mut words = match command {
        Value::Array(items) => items.into_iter().map(|item| scalar_text("command", item)).collect::<Result<_>>()?,
        other => vec![scalar_text("command", other)?],
    };
    words.extend(args.unwrap_or_default());
    words = split_command_line(words);

    // Drop the `cmd /c` that Windows needs before `npx`.
    if matches!(&words[..], [program, flag, _, ..] if program_name(program) == "cmd" && flag.eq_ignore_ascii_case("/c"))
    {
        words = split_command_line(words.split_off(2));
    }
    Ok(words)
}

/// If `words` is a single string that holds a whole command line, splits it as a shell would. A path that contains
/// spaces stays whole.
fn split_command_line(words: Vec<String>) -> Vec<String> {
    match &words[..] {
        [line] if line.split_once(' ').is_some_and(|(first, _)| !first.contains(['/', '\\', '$'])) => {
            // Keep backslashes, which belong to Windows paths, unless a quote follows them.
            shlex::split(&line.replace('\\', r"\\").replace(r#"\\""#, r#"\""#)).unwrap_or(words)
        }
        _ => words,
    }
}

/// The command's environment variables. A child of the gateway inherits no environment, so the variables that the entry
/// passes through from its user's environment are resolved here too.
fn environment(
    words: &[String],
    env: &BTreeMap<String, String>,
    members: &mut Members,
    expander: &Expander,
) -> Result<Secrets> {
    let mut expanded = Secrets::new();
    for (name, value) in env {
        expanded.insert(name.clone(), expander.expand(value)?.into());
    }

    let listed = members.take(&["env_vars", "env_keys"]).map(|(_, names)| names).unwrap_or_default();
    let listed = listed.as_array().into_iter().flatten();
    let passed_through = listed.map(|item| item.as_str().or(item["name"].as_str()).unwrap_or_default());
    for name in passed_through.chain(secrets_for_container(words)) {
        if !expanded.contains_key(name) {
            expanded.insert(name.into(), expander.resolve_named("env_vars", name)?.into());
        }
    }
    Ok(expanded)
}

/// The names of the secrets that a command such as `docker run -e TOKEN` takes from Docker's own environment.
fn secrets_for_container(words: &[String]) -> Vec<&str> {
    let is_container = words.first().is_some_and(|program| ["docker", "podman"].contains(&program_name(program)));
    if !is_container {
        return Vec::new();
    }

    let after_flag = words.windows(2).filter(|pair| ["-e", "--env"].contains(&&*pair[0])).map(|pair| pair[1].as_str());
    let attached = words.iter().filter_map(|word| word.strip_prefix("--env="));
    after_flag.chain(attached).filter(|name| !name.contains(['=', '$']) && is_secret_name(name)).collect()
}
