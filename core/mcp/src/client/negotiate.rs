//! The handshake, which finds out which era, revision and transport a server speaks.

use std::time::Duration;

use http::StatusCode;

use super::connection::{Connection, ConnectionGuard, RequestParts, client_info};
use crate::{
    Dialect, Endpoint, Error, ErrorKind, Options, RawJson, Revision, RpcError, ServerInfo, Transport, message,
    revision::Era, router::Purpose,
};

/// The timeout of the probe for the modern era. It is short because some legacy servers never answer an unknown method.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

type Connected = Result<(ConnectionGuard, ServerInfo), Error>;

/// Tries the legacy dialect that worked last time, then the endpoint's preferred transport, and then HTTP+SSE.
pub(crate) async fn connect(endpoint: &Endpoint, options: &Options) -> Connected {
    if let Some(Dialect { revision, transport }) = options.last_dialect.filter(|last| !last.revision.is_modern()) {
        match connect_legacy(endpoint, transport, revision, options).await {
            Err(error) if is_refusal(&error) => {}
            outcome => return outcome,
        }
    }

    let revision = options.revision.filter(|revision| !revision.is_modern());
    let offer = revision.unwrap_or(Revision::LAST_LEGACY);
    let transport = endpoint.first_transport();
    let connected = if revision.is_some() || matches!(transport, Transport::Sse | Transport::InProcess) {
        connect_legacy(endpoint, transport, offer, options).await
    } else {
        connect_either_era(endpoint, transport, options).await
    };
    match connected {
        Err(error) if endpoint.may_be_sse() && is_refusal(&error) && options.revision != Some(Revision::MODERN) => {
            // If HTTP+SSE fails too, report the first error, unless the second is about credentials or an unsupported
            // server.
            let more_informative = |second: Error| {
                let is_informative = matches!(second.kind(), ErrorKind::Unsupported(_) | ErrorKind::Credential(_));
                if is_informative || second.challenge().is_some() { second } else { error }
            };
            let connection = Connection::open(endpoint, Transport::Sse, options).await.map_err(more_informative)?;
            initialize(&connection, offer).await.map(|info| (connection, info))
        }
        outcome => outcome,
    }
}

/// Whether the server answered but rejected this era or transport, so that another is worth trying.
pub(super) fn is_refusal(error: &Error) -> bool {
    match error.kind() {
        ErrorKind::Status(status, _) => {
            let is_about_the_caller = [StatusCode::UNAUTHORIZED, StatusCode::TOO_MANY_REQUESTS].contains(status);
            status.is_client_error() && !is_about_the_caller
        }
        kind => matches!(kind, ErrorKind::Rpc(_) | ErrorKind::Protocol(_)),
    }
}

async fn connect_legacy(endpoint: &Endpoint, transport: Transport, offer: Revision, options: &Options) -> Connected {
    let connection = Connection::open(endpoint, transport, options).await?;
    initialize(&connection, offer).await.map(|info| (connection, info))
}

/// Probes for the modern era with `server/discover`, and falls back to `initialize`.
async fn connect_either_era(endpoint: &Endpoint, transport: Transport, options: &Options) -> Connected {
    let connection = Connection::open(endpoint, transport, options).await?;
    let is_pinned = options.revision.is_some();
    let probe_timeout = if is_pinned { options.connect_timeout } else { PROBE_TIMEOUT };
    let probe_error = match discover(&connection, probe_timeout).await {
        Ok(info) => return Ok((connection, info)),
        Err(error) => error,
    };
    let is_unreachable = matches!(probe_error.kind(), ErrorKind::Network(cause) if !cause.dispatched());
    if is_pinned || is_unreachable || matches!(probe_error.kind(), ErrorKind::Credential(_)) {
        return Err(probe_error);
    }

    let error = match initialize(&connection, Revision::LAST_LEGACY).await {
        Ok(info) => return Ok((connection, info)),
        Err(error) => error,
    };

    // A modern server may check no token for `initialize`, and then refuse it as unknown. The probe's challenge is the
    // real cause.
    if probe_error.challenge().is_some() && is_refusal(&error) {
        return Err(probe_error);
    }

    let was_only_slow = matches!(probe_error.kind(), ErrorKind::Timeout(_)) && error.rpc().is_some();
    if was_only_slow || error.has_code(RpcError::UNSUPPORTED_VERSION) {
        return match discover(&connection, options.connect_timeout).await {
            Ok(info) => Ok((connection, info)),
            Err(_) => Err(with_versions(error)),
        };
    }

    if transport == Transport::Stdio && matches!(error.kind(), ErrorKind::Closed(_)) {
        // Some servers exit on an unknown method, so start the process again and skip the probe.
        options.stderr.clear();
        return connect_legacy(endpoint, transport, Revision::LAST_LEGACY, options).await;
    }
    Err(error)
}

fn supported_versions(error: &Error) -> Option<Vec<String>> {
    error.rpc()?.as_json().get("data")?.field("supported")
}

/// Replaces an error that lists the server's supported revisions by one that names them.
fn with_versions(error: Error) -> Error {
    supported_versions(&error).map_or(error, |versions| no_common_revision(&versions))
}

fn no_common_revision(versions: &[String]) -> Error {
    let versions = crate::error::excerpt(&versions.join(", "));
    ErrorKind::Unsupported(format!("the server speaks only these MCP revisions: {versions}")).not_sent()
}

async fn discover(connection: &Connection, timeout: Duration) -> Result<ServerInfo, Error> {
    let has_ours = |versions: &[String]| versions.iter().any(|version| version == Revision::MODERN.as_str());
    let request = RequestParts::new("server/discover", []);
    let result = match connection.request_once(&request, Era::Modern, Purpose::EraProbe, timeout).await {
        // Behind a load balancer, the instance that refuses can name a revision that the others speak.
        Err(error) if supported_versions(&error).is_some_and(|versions| has_ours(&versions)) => {
            connection.request_once(&request, Era::Modern, Purpose::EraProbe, timeout).await
        }
        first => first,
    };
    let result = result.map_err(with_versions)?;
    let versions: Vec<String> = result.field("supportedVersions").unwrap_or_default();
    if !has_ours(&versions) {
        return Err(no_common_revision(&versions));
    }
    Ok(server_info(&result, Revision::MODERN, connection))
}

/// Builds the `initialize` request.
pub(super) fn initialize_request(offer: Revision, options: &Options) -> RequestParts<'static> {
    let extensions =
        (!options.extensions.is_empty()).then(|| ("extensions", options.extensions.iter().cloned().collect()));
    let params = [
        ("protocolVersion", RawJson::of(offer.as_str())),
        ("capabilities", options.capabilities().chain(extensions).collect()),
        ("clientInfo", client_info()),
    ];
    RequestParts::new("initialize", params)
}

async fn initialize(connection: &Connection, offer: Revision) -> Result<ServerInfo, Error> {
    let options = &connection.router.options;
    let result = connection
        .request_once(&initialize_request(offer, options), Era::Legacy, Purpose::Handshake, options.connect_timeout)
        .await?;
    let version: String = result.field("protocolVersion").ok_or_else(|| {
        ErrorKind::Protocol("the answer to `initialize` has no protocolVersion, so this is not an MCP server".into())
            .maybe_sent()
    })?;

    // A server that echoes a modern revision here is still speaking the legacy protocol.
    let revision = version.parse::<Revision>().map_err(|_| no_common_revision(&[version]))?.min(Revision::LAST_LEGACY);
    connection.transport.set_revision(revision);
    connection.send_one_way(message::notification("notifications/initialized", None)).await?;
    Ok(server_info(&result, revision, connection))
}

/// Reads the result of `initialize` or `server/discover`.
fn server_info(result: &RawJson, revision: Revision, connection: &Connection) -> ServerInfo {
    let result = &connection.router.options.masked(result.clone());
    let in_meta = || result.get("_meta")?.get("io.modelcontextprotocol/serverInfo");
    ServerInfo {
        dialect: Dialect { revision, transport: connection.transport.kind() },
        identity: result.get("serverInfo").or_else(in_meta),
        capabilities: result.get("capabilities").unwrap_or(RawJson::empty_object()),
        instructions: result.get("instructions").and_then(|text| text.read_lossy()),
    }
}
