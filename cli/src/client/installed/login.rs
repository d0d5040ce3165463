//! `toolway login` and `login-all`.

use std::path::Path;

use super::Installed;
use crate::client::{
    config::{Auth, Config, Target},
    direct::{Direct, Tokens},
    error::{Error, Result},
    gateway::{Acting, Gateway},
    terminal,
};

/// A name that is not installed is one of the gateway's servers.
pub(super) async fn by_name(name: &str, acting: &Acting) -> Result {
    let installed = Installed::named(name)?;
    if installed.config.exists() {
        anew(&installed.config()?.target, acting, |_| Ok(installed.tokens())).await
    } else {
        let unknown = |error: Error| error.adding(format_args!("and `{name}` is not an installed command"));
        Gateway::find(acting).map_err(unknown)?.login(name).await.map(|()| terminal::note("Signed in."))
    }
}

pub(super) async fn for_file(file: &Path, acting: &Acting) -> Result {
    let config = Config::load(file)?;
    anew(&config.target, acting, |url| Tokens::of_file(&config.name, url)).await
}

async fn anew(target: &Target, acting: &Acting, tokens: impl FnOnce(&url::Url) -> Result<Tokens>) -> Result {
    match target {
        Target::Gateway(server) => Gateway::find(acting)?.login(server).await?,
        Target::Direct(remote) => Direct::new(remote, tokens)?.login(true).await?,
    }
    terminal::note("Signed in.");
    Ok(())
}

/// One that fails does not stop the others.
pub(super) async fn all() -> Result {
    let mut failed = Vec::new();
    for installed in Installed::all()? {
        if let Err(error) = where_needed(&installed).await {
            terminal::note(format_args!("toolway: {}: {error}", installed.name));
            failed.push((installed.name, error.exit));
        }
    }
    let names: Vec<_> = failed.iter().map(|(name, _)| name.as_str()).collect();
    failed.first().map_or(Ok(()), |(_, exit)| Err(exit.because(format_args!("not signed in: {}", names.join(", ")))))
}

async fn where_needed(installed: &Installed) -> Result {
    match installed.config()?.target {
        Target::Direct(remote) if matches!(remote.auth, Auth::Oauth(_)) => {
            Direct::new(&remote, |_| Ok(installed.tokens()))?.login(false).await?;
        }
        Target::Direct(_) => return Ok(()),
        Target::Gateway(server) => {
            let gateway = Gateway::find(&Acting::from_environment())?;
            match gateway.get(&["servers", &server, "tools"])?.query(&[("limit", "1")]).bytes().await {
                Err(error) if error.needs_login() => gateway.login(&server).await?,
                listed => return listed.map(drop),
            }
        }
    }
    terminal::note(format_args!("{} is signed in.", installed.name));
    Ok(())
}
