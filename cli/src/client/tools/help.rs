//! Prints the help for a server and for a tool, and builds the command from which shell completions are generated.

use clap::{Arg, Command};
use toolway_mcp::RawJson;

use super::{ToolCommand, ToolSource, flags, input_schema};
use crate::client::{
    completions::is_shell_safe,
    error::Result,
    terminal::{self, Column, Layout},
};

pub(super) const COLUMNS: [Column; 2] = [("TOOL", "name"), ("DESCRIPTION", "description")];

/// Prints the usage and then the list of tools. The usage comes first, so that it is shown even if the server is down.
pub(super) async fn print_server_help(program: &ToolCommand, source: &mut impl ToolSource) -> Result {
    let name = &program.name;
    let about = program.style.description.as_ref().map(|text| format!("{text}\n\n")).unwrap_or_default();
    let completions = if program.is_installed { format!("  {name} completions SHELL\n") } else { String::new() };
    terminal::print(&format!(
        "{about}Usage:\n  {name} TOOL [--flag value]...\n  {name} TOOL --help\n  {name} tools [--json]\n{completions}\n\
         Server: {}\n\n",
        source.origin()
    ))?;
    terminal::print_table(&source.tools().await?, &COLUMNS)
}

pub(super) fn print_tool_help(program: &ToolCommand, tool: &RawJson, mut parser: Command) -> Result {
    let about = tool.field::<String>("description").map(|text| format!("{}\n\n", text.trim())).unwrap_or_default();
    let output = if program.style.shows_output_schema { tool.get("outputSchema") } else { None };
    let schemas =
        [("Input", Some(input_schema(tool))), ("Output", output)].into_iter().filter_map(|(title, schema)| {
            Some(format!("\n{title} schema:\n{}\n", terminal::json(&schema?, Layout::Indented)))
        });
    terminal::print(&format!("{about}{}{}", parser.render_help(), schemas.collect::<String>()))
}

/// Builds the command to generate completions from. A shell executes the result, so it contains no text from the server
/// except names that are shell-safe.
pub(super) fn completion_command(name: &str, tools: &[RawJson]) -> Command {
    let subcommand = |tool: &RawJson| {
        let name = tool.field::<String>("name").filter(|name| is_shell_safe(name) && name != "tools")?;
        let properties = flags::properties(&input_schema(tool));
        let flags = properties.iter().map(|it| it.main_flag().to_owned()).filter(|flag| is_shell_safe(flag));
        Some(flags::command(name, &[]).args(flags.map(|flag| Arg::new(flag.clone()).long(flag))))
    };
    let command = Command::new(name.to_owned()).disable_help_subcommand(true).subcommand(Command::new("tools"));
    command.subcommands(tools.iter().filter_map(subcommand))
}
