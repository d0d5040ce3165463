//! `toolway login` and `login-all`.

use std::path::Path;

use super::InstalledCommand;
use crate::client::{
    config::{Auth, Config, Target},
    direct::{DirectServer, TokenFile},
    error::{Error, Result},
    gateway::{ActingFlags, Gateway},
    terminal,
};

/// Signs in for the installed command `name`. If there is no such command, `name` is taken to be one of the gateway's
/// servers.
pub(super) async fn by_name(name: &str, acting: &ActingFlags) -> Result {
    let installed = InstalledCommand::named(name)?;
    if installed.config.exists() {
        login_again(&installed.config()?.target, acting, |_| Ok(installed.tokens())).await
    } else {
        let unknown = |error: Error| error.adding(format_args!("and `{name}` is not an installed command"));
        Gateway::find(acting).map_err(unknown)?.login(name).await?;
        terminal::note("Signed in.");
        Ok(())
    }
}

pub(super) async fn for_file(file: &Path, acting: &ActingFlags) -> Result {
    let config = Config::load(file)?;
    login_again(&config.target, acting, |url| TokenFile::for_config_file(&config.name, url)).await
}

async fn login_again(
    target: &Target,
    acting: &ActingFlags,
    tokens: impl FnOnce(&url::Url) -> Result<TokenFile>,
) -> Result {
    match target {
        Target::Gateway(server) => Gateway::find(acting)?.login(server).await?,
        Target::Direct(remote) => DirectServer::new(remote, tokens)?.login_again().await?,
    }
    terminal::note("Signed in.");
    Ok(())
}

/// Signs in for every installed command that needs it. A failure for one does not stop the others.
pub(super) async fn all() -> Result {
    let mut failed = Vec::new();
    for installed in InstalledCommand::all()? {
        if let Err(error) = login_if_needed(&installed).await {
            terminal::note(format_args!("toolway: {}: {error}", installed.name));
            failed.push((installed.name, error.exit));
        }
    }

    let Some((_, exit)) = failed.first() else { return Ok(()) };
    let names: Vec<_> = failed.iter().map(|(name, _)| name.as_str()).collect();
    Err(exit.because(format_args!("not signed in: {}", names.join(", "))))
}

async fn login_if_needed(installed: &InstalledCommand) -> Result {
    match installed.config()?.target {
        Target::Direct(remote) if matches!(remote.auth, Auth::Oauth(_)) => {
            DirectServer::new(&remote, |_| Ok(installed.tokens()))?.login_if_needed().await?;
        }
        Target::Direct(_) => return Ok(()),
        Target::Gateway(server) => {
            let gateway = Gateway::find(&ActingFlags::from_environment())?;
            match gateway.get(&["servers", &server, "tools"])?.query(&[("limit", "1")]).bytes().await {
                Err(error) if error.needs_login() => gateway.login(&server).await?,
                listed => return listed.map(drop),
            }
        }
    }
    terminal::note(format_args!("{} is signed in.", installed.name));
    Ok(())
}
