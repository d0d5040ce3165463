//! Recognizes a command line that is meant for one server's tools: `NAME …`, or `toolway --config FILE …`.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    config::{Config, Target},
    direct::{Direct, Tokens},
    error::{Exit, Result},
    gateway::{Acting, Gateway, Server},
    installed::Installed,
    tools::Program,
};
use crate::home;

pub(crate) struct Invocation {
    origin: Origin,
    words: Vec<OsString>,
}

enum Origin {
    Link(String),
    /// `None` is a `--config` without its value.
    File(Option<PathBuf>),
}

/// Whether the program is Toolway itself when it is started under this name.
pub(super) fn is_own_name(name: &str) -> bool {
    let real = || env::current_exe().and_then(std::fs::canonicalize);
    name.starts_with("toolway") || real().is_ok_and(|path| path.file_name() == Some(OsStr::new(name)))
}

impl Invocation {
    /// `None` leaves the command line to `program`.
    pub(crate) fn of_process(program: fn() -> clap::Command) -> Option<Self> {
        let mut words = env::args_os();
        let name = Path::new(&words.next()?).file_name()?.to_string_lossy().into_owned();
        let mut words: Vec<_> = words.collect();
        if !is_own_name(&name) {
            return Some(Self { origin: Origin::Link(name), words });
        }
        let first = words.first().cloned().unwrap_or_default();
        let attached = ["--config=", "-c="].iter().find_map(|flag| first.as_bytes().strip_prefix(flag.as_bytes()));
        let file = if let Some(file) = attached {
            words.remove(0);
            Some(OsStr::from_bytes(file).into())
        } else if first == "--config" || first == "-c" {
            words.drain(..words.len().min(2)).nth(1).map(PathBuf::from)
        } else {
            // A variable that is set for a whole shell must not take `serve` or `list` away.
            let is_own = || first == "help" || (first != "tools" && program().find_subcommand(&first).is_some());
            Some(home::from_variable("TOOLWAY_CONFIG").filter(|_| !is_own())?)
        };
        Some(Self { origin: Origin::File(file), words })
    }

    pub(crate) async fn run(self) -> Result {
        let (name, config, installed) = match self.origin {
            Origin::Link(name) => {
                let installed = Installed::named(&name)?;
                (name, installed.config()?, Some(installed))
            }
            Origin::File(Some(file)) => (format!("toolway --config {}", file.display()), Config::load(&file)?, None),
            Origin::File(None) => return Err(Exit::Arguments.because("--config needs a file")),
        };
        let program = Program { name, is_installed: installed.is_some(), style: config.style };
        match &config.target {
            Target::Gateway(server) => {
                let gateway = Gateway::find(&Acting::from_environment())?;
                program.run(&mut Server::new(&gateway, server, false), &self.words).await
            }
            Target::Direct(remote) => {
                let tokens = |url: &_| match &installed {
                    Some(installed) => Ok(installed.tokens()),
                    None => Tokens::of_file(&config.name, url),
                };
                let mut direct = Direct::new(remote, tokens)?;
                let outcome = program.run(&mut direct, &self.words).await;
                direct.close().await;
                outcome
            }
        }
    }
}
