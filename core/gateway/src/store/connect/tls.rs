//! Finds the certificates and keys for a TLS connection to Postgres where libpq would find them, and loads them.

use std::{
    env,
    fmt::Display,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, ProtocolVersion, SupportedProtocolVersion,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use sqlx::postgres::PgSslMode;

use super::{
    parameters::Parameters,
    verify::{Trust, Verifier},
};

/// The CAs that the server's certificate is checked against.
enum Roots {
    /// The server's certificate is not checked.
    None,
    System,
    File(PathBuf),
}

struct ClientFiles {
    certificate: PathBuf,
    key: PathBuf,
}

/// The TLS settings of `DATABASE_URL`. Which files are used is decided at startup. Their contents are read for each
/// connection, so that certificates can be renewed without a restart.
pub(super) struct TlsSettings {
    pub(super) mode: PgSslMode,
    pub(super) host: String,
    roots: Roots,
    client: Option<ClientFiles>,
    versions: Vec<&'static SupportedProtocolVersion>,
    sends_host_name: bool,
}

impl TlsSettings {
    pub(super) fn new(mode: PgSslMode, host: &str, parameters: &Parameters) -> Result<Self, String> {
        // A process without a home folder finds none of the default files.
        let default_folder = env::home_dir().unwrap_or_else(|| "/dev/null".into()).join(".postgresql");
        let file = |name, default| parameters.get(name).map_or_else(|| default_folder.join(default), PathBuf::from);

        let root_file = file("sslrootcert", "root.crt");
        let roots = if parameters.is("sslrootcert", "system") {
            Roots::System
        } else if root_file.exists() {
            Roots::File(root_file)
        } else if matches!(mode, PgSslMode::VerifyCa | PgSslMode::VerifyFull) {
            return Err(format!(
                "the root certificate file {} does not exist; name the server's CA with `sslrootcert=FILE`, or trust \
                 the system's CAs with `sslrootcert=system`",
                root_file.display()
            ));
        } else {
            if parameters.get("sslrootcert").is_some() {
                tracing::warn!(file = %root_file.display(), "`sslrootcert` does not exist, so Postgres is not verified");
            }
            Roots::None
        };
        let revocations = default_folder.join("root.crl");
        if matches!(roots, Roots::File(_)) && revocations.exists() {
            return Err(format!("{} exists, and revocation lists are not supported", revocations.display()));
        }

        let client =
            ClientFiles { certificate: file("sslcert", "postgresql.crt"), key: file("sslkey", "postgresql.key") };
        let has_client = client.certificate.exists() && !parameters.is("sslcertmode", "disable");

        let mut versions = rustls::DEFAULT_VERSIONS.to_vec();
        versions.retain(|it| match it.version {
            ProtocolVersion::TLSv1_2 => !parameters.is("ssl_min_protocol_version", "TLSv1.3"),
            _ => !parameters.is("ssl_max_protocol_version", "TLSv1.2"),
        });
        if versions.is_empty() {
            return Err("`ssl_min_protocol_version` is above `ssl_max_protocol_version`".to_owned());
        }

        let sends_host_name = !parameters.is("sslsni", "0");
        Ok(Self { mode, host: host.to_owned(), roots, client: has_client.then_some(client), versions, sends_host_name })
    }

    /// Whether the settings ask only for encryption, which sqlx can provide without a tunnel.
    pub(super) fn is_supported_by_sqlx(&self) -> bool {
        // sqlx reads these variables too, and would fail on a missing file that libpq ignores.
        let names_client_files = ["PGSSLCERT", "PGSSLKEY"].iter().any(|variable| env::var_os(variable).is_some());
        matches!((self.mode, &self.roots), (PgSslMode::Prefer | PgSslMode::Require, Roots::None))
            && self.client.is_none()
            && !names_client_files
            && self.versions.len() == rustls::DEFAULT_VERSIONS.len()
            && self.sends_host_name
    }

    /// Builds the rustls configuration. It reads files, and so blocks.
    pub(super) fn load(&self) -> Result<ClientConfig, String> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let trust = match &self.roots {
            Roots::None => Trust::Anyone,
            Roots::System => Trust::System(rustls_native_certs::load_native_certs().certs),
            Roots::File(path) => Trust::RootFile {
                certificates: read_certificates(path)?,
                host: matches!(self.mode, PgSslMode::VerifyFull).then(|| self.host.clone()),
            },
        };
        let verifier = Verifier { trust, algorithms: provider.signature_verification_algorithms };

        let builder = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&self.versions);
        // rustls puts every custom verifier behind `dangerous()`.
        let builder = builder.map_err(|error| error.to_string())?.dangerous();
        let builder = builder.with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.client {
            Some(files) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(files.load(&provider)?))),
            None => builder.with_no_client_auth(),
        };
        config.enable_sni = self.sends_host_name;
        Ok(config)
    }
}

impl ClientFiles {
    fn load(&self, provider: &CryptoProvider) -> Result<CertifiedKey, String> {
        let unusable = |cause: &dyn Display| format!("the private key file {}: {cause}", self.key.display());
        let metadata = fs::metadata(&self.key).map_err(|error| unusable(&error))?;
        let forbidden_access = if metadata.uid() == 0 { 0o037 } else { 0o077 };
        if metadata.mode() & forbidden_access != 0 {
            return Err(unusable(&"others have access to it; give it the mode 0600, or 0640 if root owns it"));
        }

        let bytes = fs::read(&self.key).map_err(|error| unusable(&error))?;
        let key = PrivateKeyDer::from_pem_slice(&bytes).or_else(|_| PrivateKeyDer::try_from(bytes));
        let key = key.map_err(|_| unusable(&"it holds no key in PEM or DER, or the key is encrypted"))?;
        let key = provider.key_provider.load_private_key(key).map_err(|error| unusable(&error))?;

        let certified = CertifiedKey::new(read_certificates(&self.certificate)?, key);
        // Any other error means that rustls cannot parse the certificate, which the server may still accept.
        if certified.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
            return Err(unusable(&"it does not belong to the client certificate"));
        }
        Ok(certified)
    }
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(certificates) if certificates.is_empty() => Err(format!("{} holds no PEM certificate", path.display())),
        Ok(certificates) => Ok(certificates),
        Err(error) => Err(format!("cannot read the certificates in {}: {error}", path.display())),
    }
}
