//! Reads a server that its client starts as a program.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    members::{Members, word},
    proxy,
    variables::Filler,
};
use crate::{
    Error, Result,
    servers::{Secrets, Server, scrubber::names_a_secret},
};

const SHELLS: [&str; 4] = ["sh", "bash", "zsh", "dash"];

/// `npx` of `/usr/bin/npx` or `C:\nodejs\npx.cmd`, and `mcp-remote` of `mcp-remote@latest`.
pub(super) fn program_name(word: &str) -> &str {
    let file = word.rsplit(['/', '\\']).next().unwrap_or(word);
    file.split(['@', '.']).next().unwrap_or(file)
}

pub(super) fn read(command: Value, members: &mut Members, filler: &Filler) -> Result<Server> {
    let words = words(command, members.list(&["args"])?)?;
    let env = members.pairs(&["env", "environment", "envs"])?;
    if let Some(server) = proxy::read(&words, &env, members, filler)? {
        return Ok(server);
    }
    if members.take(&["envFile"]).is_some() {
        return Err(Error::invalid("`envFile` is not read; put its values in `env`"));
    }
    let (program, args) = words.split_first().ok_or_else(|| Error::invalid("`command` is empty"))?;
    let is_shell = SHELLS.contains(&program_name(program));
    let fill = |arg: &String| if is_shell { filler.fill_script(arg, &env) } else { filler.fill(arg) };
    let filled_args = args.iter().map(fill).collect::<Result<Vec<_>>>()?;
    let filled_env = environment(&words, &env, members, filler)?;
    Ok(Server {
        command: Some(filler.fill(program)?),
        args: Some(filled_args).filter(|args| !args.is_empty()),
        env: Some(filled_env).filter(|env| !env.is_empty()),
        cwd: members.text(&["cwd", "working_directory"])?.map(|cwd| filler.fill(&cwd)).transpose()?,
        ..Server::default()
    })
}

/// The program and its arguments. opencode has them in one list, and Cursor allows them in one text.
fn words(command: Value, args: Option<Vec<String>>) -> Result<Vec<String>> {
    let mut words = match command {
        Value::Array(items) => items.into_iter().map(|item| word("command", item)).collect::<Result<_>>()?,
        other => vec![word("command", other)?],
    };
    words.extend(args.unwrap_or_default());
    words = split_lone_line(words);
    // Windows needs `cmd /c` before `npx`.
    if matches!(&words[..], [program, flag, _, ..] if program_name(program) == "cmd" && flag.eq_ignore_ascii_case("/c"))
    {
        words = split_lone_line(words.split_off(2));
    }
    Ok(words)
}

/// One word that is a whole command line becomes its words. A path may have spaces in it, and stays whole.
fn split_lone_line(words: Vec<String>) -> Vec<String> {
    match &words[..] {
        [line] if line.split_once(' ').is_some_and(|(first, _)| !first.contains(['/', '\\', '$'])) => {
            // A backslash is a part of a Windows path, unless a quote follows it.
            shlex::split(&line.replace('\\', r"\\").replace(r#"\\""#, r#"\""#)).unwrap_or(words)
        }
        _ => words,
    }
}

/// A child of the gateway inherits nothing. So a variable that the entry passes on from its user is filled in here.
fn environment(
    words: &[String],
    env: &BTreeMap<String, String>,
    members: &mut Members,
    filler: &Filler,
) -> Result<Secrets> {
    let mut filled = Secrets::new();
    for (name, value) in env {
        filled.insert(name.clone(), filler.fill(value)?.into());
    }
    let listed = members.take(&["env_vars", "env_keys"]).map(|(_, names)| names).unwrap_or_default();
    let listed =
        listed.as_array().into_iter().flatten().map(|it| it.as_str().or(it["name"].as_str()).unwrap_or_default());
    for name in listed.chain(secrets_for_container(words)) {
        if !filled.contains_key(name) {
            filled.insert(name.into(), filler.named("env_vars", name)?.into());
        }
    }
    Ok(filled)
}

/// `docker run -e TOKEN` takes the value from Docker's own environment.
fn secrets_for_container(words: &[String]) -> impl Iterator<Item = &str> {
    let is_container = words.first().is_some_and(|program| ["docker", "podman"].contains(&program_name(program)));
    let after_flag = words.windows(2).filter(|pair| ["-e", "--env"].contains(&&*pair[0])).map(|pair| pair[1].as_str());
    let attached = words.iter().filter_map(|word| word.strip_prefix("--env="));
    after_flag.chain(attached).filter(move |name| is_container && !name.contains(['=', '$']) && names_a_secret(name))
}
