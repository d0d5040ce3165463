//! `sslmode` and `sslrootcert` mean what they mean to `psql`.
//!
//! Each case is tried with `toolway migrate` and with the `psql` beside the server, and both have to end as expected.
//! The host `127.0.0.1` is dialled through `hostaddr`, so no name is ever looked up.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio::{process::Command, task::block_in_place};

use self::Outcome::{Encrypted, Plain, Refused};
use crate::support::*;

type Signer = CertifiedIssuer<'static, KeyPair>;

#[derive(Clone, Copy, Debug)]
enum Outcome {
    Plain,
    Encrypted,
    /// The connection is refused, with a message that contains this text.
    Refused(&'static str),
}

const UNTRUSTED: Outcome = Refused("invalid peer certificate");
const NO_ROOT_FILE: Outcome = Refused("does not exist");
const WRONG_HOST: Outcome = Refused("it is not for the host");

/// Records whether the last migration came over TLS. Each one begins by creating its table if that is missing.
const WATCH: &str = "CREATE SEQUENCE encrypted MINVALUE 0;
    CREATE FUNCTION watch() RETURNS event_trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM setval('encrypted', ssl::int) FROM pg_stat_ssl WHERE pid = pg_backend_pid(); END $$;
    CREATE EVENT TRIGGER watch ON ddl_command_start EXECUTE FUNCTION watch()";

fn certificate(common_name: &str, alternative_names: &[&str]) -> CertificateParams {
    let mut params =
        CertificateParams::new(alternative_names.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

fn authority(common_name: &str) -> CertificateParams {
    let mut params = certificate(common_name, &[]);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

fn expired(mut params: CertificateParams) -> CertificateParams {
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
    params
}

fn self_signed(params: CertificateParams) -> Signer {
    Signer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

fn issue(params: CertificateParams, issuer: &Signer) -> Signer {
    Signer::signed_by(params, KeyPair::generate().unwrap(), issuer).unwrap()
}

/// A Postgres of its own with a certificate for `db.test`, and a home folder with `right.crt` and `wrong.crt`.
struct Setup {
    postgres: Postgres,
    ca: Signer,
    home: TempDir,
}

impl Setup {
    async fn start() -> Self {
        let postgres = block_in_place(Postgres::start);
        postgres.execute("postgres", WATCH).await;
        let setup = Self { postgres, ca: self_signed(authority("right CA")), home: tempfile::tempdir().unwrap() };
        setup.write("right.crt", &setup.ca.pem());
        setup.write("wrong.crt", &self_signed(authority("wrong CA")).pem());
        setup.present(&issue(certificate("server", &["db.test"]), &setup.ca)).await;
        setup
    }

    fn write(&self, name: &str, content: &str) -> PathBuf {
        let path = self.home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        path
    }

    async fn present(&self, server: &Signer) {
        let files =
            [("server.crt", server.pem()), ("server.key", server.key().serialize_pem()), ("ca.crt", self.ca.pem())];
        self.postgres.reconfigure(&files, "ssl = on\nssl_ca_file = 'ca.crt'").await;
    }

    /// Lets clients into the database `postgres` by this one line of `pg_hba.conf`.
    async fn admit(&self, kind: &str, method: &str) {
        let rules = format!("host template1 all 127.0.0.1/32 scram-sha-256\n{kind} postgres all 127.0.0.1/32 {method}");
        self.postgres.reconfigure(&[("pg_hba.conf", rules)], "").await;
    }

    fn url(&self, query: &str) -> String {
        let url = self.postgres.url_at(self.postgres.address().port(), "postgres");
        url.replace("127.0.0.1", "db.test").replace("sslmode=disable", &format!("hostaddr=127.0.0.1&{query}"))
    }

    /// A case is a URL's query, after any variables: `PGSSLMODE=require sslrootcert=right.crt`.
    fn prepare(&self, command: &mut Command, case: &str) -> String {
        let (variables, query) = case.rsplit_once(' ').unwrap_or(("", case));
        command.env_clear().env("HOME", self.home.path()).current_dir(self.home.path());
        command.envs(variables.split(' ').filter_map(|variable| variable.split_once('=')));
        self.url(query).trim_end_matches('&').to_owned()
    }

    /// `case_for_psql` is one with which `psql` can connect, to read what was recorded.
    async fn check_toolway(&self, case: &str, expected: Outcome, case_for_psql: &str) {
        let mut migrate = toolway();
        let url = self.prepare(&mut migrate, case);
        let output = migrate.arg("migrate").env("DATABASE_URL", url).output().await.unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        if let Refused(cause) = expected {
            return assert!(!output.status.success() && said.contains(cause), "{case}: not `{cause}`, but: {said}");
        }
        assert!(output.status.success(), "{case}: {said}");
        let was_encrypted = self.psql(case_for_psql, "SELECT last_value FROM encrypted").await;
        assert_eq!(was_encrypted.as_deref(), Ok(if matches!(expected, Encrypted) { "1" } else { "0" }), "{case}");
    }

    async fn psql(&self, case: &str, query: &str) -> Result<String, String> {
        let mut psql = Command::new(self.postgres.program("psql"));
        let url = self.prepare(&mut psql, case);
        let output = psql.args(["-XAtw", "-c", query, &url]).output().await.unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    async fn check(&self, cases: &[(&str, Outcome)]) {
        for (case, expected) in cases {
            let verdict = self.psql(case, "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()").await;
            let agrees = matches!(
                (verdict.as_deref(), expected),
                (Ok("t"), Encrypted) | (Ok("f"), Plain) | (Err(_), Refused(_))
            );
            assert!(agrees, "{case}: psql gives {verdict:?}, and not {expected:?}");
            self.check_toolway(case, *expected, case).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn every_mode_with_a_right_wrong_missing_or_no_root_file() {
    let setup = Setup::start().await;
    for (mode, outcomes) in [
        ("disable", [Plain; 4]),
        ("allow", [Plain; 4]),
        ("prefer", [Encrypted, Plain, Encrypted, Encrypted]),
        ("require", [Encrypted, UNTRUSTED, Encrypted, Encrypted]),
        ("verify-ca", [Encrypted, UNTRUSTED, NO_ROOT_FILE, NO_ROOT_FILE]),
        ("verify-full", [Encrypted, UNTRUSTED, NO_ROOT_FILE, NO_ROOT_FILE]),
    ] {
        let roots = ["&sslrootcert=right.crt", "&sslrootcert=wrong.crt", "&sslrootcert=missing.crt", ""];
        for (root, outcome) in roots.into_iter().zip(outcomes) {
            setup.check(&[(&format!("sslmode={mode}{root}"), outcome)]).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn only_allow_and_prefer_adapt_to_what_the_server_admits() {
    let setup = Setup::start().await;
    setup.admit("hostssl", "scram-sha-256").await;
    setup
        .check(&[
            ("sslmode=disable", Refused("pg_hba.conf")),
            ("sslmode=allow", Encrypted),
            ("sslmode=allow&sslrootcert=wrong.crt", UNTRUSTED),
            ("sslmode=prefer&sslrootcert=wrong.crt", UNTRUSTED),
        ])
        .await;
    setup.admit("hostnossl", "scram-sha-256").await;
    setup.check(&[("sslrootcert=right.crt", Plain), ("sslmode=require", Refused("pg_hba.conf"))]).await;
    setup.postgres.reconfigure(&[], "ssl = off").await;
    let no_tls = Refused("does not support TLS");
    setup
        .check(&[
            ("", Plain),
            ("sslrootcert=right.crt", Plain),
            ("sslmode=require", no_tls),
            ("ssl=true", no_tls),
            ("requiressl=1", no_tls),
            ("PGREQUIRESSL=1 ", no_tls),
            ("sslmode=verify-full&sslrootcert=right.crt", no_tls),
        ])
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_url_comes_before_the_variables_and_those_before_the_home_folder() {
    let setup = Setup::start().await;
    setup.write(".postgresql/root.crt", &self_signed(authority("wrong CA")).pem());
    setup.write("a+b.crt", &setup.ca.pem());
    setup
        .check(&[
            ("sslmode=require", UNTRUSTED),
            ("PGSSLMODE=require ", UNTRUSTED),
            ("PGSSLMODE=require sslmode=disable", Plain),
            ("PGSSLMODE=verify_full ", Refused("PGSSLMODE=verify_full")),
            ("PGSSLROOTCERT=right.crt sslmode=verify-full", Encrypted),
            ("PGSSLROOTCERT=right.crt sslmode=require&sslrootcert=wrong.crt", UNTRUSTED),
            ("PGSSLROOTCERT=right.crt sslmode=require&sslrootcert=", UNTRUSTED),
            ("sslmode=verify-full&sslrootcert=a+b.crt", Encrypted),
            ("sslmode=disable&sslmode=require", UNTRUSTED),
        ])
        .await;
    setup.write(".postgresql/root.crt", &setup.ca.pem());
    setup.check(&[("sslmode=verify-full", Encrypted)]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_systems_cas_count_only_with_sslrootcert_system() {
    let setup = Setup::start().await;
    setup
        .check(&[
            ("SSL_CERT_FILE=right.crt sslmode=verify-full&sslrootcert=wrong.crt", UNTRUSTED),
            ("SSL_CERT_FILE=right.crt sslmode=verify-full", NO_ROOT_FILE),
        ])
        .await;
    let too_weak = Refused("needs `sslmode=verify-full`");
    let cases = [
        ("SSL_CERT_FILE=right.crt sslrootcert=system", Encrypted),
        ("SSL_CERT_FILE=right.crt PGSSLROOTCERT=system sslmode=verify-full", Encrypted),
        ("SSL_CERT_FILE=right.crt sslrootcert=system&host=other.test", UNTRUSTED),
        ("SSL_CERT_FILE=wrong.crt sslrootcert=system", UNTRUSTED),
        ("sslrootcert=system", UNTRUSTED),
        ("SSL_CERT_FILE=right.crt sslrootcert=system&sslmode=require", too_weak),
        ("SSL_CERT_FILE=right.crt sslrootcert=system&sslmode=verify-ca", too_weak),
        ("SSL_CERT_FILE=right.crt PGSSLMODE=disable sslrootcert=system", too_weak),
    ];
    // Before version 16, psql takes `system` for the name of a file. The expected outcomes are those of version 18.
    if setup.psql("", "SELECT current_setting('server_version_num')::int >= 160000").await.unwrap() == "t" {
        return setup.check(&cases).await;
    }
    for (case, expected) in cases {
        setup.check_toolway(case, expected, "").await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn verify_full_checks_the_host_name_and_verify_ca_does_not() {
    let setup = Setup::start().await;
    for (common_name, alternative_names, right, wrong) in [
        (
            "common.test",
            &["db.test", "127.0.0.1"][..],
            &["DB.test", "127.0.0.1"][..],
            &["common.test", "127.0.0.2"][..],
        ),
        ("db.test", &[], &["db.test"], &["other.test", "127.0.0.1"]),
        ("127.0.0.1", &["db.test"], &["127.0.0.1"], &["other.test"]),
        ("127.0.0.1", &["::1"], &["::1"], &["127.0.0.1"]),
        ("server", &["*.db.test"], &["a.db.test"], &["db.test", "a.b.db.test"]),
    ] {
        setup.present(&issue(certificate(common_name, alternative_names), &setup.ca)).await;
        let query = |mode, host| format!("sslmode={mode}&sslrootcert=right.crt&host={host}");
        for host in right {
            setup.check(&[(&query("verify-full", host), Encrypted)]).await;
        }
        for host in wrong {
            setup.check(&[(&query("verify-full", host), WRONG_HOST)]).await;
        }
        setup.check(&[(&query("verify-ca", &wrong[0]), Encrypted)]).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_chain_has_to_be_current_and_end_in_a_self_signed_certificate_of_the_file() {
    let setup = Setup::start().await;
    let leaf = || certificate("db.test", &[]);
    let own = self_signed(authority("db.test"));
    let old_own = self_signed(expired(authority("db.test")));
    let intermediate = issue(authority("intermediate"), &setup.ca);
    let old_ca = self_signed(expired(authority("old")));
    for (server, roots, outcome) in [
        (&own, own.pem(), Encrypted),
        (&own, self_signed(authority("db.test")).pem(), UNTRUSTED),
        (&old_own, old_own.pem(), UNTRUSTED),
        (&issue(expired(leaf()), &setup.ca), setup.ca.pem(), UNTRUSTED),
        (&issue(leaf(), &old_ca), old_ca.pem(), UNTRUSTED),
        (&issue(leaf(), &intermediate), intermediate.pem() + &setup.ca.pem(), Encrypted),
        (&issue(leaf(), &intermediate), intermediate.pem(), UNTRUSTED),
        (&own, "no certificate".to_owned(), Refused("holds no PEM certificate")),
    ] {
        setup.present(server).await;
        setup.write("roots.crt", &roots);
        setup.check(&[("sslmode=verify-full&sslrootcert=roots.crt", outcome)]).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_client_certificate_is_shown_from_where_psql_finds_it() {
    let setup = Setup::start().await;
    let client = issue(certificate("toolway", &[]), &setup.ca);
    setup.write("client.crt", &client.pem());
    setup.write("client.key", &client.key().serialize_pem());
    setup.write("other.key", &KeyPair::generate().unwrap().serialize_pem());
    let public = setup.write("public.key", &client.key().serialize_pem());
    fs::set_permissions(public, PermissionsExt::from_mode(0o644)).unwrap();
    setup.check(&[("PGSSLCERT=missing.crt sslmode=require", Encrypted)]).await;
    setup.admit("hostssl", "cert").await;
    setup
        .check(&[
            ("sslmode=require", Refused("requires a valid client certificate")),
            ("sslcert=client.crt&sslkey=client.key", Encrypted),
            ("PGSSLCERT=client.crt PGSSLKEY=client.key sslmode=verify-full&sslrootcert=right.crt", Encrypted),
            ("sslcert=client.crt", Refused("postgresql.key")),
            ("sslcert=client.crt&sslkey=other.key", Refused("does not belong")),
            ("sslcert=client.crt&sslkey=public.key", Refused("0600")),
        ])
        .await;
    setup.write(".postgresql/postgresql.crt", &client.pem());
    setup.write(".postgresql/postgresql.key", &client.key().serialize_pem());
    setup.check(&[("", Encrypted), ("sslcertmode=disable", Refused("requires a valid client certificate"))]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_lowest_tls_version_is_kept() {
    let setup = Setup::start().await;
    setup.postgres.reconfigure(&[], "ssl_max_protocol_version = 'TLSv1.2'").await;
    setup
        .check(&[
            ("sslmode=verify-full&sslrootcert=right.crt&ssl_min_protocol_version=TLSv1.2", Encrypted),
            ("sslmode=require&ssl_min_protocol_version=TLSv1.3", Refused("TLS has failed")),
        ])
        .await;
}

#[tokio::test]
async fn a_security_parameter_that_cannot_be_honoured_is_refused_by_name() {
    let database = Database::migrated().await;
    let home = tempfile::tempdir().unwrap();
    let refusal = async |query: &str, variables: &[(&str, &str)]| {
        let mut migrate = toolway();
        migrate.arg("migrate").env("HOME", home.path()).env("DATABASE_URL", format!("{}&{query}", database.url()));
        let output = migrate.envs(variables.iter().copied()).output().await.unwrap();
        assert!(!output.status.success(), "{query} {variables:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    let queries = "channel_binding=require gssencmode=require sslcertmode=require sslnegotiation=direct sslcrl=a \
        sslcrldir=a sslpassword=hunter2 require_auth=scram-sha-256 requirepeer=postgres service=a sslmod=require \
        SSLMODE=require sslmode=Require sslmode=";
    for query in queries.split(' ') {
        let message = refusal(query, &[]).await;
        let name = format!("`{}", query.split_once('=').unwrap().0);
        assert!(message.contains(&name) && !message.contains("hunter2"), "{query}: {message}");
    }
    for variable in ["PGCHANNELBINDING", "PGSSLCRL", "PGSERVICE"] {
        assert!(refusal("", &[(variable, "require")]).await.contains(variable));
    }
    fs::create_dir(home.path().join(".postgresql")).unwrap();
    for file in ["root.crt", "root.crl"] {
        fs::write(home.path().join(".postgresql").join(file), "").unwrap();
    }
    assert!(refusal("sslmode=require", &[]).await.contains("root.crl"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn serve_and_rotate_key_refuse_a_wrong_root_file_too() {
    let setup = Setup::start().await;
    for name in ["serve", "rotate-key"] {
        let mut command = toolway();
        let url = setup.prepare(&mut command, "sslmode=require&sslrootcert=wrong.crt");
        command.arg(name).envs([
            ("DATABASE_URL", &*url),
            ("TOOLWAY_ADMIN_TOKEN", ADMIN_TOKEN),
            ("TOOLWAY_MASTER_KEY", MASTER_KEY),
        ]);
        command.envs(["TOOLWAY_LISTEN", "TOOLWAY_INTERNAL_LISTEN"].map(|it| (it, "127.0.0.1:0")));
        let said = String::from_utf8(command.output().await.unwrap().stderr).unwrap();
        assert!(said.contains("invalid peer certificate"), "{name}: {said}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_checks_every_new_connection_against_the_root_file_as_it_is_then() {
    let setup = Setup::start().await;
    setup.postgres.create_migrated("served").await;
    let root_file = setup.write("roots.crt", &setup.ca.pem());
    let url = setup.url(&format!("sslmode=verify-full&sslrootcert={}&dbname=served", root_file.display()));
    let node = Node::start(&url, &[]).await;
    let tenant = node.tenant("acme").await;
    let server = Fixture::start(json!({})).await;
    tenant.add_server("s", json!({"url": server.url()})).await;
    // The second answer is read back from the database.
    let stored_call = async || tenant.with("Idempotency-Key", "k").call("s.big", json!({"bytes": 3_000_000})).await;
    assert_eq!([stored_call().await.bytes.len(), stored_call().await.bytes.len()], [3_000_000; 2]);

    let new_ca = self_signed(authority("new CA"));
    setup.present(&issue(certificate("db.test", &[]), &new_ca)).await;
    let disconnect = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'served'";
    setup.postgres.execute("postgres", disconnect).await;
    until("the node refuses the server", async || node.log().contains("invalid peer certificate")).await;
    setup.write("roots.crt", &new_ca.pem());
    until("the node is back", async || stored_call().await.status == 200).await;
}
