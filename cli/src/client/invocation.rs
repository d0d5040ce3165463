//! Recognizes a command line that addresses one server's tools and bypasses the normal parser: either an installed
//! command, `NAME …`, or `toolway --config FILE …`.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    config::{Config, Target},
    direct::{DirectServer, TokenFile},
    error::{Exit, Result},
    gateway::{ActingFlags, Gateway, GatewayServer, Unattended},
    installed::InstalledCommand,
    tools::ToolCommand,
};
use crate::home;

pub(crate) struct Invocation {
    source: ConfigSource,
    words: Vec<OsString>,
}

enum ConfigSource {
    /// An installed command: the program was started through a symlink with this name.
    Link(String),
    /// A config file, from `--config` or `TOOLWAY_CONFIG`.
    File(PathBuf),
    /// `--config` was given without a value.
    MissingFile,
}

/// Whether `name` is the program's own name, rather than that of an installed command.
pub(super) fn is_own_name(name: &str) -> bool {
    let real = || env::current_exe().and_then(std::fs::canonicalize);
    name.starts_with("toolway") || real().is_ok_and(|path| path.file_name() == Some(OsStr::new(name)))
}

impl Invocation {
    /// Inspects the process's arguments. Returns `None` for an ordinary command line, which `program` should parse.
    pub(crate) fn detect(program: fn() -> clap::Command) -> Option<Self> {
        let mut words = env::args_os();
        let name = Path::new(&words.next()?).file_name()?.to_string_lossy().into_owned();
        let mut words: Vec<_> = words.collect();
        if !is_own_name(&name) {
            return Some(Self { source: ConfigSource::Link(name), words });
        }

        let first = words.first().cloned().unwrap_or_default();
        let attached = ["--config=", "-c="].iter().find_map(|flag| first.as_bytes().strip_prefix(flag.as_bytes()));
        let source = if let Some(file) = attached {
            words.remove(0);
            ConfigSource::File(OsStr::from_bytes(file).into())
        } else if first == "--config" || first == "-c" {
            let file = words.drain(..words.len().min(2)).nth(1);
            file.map_or(ConfigSource::MissingFile, |file| ConfigSource::File(file.into()))
        } else {
            let file = home::from_variable("TOOLWAY_CONFIG")?;
            // `TOOLWAY_CONFIG` may be set for a whole shell session, so it must not shadow built-in commands such as
            // `serve` or `list`.
            if first == "help" || (first != "tools" && program().find_subcommand(&first).is_some()) {
                return None;
            }
            ConfigSource::File(file)
        };
        Some(Self { source, words })
    }

    pub(crate) async fn run(self) -> Result {
        let (name, config, installed) = match self.source {
            ConfigSource::Link(name) => {
                let installed = InstalledCommand::named(&name)?;
                (name, installed.config()?, Some(installed))
            }
            ConfigSource::File(file) => (format!("toolway --config {}", file.display()), Config::load(&file)?, None),
            ConfigSource::MissingFile => return Err(Exit::Arguments.because("--config needs a file")),
        };

        let program = ToolCommand { name, is_installed: installed.is_some(), style: config.style };
        match &config.target {
            Target::Gateway(server) => {
                let gateway = Gateway::find(&ActingFlags::from_environment())?;
                program.run(&mut GatewayServer::new(&gateway, server, Unattended::Fail), &self.words).await
            }
            Target::Direct(remote) => {
                let tokens = |url: &_| match &installed {
                    Some(installed) => Ok(installed.tokens()),
                    None => TokenFile::for_config_file(&config.name, url),
                };
                let mut direct = DirectServer::new(remote, tokens)?;
                let outcome = program.run(&mut direct, &self.words).await;
                direct.close().await;
                outcome
            }
        }
    }
}
