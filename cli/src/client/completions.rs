//! Scripts from which a shell completes a command.

use clap::Command;
use clap_complete::Shell;

use super::{error::Result, terminal};

/// What `clap_complete` joins names with, and splits them at.
const SEPARATOR: &str = "__subcmd__";

/// Whether a script can hold this name, which a server has chosen. A shell runs the script.
pub(super) fn is_plain(name: &str) -> bool {
    name.starts_with(|it: char| it.is_ascii_alphanumeric())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it))
        && !name.contains("__subcmd")
}

pub(super) fn print(shell: Shell, mut command: Command) -> Result {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, &name, &mut script);
    let script = String::from_utf8_lossy(&script);
    if shell != Shell::Bash {
        return terminal::print(&script);
    }
    // Its bash script spells a hyphen in the command's name in two ways, and then finds no subcommand's flags.
    let [odd, usual] = [SEPARATOR, "__"].map(|hyphen| format!(" {}{SEPARATOR}", name.replace('-', hyphen)));
    terminal::print(&script.replace(&odd, &usual))
}
