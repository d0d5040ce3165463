//! Turns each tool of a server into a subcommand, whether the server is reached directly or through a gateway.
//!
//! A tool's schema is read only when that tool is used, so an unusual schema cannot break the other tools.

mod arguments;
mod flags;
mod form;
mod help;
mod shape;

use std::ffi::OsString;

use clap::{ValueEnum, error::ErrorKind};
use clap_complete::Shell;
use toolway_mcp::{Arguments, RawJson};

pub(super) use self::form::fill_form;
use super::{
    completions,
    error::{Exit, Result},
    print_version,
    terminal::{self, Format, Layout},
};

/// Lists and calls the tools of one server. A tool is represented by its MCP definition.
pub(super) trait ToolSource {
    /// Describes where the server is, for the help text.
    fn origin(&self) -> String;

    async fn tools(&mut self) -> Result<Vec<RawJson>>;

    async fn tool(&mut self, name: &str) -> Result<Option<RawJson>>;

    /// Calls a tool. A result with `isError` is returned as `Ok`.
    async fn call(&mut self, tool: &str, arguments: &Arguments) -> Result<RawJson>;
}

/// The `cli` settings of a config file.
pub(super) struct Style {
    pub(super) description: Option<String>,
    pub(super) shows_output_schema: bool,
    pub(super) layout: Layout,
}

/// A command whose subcommands are the tools of one server.
pub(super) struct ToolCommand {
    /// The words before a tool's name, such as `toolway call demo`.
    pub(super) name: String,
    /// Whether `name` is a command of its own, which a shell can complete.
    pub(super) is_installed: bool,
    pub(super) style: Style,
}

impl ToolCommand {
    pub(super) async fn run(&self, source: &mut impl ToolSource, words: &[OsString]) -> Result {
        let not_text = |word| Exit::Arguments.because(format_args!("the argument {word:?} is not UTF-8"));
        let words = words.iter().map(|word| word.to_str().ok_or_else(|| not_text(word))).collect::<Result<Vec<_>>>()?;

        let (name, flags) = match words[..] {
            [] | ["-h" | "--help"] => return help::print_server_help(self, source).await,
            ["-V" | "--version"] => return print_version(),
            ["tools"] => return list(source, Format { json: false }).await,
            ["tools", "--json"] => return list(source, Format { json: true }).await,
            ["--", name, ref flags @ ..] | [name, ref flags @ ..] => (name, flags),
        };
        if let Some(tool) = source.tool(name).await? {
            return self.call(source, name, &tool, flags).await;
        }

        // These built-in subcommands apply only if no tool has the same name.
        match (name, flags) {
            ("help", []) | ("tools", ["-h" | "--help"]) => help::print_server_help(self, source).await,
            ("help", [name]) => match source.tool(name).await? {
                Some(tool) => self.call(source, name, &tool, &["--help"]).await,
                None => self.unknown_tool(source, name).await,
            },
            ("version", []) => print_version(),
            ("completions", [shell]) if self.is_installed => {
                let unknown = |_| Exit::Arguments.because("the shell has to be bash, elvish, fish, powershell or zsh");
                let shell = Shell::from_str(shell, true).map_err(unknown)?;
                completions::print(shell, help::completion_command(&self.name, &source.tools().await?))
            }
            _ => self.unknown_tool(source, name).await,
        }
    }

    async fn call(&self, source: &mut impl ToolSource, name: &str, tool: &RawJson, words: &[&str]) -> Result {
        let schema = input_schema(tool);
        let properties = flags::properties(&schema);
        let mut parser = flags::command(format!("{} {name}", self.name), &properties).no_binary_name(true);
        let matches = match parser.try_get_matches_from_mut(words) {
            Ok(matches) => matches,
            Err(error) if error.kind() == ErrorKind::DisplayHelp => return help::print_tool_help(self, tool, parser),
            Err(error) => {
                let advice = if properties.is_empty() { "\nThis tool takes its arguments as --json." } else { "" };
                let message = error.to_string();
                return Err(Exit::Arguments
                    .because(format_args!("{}{advice}", message.trim_start_matches("error: ").trim_end())));
            }
        };

        let result = source.call(name, &arguments::read(&matches, &properties, schema).await?).await?;
        terminal::print_json(&result, self.style.layout)?;
        match result.field("isError") {
            Some(true) => Err(Exit::Tool.because(format_args!("the tool `{name}` has reported an error"))),
            _ => Ok(()),
        }
    }

    async fn unknown_tool(&self, source: &mut impl ToolSource, name: &str) -> Result {
        let normalize = |name: &str| name.to_lowercase().replace(['-', '_'], "");
        let mut names = source.tools().await?.into_iter().filter_map(|tool| tool.field::<String>("name"));
        let advice = match names.find(|other| normalize(other).starts_with(&normalize(name))) {
            Some(similar) => format!("did you mean `{similar}`?"),
            None => format!("`{} tools` lists them", self.name),
        };
        Err(Exit::Arguments.because(format_args!("there is no tool `{name}`; {advice}")))
    }
}

fn input_schema(tool: &RawJson) -> RawJson {
    tool.get("inputSchema").unwrap_or(RawJson::empty_object())
}

async fn list(source: &mut impl ToolSource, format: Format) -> Result {
    let tools = source.tools().await?;
    format.print(&[("tools", RawJson::of(&tools))].into_iter().collect(), &tools, &help::COLUMNS)
}

/// Builds the spinner's label from the parameters of a `notifications/progress`.
pub(super) fn progress_label(tool: &str, progress: &RawJson) -> String {
    let count: Vec<_> = ["progress", "total"].iter().filter_map(|key| Some(progress.get(key)?.to_string())).collect();
    let message = progress.field::<String>("message").unwrap_or_default();
    format!("Calling {tool}: {} {message}", count.join("/"))
}
