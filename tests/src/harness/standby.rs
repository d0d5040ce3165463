//! A real hot standby: a copy of a Postgres that is in recovery, answers reads and refuses writes.

use std::{
    fs,
    net::SocketAddr,
    os::unix::{
        fs::{MetadataExt, chown},
        process::CommandExt,
    },
    process::{Child, Command, Stdio},
};

use sqlx::{Connection, PgConnection};

use super::{Postgres, postgres::scratch_folder, refusing_port, until};

/// A shell script that runs a Postgres. When its stdin closes, it stops that Postgres and removes the folder.
const KEEPER: &str = r#"trap '' INT; "$0" -D "$1/data" -p "$2" -h 127.0.0.1 -k '' </dev/null >/dev/null 2>&1 &
read -r _; kill -QUIT $!; wait; rm -rf "$1""#;

/// It does not follow its primary, so its data is as old as it is.
pub struct Standby {
    pub address: SocketAddr,
    keeper: Child,
}

impl Standby {
    pub async fn of(primary: &Postgres) -> Self {
        let owner = fs::metadata(primary.data_folder()).unwrap();
        let folder = tempfile::Builder::new().prefix("toolway-tests-").tempdir_in(scratch_folder()).unwrap().keep();
        chown(&folder, Some(owner.uid()), Some(owner.gid())).unwrap();
        let as_owner = |mut command: Command| {
            command.uid(owner.uid()).gid(owner.gid()).current_dir("/").env("LC_ALL", "C");
            command
        };

        let mut copy = as_owner(Command::new(primary.program("pg_basebackup")));
        copy.args(["--checkpoint=fast", "--no-sync", "--dbname", &primary.url_at(primary.port, "postgres")]);
        let copied = tokio::process::Command::from(copy).arg("-D").arg(folder.join("data")).output().await.unwrap();
        assert!(copied.status.success(), "{}", String::from_utf8_lossy(&copied.stderr));
        fs::write(folder.join("data/standby.signal"), "").unwrap();

        let (_, address) = refusing_port();
        let mut keeper = as_owner(Command::new("sh"));
        keeper.args(["-c", KEEPER]).arg(primary.program("postgres")).arg(folder).arg(address.port().to_string());
        let standby = Self { address, keeper: keeper.stdin(Stdio::piped()).spawn().unwrap() };

        let url = primary.url_at(address.port(), "postgres");
        until("the standby answers", async || {
            let Ok(mut connection) = PgConnection::connect(&url).await else { return false };
            sqlx::query_scalar("SELECT pg_is_in_recovery()").fetch_one(&mut connection).await.unwrap()
        })
        .await;
        standby
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        // Waiting closes its stdin first.
        let _ = self.keeper.wait();
    }
}
