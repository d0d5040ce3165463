//! Keeps the credentials of a server or provider that has been pointed elsewhere, in case that was a mistake.
//!
//! Its old row stays, with its secrets and with every user's credential under its binding. Nothing uses that row, so
//! they never go to the new destination. They come back if it is pointed at the old one within a week.

use std::{sync::Arc, time::Duration};

use super::definitions::{Definition, Stored};
use crate::{Gateway, Name, Result, access::Caller, credentials, db::Tx};

const KEPT_FOR: Duration = Duration::from_secs(7 * 86_400);
/// The sweep waits this much longer, so that it never meets an edit which is bringing the row back.
const SWEEP_MARGIN: Duration = Duration::from_secs(60);
/// For one name. The oldest goes first.
const MAX_KEPT: i64 = 20;

/// Sets aside the row that is in use, if there is one.
pub(super) async fn put(tx: &mut Tx, kind: &str, name: &str) -> Result<()> {
    let update = sqlx::query(
        "UPDATE definitions SET set_aside_at = CASE WHEN set_aside_at IS NULL THEN now() ELSE '-infinity' END
         WHERE kind = $1 AND name = $2 AND (set_aside_at IS NULL OR binding IN (
             SELECT binding FROM definitions WHERE kind = $1 AND name = $2 AND set_aside_at > '-infinity'
             ORDER BY set_aside_at DESC OFFSET $3))",
    );
    update.bind(kind).bind(name).bind(MAX_KEPT - 1).execute(&mut **tx).await?;
    Ok(())
}

/// The row that was set aside for the destination of `settings`.
pub(super) async fn find<T: Definition>(
    tx: &mut Tx,
    caller: &Caller,
    name: &Name,
    settings: &T,
) -> Result<Option<Stored<T>>> {
    let query = sqlx::query("SELECT * FROM definitions WHERE kind = $1 AND name = $2 AND set_aside_at > now() - $3");
    let rows = query.bind(T::KIND).bind(&**name).bind(KEPT_FOR).fetch_all(&mut **tx).await?;
    let mut earlier = rows.iter().filter_map(|row| Stored::<T>::read(row, &caller.tenant.key).ok());
    Ok(earlier.find(|earlier| settings.keeps_credentials_of(&earlier.settings)))
}

/// Takes all rows of a name out of use for good, and gives their bindings to [`purge`].
pub(super) async fn expire(tx: &mut Tx, kind: &str, name: &str) -> Result<Vec<String>> {
    let update = "UPDATE definitions SET set_aside_at = '-infinity' WHERE kind = $1 AND name = $2 RETURNING binding";
    Ok(sqlx::query_scalar(update).bind(kind).bind(name).fetch_all(&mut **tx).await?)
}

/// Deletes expired rows. Their credentials go first, in every tenant that has some, so that their tokens are revoked.
pub(super) async fn purge(gateway: &Arc<Gateway>, bindings: &[String]) -> Result<()> {
    credentials::delete_under(gateway, bindings).await?;
    let mut tx = gateway.db.begin_system().await?;
    sqlx::query("DELETE FROM definitions WHERE binding = ANY($1)").bind(bindings).execute(&mut *tx).await?;
    tx.commit().await
}

pub(super) async fn sweep(gateway: &Arc<Gateway>) -> Result<()> {
    loop {
        let expired = sqlx::query_scalar("SELECT binding FROM definitions WHERE set_aside_at < now() - $1 LIMIT 100");
        let expired = expired.bind(KEPT_FOR + SWEEP_MARGIN);
        let bindings: Vec<String> = expired.fetch_all(&mut *gateway.db.begin_system().await?).await?;
        if bindings.is_empty() {
            return Ok(());
        }
        purge(gateway, &bindings).await?;
    }
}
