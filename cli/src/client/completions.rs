//! Generates shell completion scripts.

use clap::Command;
use clap_complete::Shell;

use super::{error::Result, terminal};

/// The separator that `clap_complete` puts between the names of nested commands in its scripts.
const SEPARATOR: &str = "__subcmd__";

/// Whether a name that a server chose is safe to put in a completion script, which the user's shell executes.
pub(super) fn is_shell_safe(name: &str) -> bool {
    name.starts_with(|it: char| it.is_ascii_alphanumeric())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it))
        && !name.contains("__subcmd")
}

pub(super) fn print(shell: Shell, mut command: Command) -> Result {
    let name = command.get_name().to_owned();
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, &name, &mut script);
    let script = String::from_utf8_lossy(&script);
    if shell != Shell::Bash {
        return terminal::print(&script);
    }

    // The bash script from `clap_complete` encodes a hyphen in the command's name in two different ways, and so fails
    // to complete the flags of subcommands. Replace one encoding with the other.
    let [wrong, right] = [SEPARATOR, "__"].map(|hyphen| format!(" {}{SEPARATOR}", name.replace('-', hyphen)));
    terminal::print(&script.replace(&wrong, &right))
}
