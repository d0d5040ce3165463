//! Installed commands. Each consists of a symlink to this program, a config file and possibly a login. They are
//! `bin/NAME`, `configs/NAME.json` and `tokens/NAME.json` in Toolway's home directory.

mod install;
mod list;
mod login;

use std::{
    collections::BTreeSet,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use clap::Subcommand;

use super::{
    config::{Config, Target},
    direct::{DirectServer, TokenFile},
    error::{Exit, Result},
    gateway::ActingFlags,
    terminal::{self, Format},
};
use crate::home;

const BIN: &str = "bin";
const CONFIGS: &str = "configs";
pub(super) const TOKENS: &str = "tokens";
const MAX_NAME_LENGTH: usize = 64;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Make a command whose subcommands are a server's tools
    Install(install::Install),
    /// List the installed commands, with the state of their logins
    List(Format),
    /// Remove an installed command, with its config and login
    Remove {
        name: String,
        /// Remove only the command, so that `install NAME` brings it back
        #[arg(long)]
        keep_config: bool,
    },
    /// Sign in with the browser, for an installed command or one of the gateway's servers
    Login {
        #[arg(required_unless_present = "config")]
        name: Option<String>,
        /// Sign in for a config file that is not installed
        #[arg(long, short, value_name = "FILE", conflicts_with = "name")]
        config: Option<PathBuf>,
        #[command(flatten)]
        acting: ActingFlags,
    },
    /// Sign in for each installed command that needs it
    LoginAll,
}

impl Command {
    pub(super) async fn run(self) -> Result {
        match self {
            Self::Install(install) => install.run().await,
            Self::List(format) => list::print(format).await,
            Self::Remove { name, keep_config } => InstalledCommand::named(&name)?.remove(keep_config).await,
            Self::Login { config: Some(file), acting, .. } => login::for_file(&file, &acting).await,
            Self::Login { name, acting, .. } => login::by_name(&name.unwrap_or_default(), &acting).await,
            Self::LoginAll => login::all().await,
        }
    }
}

pub(super) fn folder(name: &str) -> Result<PathBuf> {
    let home = home::path().ok_or_else(|| Exit::Configuration.because("there is no home folder; set TOOLWAY_HOME"))?;
    Ok(home.join(name))
}

/// The paths of one installed command. The files need not exist.
pub(super) struct InstalledCommand {
    name: String,
    link: PathBuf,
    config: PathBuf,
    tokens: PathBuf,
}

impl InstalledCommand {
    pub(super) fn named(name: &str) -> Result<Self> {
        let is_plain = name.chars().all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it));
        if !is_plain || name.len() > MAX_NAME_LENGTH || !name.starts_with(|it: char| it.is_ascii_alphanumeric()) {
            let rule = "has 1 to 64 letters, digits, `_`, `-` and `.`, and starts with a letter or digit";
            return Err(Exit::Arguments.because(format_args!("{name:?} cannot be a command's name, which {rule}")));
        }

        let file = format!("{name}.json");
        let config = folder(CONFIGS)?.join(&file);
        let tokens = folder(TOKENS)?.join(&file);
        Ok(Self { name: name.to_owned(), link: folder(BIN)?.join(name), config, tokens })
    }

    /// Lists the commands that have a config file, sorted by name.
    fn all() -> Result<Vec<Self>> {
        let folder = folder(CONFIGS)?;
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(Exit::Other.at(&folder))?,
        };
        let name = |entry: &fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_owned());
        let names: BTreeSet<_> = entries.iter().filter_map(name).collect();
        Ok(names.iter().filter_map(|name| Self::named(name).ok()).collect())
    }

    pub(super) fn config(&self) -> Result<Config> {
        if !self.config.exists() {
            let name = &self.name;
            let file = self.config.display();
            return Err(Exit::Configuration.because(format_args!(
                "`{name}` is not installed: there is no {file}; run `toolway install {name}`, or check TOOLWAY_HOME"
            )));
        }
        Config::load(&self.config)
    }

    pub(super) fn tokens(&self) -> TokenFile {
        TokenFile::at(self.tokens.clone())
    }

    async fn remove(&self, keep_config: bool) -> Result {
        // Only a symlink is deleted. Any other file at that path was not created by `install`.
        let mut existed = self.link.is_symlink() && delete(&self.link)?;
        if !keep_config {
            self.remove_login().await?;
            existed |= delete(&self.config)?;
        }
        if !existed {
            return Err(Exit::Arguments.because(format_args!("`{}` is not installed", self.name)));
        }

        terminal::note(format_args!(
            "Removed {}{}.",
            self.name,
            if keep_config { ", and kept its config" } else { "" }
        ));
        Ok(())
    }

    /// Revokes the login and deletes its files. If the issuer cannot be reached, this only warns, so that the removal
    /// goes on.
    async fn remove_login(&self) -> Result {
        if self.tokens.exists()
            && let Err(error) = self.revoke_login().await
        {
            terminal::note(format_args!("The login could not be revoked, so end it at its issuer: {error}"));
        }
        self.tokens().files().iter().try_for_each(|file| delete(file).map(drop))
    }

    async fn revoke_login(&self) -> Result {
        match self.config()?.target {
            Target::Direct(remote) => DirectServer::new(&remote, |_| Ok(self.tokens()))?.revoke_login().await,
            Target::Gateway(_) => Ok(()),
        }
    }
}

/// Deletes a file, and returns whether it existed.
fn delete(file: &Path) -> Result<bool> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true).map_err(Exit::Other.at(file)),
    }
}
