//! Turns `DATABASE_URL` into connection options. Its TLS parameters mean the same as they do to libpq and `psql`.
//!
//! sqlx cannot check a certificate as libpq does: it trusts the system's CAs even when a root file is given, and
//! refuses the self-signed certificates that many servers have. Nor does it accept a TLS configuration from its caller.
//! So whenever the server's certificate has to be checked, or a client certificate presented, sqlx connects to a
//! [`Tunnel`] inside this process, which does the TLS.

mod certificate;
mod parameters;
mod tls;
mod tunnel;
mod verify;

use sqlx::{
    ConnectOptions, PgConnection,
    postgres::{PgConnectOptions, PgSslMode},
};
use tokio::time::timeout;
use url::Url;

use self::{parameters::Parameters, tls::TlsSettings, tunnel::Tunnel};
use super::ACQUIRE_TIMEOUT;
use crate::base::StartError;

pub(super) fn connect_options(url: &str) -> Result<PgConnectOptions, StartError> {
    let malformed = || StartError::new("DATABASE_URL is not a URL of the form postgres://user:password@host/database");
    if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        return Err(malformed());
    }
    let mut url = Url::parse(url).map_err(|_| malformed())?;

    let unusable = |cause| StartError::new(format!("DATABASE_URL cannot be used: {cause}"));
    let parameters = Parameters::take_from(&mut url).map_err(unusable)?;
    let options = PgConnectOptions::from_url(&url).map_err(|_| malformed())?;
    let options = with_tls(options, &parameters).map_err(unusable)?;
    Ok(options.application_name("toolway").disable_statement_logging())
}

/// Applies the TLS parameters to `options`, and starts a tunnel if sqlx cannot honour them itself.
fn with_tls(options: PgConnectOptions, parameters: &Parameters) -> Result<PgConnectOptions, String> {
    let mode = parameters.mode()?;
    let host = options.get_host().trim_matches(['[', ']']).to_owned();
    let address = parameters.get("hostaddr");

    // libpq never uses TLS on a Unix socket.
    let is_local = address.is_none() && (options.get_socket().is_some() || host.starts_with('/'));
    if is_local || matches!(mode, PgSslMode::Disable) {
        return Ok(options.ssl_mode(PgSslMode::Disable));
    }

    let tls = TlsSettings::new(mode, &host, parameters)?;
    if tls.is_supported_by_sqlx() {
        return Ok(options.ssl_mode(mode));
    }

    let tunnel = Tunnel { address: address.unwrap_or(host), port: options.get_port(), tls };
    let socket = tunnel.start().map_err(|error| format!("cannot open a local socket for its TLS: {error}"))?;
    Ok(options.socket(socket).ssl_mode(PgSslMode::Disable))
}

/// Opens a single connection, outside any pool. The error tells the operator why it failed.
pub(super) async fn connect_once(options: &PgConnectOptions) -> Result<PgConnection, StartError> {
    let cause = match timeout(2 * ACQUIRE_TIMEOUT, options.connect()).await {
        Ok(Ok(connection)) => return Ok(connection),
        Ok(Err(sqlx::Error::Database(error))) => error.message().to_owned(),
        // sqlx passes on only the text of rustls's error, so the text is all that can be matched.
        Ok(Err(error)) if error.to_string().contains("UnsupportedCertVersion") => {
            "its certificate is not X.509 version 3; issue it again with an extension such as `subjectAltName`"
                .to_owned()
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => "it does not answer".to_owned(),
    };
    Err(StartError::new(format!("cannot connect to the database of DATABASE_URL: {cause}")))
}
