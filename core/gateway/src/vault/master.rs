//! The master key, and during a rotation the one before it.

use std::str::FromStr;

use base64::{Engine, engine::general_purpose::STANDARD};

use super::{KEY_BYTES, SealingKey};
use crate::{
    Error, Result, StartError,
    db::{Db, Tx},
    tenants::SHARED,
};

/// The key that all stored secrets depend on: 32 bytes, written in base64.
#[derive(Clone)]
pub struct MasterKey {
    key: SealingKey,
    /// Stored beside what it has sealed. It says nothing about the key.
    pub(super) id: String,
}

impl FromStr for MasterKey {
    type Err = StartError;

    fn from_str(text: &str) -> Result<Self, StartError> {
        let key = STANDARD.decode(text.trim()).ok().and_then(|bytes| SealingKey::new(&bytes));
        let key =
            key.ok_or_else(|| StartError::new("must be 32 bytes in base64; make one with `openssl rand -base64 32`"))?;
        Ok(Self { id: hex::encode(&key.derive(&["id"])[..8]), key })
    }
}

impl MasterKey {
    pub(super) fn wrap(&self, tenant: &str, key: &[u8]) -> Vec<u8> {
        self.key.seal(&["tenant", tenant], key)
    }
}

pub(crate) struct MasterKeys {
    pub(super) current: MasterKey,
    previous: Option<MasterKey>,
}

impl MasterKeys {
    pub(crate) fn new(current: MasterKey, previous: Option<MasterKey>) -> Self {
        Self { current, previous }
    }

    fn all(&self) -> impl Iterator<Item = &MasterKey> {
        [&self.current].into_iter().chain(&self.previous)
    }

    /// The name for this process's connections, by which a rotation sees which keys the running nodes have.
    pub(crate) fn application_name(&self) -> String {
        self.all().fold("toolway".to_owned(), |name, key| format!("{name} {}", key.id))
    }

    pub(super) fn unwrap(&self, tenant: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        self.all().find_map(|master| master.key.open(&["tenant", tenant], sealed))
    }

    pub(crate) fn open_tenant_key(&self, tenant: &str, sealed: &[u8]) -> Result<SealingKey> {
        let key = self.unwrap(tenant, sealed).and_then(|key| SealingKey::new(&key));
        key.ok_or_else(|| Error::internal(format!("TOOLWAY_MASTER_KEY does not open the tenant {tenant}")))
    }

    /// What nodes prove themselves to each other with. It comes from the shared row's key, so that nodes agree on it
    /// in the middle of a rotation too.
    pub(crate) async fn cluster_key(&self, db: &Db) -> Result<SealingKey> {
        let sealed = sqlx::query_scalar("SELECT data_key FROM tenants WHERE tenant_id = $1").bind(SHARED);
        let sealed: Vec<u8> = sealed.fetch_one(&mut *db.begin_system().await?).await?;
        let key = SealingKey::new(&self.open_tenant_key(SHARED, &sealed)?.derive(&["cluster"]));
        Ok(key.expect("a derived key has the length of a key"))
    }

    /// Makes a tenant's key, and gives it sealed, with the id of the master key.
    ///
    /// That is the key of the shared row, which every running node has. The lock keeps a rotation from passing by
    /// before the new row is there.
    pub(crate) async fn new_tenant_key(&self, tx: &mut Tx, tenant: &str) -> Result<(Vec<u8>, &str)> {
        let in_use = sqlx::query_scalar("SELECT master_key_id FROM tenants WHERE tenant_id = $1 FOR SHARE");
        let in_use: String = in_use.bind(SHARED).fetch_one(&mut **tx).await?;
        let master = self.all().find(|master| master.id == in_use);
        let master = master.ok_or_else(|| Error::internal("TOOLWAY_MASTER_KEY has been rotated out"))?;
        Ok((master.wrap(tenant, &rand::random::<[u8; KEY_BYTES]>()), &master.id))
    }

    /// Makes the shared row of a new database. A node with a wrong key could read no secret, so it must not start.
    pub(crate) async fn check(&self, db: &Db) -> Result<(), StartError> {
        let unopened = async {
            let mut tx = db.begin_system().await?;
            let insert = sqlx::query(
                "INSERT INTO tenants (tenant_id, name, settings, retention_days, data_key, master_key_id)
                 VALUES ($1, $2, '{}', 30, $3, $4) ON CONFLICT DO NOTHING",
            );
            let insert = insert.bind(SHARED).bind(crate::Name::shared().to_string());
            let sealed = self.current.wrap(SHARED, &rand::random::<[u8; KEY_BYTES]>());
            insert.bind(sealed).bind(&self.current.id).execute(&mut *tx).await?;
            let counts =
                sqlx::query_as("SELECT count(*) FILTER (WHERE master_key_id <> ALL($1)), count(*) FROM tenants");
            let counts = counts.bind(self.all().map(|key| &*key.id).collect::<Vec<_>>());
            let counts: (i64, i64) = counts.fetch_one(&mut *tx).await?;
            tx.commit().await.map(|()| counts)
        };
        match unopened.await.map_err(StartError::new)? {
            (0, _) => Ok(()),
            (unopened, all) if unopened == all => Err(StartError::new(
                "TOOLWAY_MASTER_KEY is not the key that this database's secrets are sealed with. To change the key, \
                 give the old one as TOOLWAY_PREVIOUS_MASTER_KEY",
            )),
            _ => Err(StartError::new(
                "a rotation of TOOLWAY_MASTER_KEY is unfinished; set it to the new key and TOOLWAY_PREVIOUS_MASTER_KEY \
                 to the old one, and run `toolway rotate-key`",
            )),
        }
    }
}
