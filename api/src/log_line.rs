//! The line that the log has for each request.

/// What the log says about a request that has been answered, or whose client has left.
#[derive(Debug)]
#[non_exhaustive]
pub struct RequestLine<'a> {
    /// As in `X-Request-Id`.
    pub request_id: &'a str,
    /// The HTTP method.
    pub method: &'a str,
    /// The path, without the query and without any end user's id.
    pub path: &'a str,
    /// The response's status, or 499 if the client has left.
    pub status: u16,
    /// The caller's tenant, if the request has been authenticated.
    pub tenant: Option<&'a str>,
    /// The microseconds until the response's head was ready.
    pub duration_us: u64,
    /// How many lines about requests that are not authenticated have been left out since the last one.
    pub skipped: Option<u64>,
}

pub(crate) fn log_with_tracing(line: &RequestLine<'_>) {
    let RequestLine { request_id, method, path, status, tenant, duration_us, skipped } = *line;
    tracing::info!(request_id, method, path, status, tenant, duration_us, skipped, "request");
}
