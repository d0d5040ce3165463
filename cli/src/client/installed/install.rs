//! `toolway install`.

use std::{env, os::unix::fs::symlink, path::PathBuf};

use clap::{Args, value_parser};
use serde_json::json;
use toolway_gateway::Code;

use super::{InstalledCommand, delete};
use crate::{
    client::{
        config::{Auth, Config, Document, MAX_TIMEOUT_SECONDS, Setting, Target, foreign, variables::quote},
        error::{Exit, Result},
        gateway::{ActingFlags, Gateway},
        input,
        invocation::is_own_name,
        network,
        terminal::{self, Layout},
    },
    home,
};

#[derive(Args)]
pub(crate) struct Install {
    /// The command's name. Without --url or --from-config, it uses the gateway's server of the same name
    name: String,
    /// The gateway's server to use, if its name differs from the command's
    #[arg(long, group = "source", value_name = "NAME")]
    server: Option<String>,
    /// Connect directly to the MCP server at this URL
    #[arg(long, group = "source")]
    url: Option<String>,
    /// Connect directly to a server from this MCP client config file; FILE#NAME chooses among several
    #[arg(long, group = "source", value_name = "FILE", conflicts_with = "description")]
    from_config: Option<PathBuf>,
    /// A bearer token, - for stdin, or '${VAR}' to take it from the environment at each call
    #[arg(long, requires = "url", conflicts_with_all = ["server", "from_config"], allow_hyphen_values = true)]
    token: Option<String>,
    /// Sign in with the browser on first use
    #[arg(long, requires = "url", conflicts_with_all = ["token", "server", "from_config"])]
    oauth: bool,
    /// The timeout for a request [default: 30]
    #[arg(long, requires = "url", conflicts_with_all = ["server", "from_config"], value_name = "SECONDS")]
    #[arg(value_parser = value_parser!(i64).range(1..=MAX_TIMEOUT_SECONDS))]
    timeout: Option<i64>,
    /// The first line of the command's help
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// Replace a command of the same name
    #[arg(long)]
    force: bool,
}

impl Install {
    pub(super) async fn run(self) -> Result {
        let installed = InstalledCommand::named(&self.name)?;
        if is_own_name(&self.name) {
            return Err(Exit::Arguments.because("that is Toolway's own name; give the command another"));
        }
        let link = &installed.link;
        if link.exists() && !link.is_symlink() {
            return Err(Exit::Other.because(format_args!("{} is in the way, and is not a link", link.display())));
        }

        let has_no_source = self.server.is_none() && self.url.is_none() && self.from_config.is_none();
        // After `remove --keep-config`, a plain `install NAME` restores only the link.
        let reuses_config =
            has_no_source && self.description.is_none() && installed.config.exists() && !link.exists() && !self.force;
        if !reuses_config {
            self.write_config(&installed).await?;
        }

        let program =
            env::current_exe().map_err(|error| Exit::Other.because(format!("cannot find this program: {error}")))?;
        let folder = home::create_parent_dir(link).map_err(Exit::Other.at(link))?;
        delete(link)?;
        symlink(program, link).map_err(Exit::Other.at(link))?;

        let name = &self.name;
        let config = installed.config.display();
        terminal::note(format_args!("Installed {}, with its config in {config}. Try `{name} --help`.", link.display()));
        if !env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|entry| entry == folder) {
            let folder = std::path::absolute(folder).map_err(Exit::Other.at(folder))?;
            let quoted = folder.to_string_lossy().replace('\'', r"'\''");
            terminal::note(format_args!("First put its folder on your PATH:\n\n  export PATH='{quoted}':\"$PATH\"\n"));
        }
        Ok(())
    }

    async fn write_config(&self, installed: &InstalledCommand) -> Result {
        let document = match &self.from_config {
            Some(file) => foreign::document(file, Some(&self.name))?,
            None => Document::new(installed.config.display(), self.new_config()?),
        };
        let is_same = input::text(&installed.config).is_ok_and(|old| old == document.text);
        if installed.config.exists() && !is_same && !self.force {
            return Err(Exit::Other.because(format_args!("`{}` is installed already; --force replaces it", self.name)));
        }

        match Config::read(&document)?.target {
            Target::Gateway(server) => check_exists(&server).await?,
            Target::Direct(remote) => {
                check(&remote.url, network::parse_http_url)?;
                match &remote.auth {
                    Auth::Bearer(token) => check(token, network::bearer)?,
                    Auth::Headers(headers) => {
                        let mut required = headers.iter().filter(|(_, value)| !value.is_left_out());
                        required.try_for_each(|(_, value)| check(value, network::header))?;
                    }
                    Auth::None | Auth::Oauth(_) => {}
                }
            }
        }

        // The text is written with its variables unexpanded, so a secret that a variable holds never reaches the disk.
        home::write_private(&installed.config, document.text.as_bytes()).map_err(Exit::Other.at(&installed.config))
    }

    fn new_config(&self) -> Result<String> {
        let invalid = |flag: &str, why: &str| Exit::Arguments.because(format_args!("{flag} {why}"));
        if let Some(url) = self.url.as_ref().filter(|url| !url.contains("${")) {
            network::parse_http_url(url).map_err(|why| invalid("--url", why))?;
        }
        let token = self.token.clone().map(input::argument_or_stdin).transpose()?;
        if let Some(token) = &token {
            let header = if token.trim().is_empty() { Err("is empty") } else { network::bearer(token) };
            header.map_err(|why| invalid("--token", why))?;
        }

        let config = json!({
            "name": self.name,
            "gateway": {"server": self.url.is_none().then(|| quote(self.server.as_ref().unwrap_or(&self.name)))},
            "server": {"url": self.url.as_deref().map(quote), "timeout_seconds": self.timeout},
            "auth": {
                "type": if self.oauth { Some("oauth") } else { token.as_ref().map(|_| "bearer") },
                "token": token.as_deref().map(quote),
            },
            "cli": {"description": self.description.as_deref().map(quote)},
        });
        Ok(terminal::json(&input::body(config, None)?, Layout::Indented) + "\n")
    }
}

/// Validates a setting with `reader`. An unset variable gets only a warning, because it is not needed until the command
/// is used.
fn check<T>(setting: &Setting, reader: fn(&str) -> Result<T, &'static str>) -> Result {
    match setting.text() {
        Ok(_) => setting.read(reader).map(drop),
        Err(unset) => {
            terminal::note(format_args!("toolway: {unset}; the command will need it"));
            Ok(())
        }
    }
}

/// Checks that the gateway has this server. One that is down or needs a login can still be installed.
async fn check_exists(server: &str) -> Result {
    let gateway = Gateway::find(&ActingFlags::from_environment())?;
    match gateway.get(&["servers", server, "tools"])?.query(&[("limit", "1")]).bytes().await {
        Err(error) if error.is(Code::NotFound) => Err(error.adding("give --url to go straight to a server")),
        Err(error) if error.problem.is_none() || error.exit != Exit::Connection => Err(error),
        _ => Ok(()),
    }
}
