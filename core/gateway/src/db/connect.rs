//! Reads `DATABASE_URL`, and makes a single connection with it.

use sqlx::{ConnectOptions, PgConnection, postgres::PgConnectOptions};
use tokio::time::timeout;

use super::ACQUIRE_TIMEOUT;
use crate::StartError;

pub(super) fn connect_options(url: &str) -> Result<PgConnectOptions, StartError> {
    let malformed = || StartError::new("DATABASE_URL is not a URL of the form postgres://user:password@host/database");
    if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        return Err(malformed());
    }
    let options: PgConnectOptions = url.parse().map_err(|_| malformed())?;
    Ok(options.application_name("toolway").disable_statement_logging())
}

pub(super) async fn connect_once(options: &PgConnectOptions) -> Result<PgConnection, StartError> {
    let connected = timeout(2 * ACQUIRE_TIMEOUT, options.connect()).await;
    let connected =
        connected.map_err(|_| "it does not answer".to_owned()).and_then(|it| it.map_err(|it| it.to_string()));
    connected.map_err(|cause| StartError::new(format!("cannot connect to the database of DATABASE_URL: {cause}")))
}
