//! The help of a server and of a tool, and the outline from which a shell completes.

use clap::{Arg, Command};
use toolway_mcp::RawJson;

use super::{Program, Source, flags, input_schema};
use crate::client::{
    completions::is_plain,
    error::Result,
    terminal::{self, Column, Layout},
};

pub(super) const COLUMNS: [Column; 2] = [("TOOL", "name"), ("DESCRIPTION", "description")];

/// What needs no server comes first, so that it is there also when the server is down.
pub(super) async fn of_server(program: &Program, source: &mut impl Source) -> Result {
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

pub(super) fn of_tool(program: &Program, tool: &RawJson, mut parser: Command) -> Result {
    let about = tool.field::<String>("description").map(|text| format!("{}\n\n", text.trim())).unwrap_or_default();
    let output = tool.get("outputSchema").filter(|_| program.style.shows_output_schema);
    let schemas =
        [("Input", Some(input_schema(tool))), ("Output", output)].into_iter().filter_map(|(title, schema)| {
            Some(format!("\n{title} schema:\n{}\n", terminal::json(&schema?, Layout::Indented)))
        });
    terminal::print(&format!("{about}{}{}", parser.render_help(), schemas.collect::<String>()))
}

/// It has nothing of the server's but plain names.
pub(super) fn outline(name: &str, tools: &[RawJson]) -> Command {
    let subcommand = |tool: &RawJson| {
        let name = tool.field::<String>("name").filter(|name| is_plain(name) && name != "tools")?;
        let properties = flags::properties(&input_schema(tool));
        let flags = properties.iter().map(|it| it.main_flag().to_owned()).filter(|flag| is_plain(flag));
        Some(flags::command(name, &[]).args(flags.map(|flag| Arg::new(flag.clone()).long(flag))))
    };
    let command = Command::new(name.to_owned()).disable_help_subcommand(true).subcommand(Command::new("tools"));
    command.subcommands(tools.iter().filter_map(subcommand))
}
