//! The first half of admission: finds the tool, fixes the arguments that toolsets fix, and validates the result.

use std::sync::Arc;

use tokio::time::Instant;
use toolway_mcp::{Arguments, RpcError};

use super::{ProposedCall, Stage};
use crate::{
    access::Permit,
    base::{Age, Code, Error, Result},
    calls::Calls,
    catalog::{self, KnownTool, Schemas},
    limits::CallSlot,
    sessions::SessionGuard,
    store::idempotency,
};

/// A call that its server could take.
pub(in crate::calls) struct Checked {
    pub(super) permit: Permit,
    pub(super) call: ProposedCall,
    /// The arguments as they would be sent.
    pub(super) arguments: Arguments,
    pub(super) session: SessionGuard,
    pub(super) tool: Arc<KnownTool>,
    pub(super) slot: Option<CallSlot>,
}

impl Calls {
    /// Checks with the cached definition of the tool, however old it is. If the arguments do not fit, the schema may be
    /// what is out of date, so it checks once more with a definition that has not expired.
    pub(in crate::calls) async fn check(
        &self,
        permit: Permit,
        session: SessionGuard,
        call: ProposedCall,
    ) -> Result<Checked> {
        let slot = self.limiter.acquire_call_slot(permit.caller()).await?;

        let (tool, arguments) = {
            let (permit, session, call) = (&permit, &session, &call);
            let with_definition = |age| async move {
                let tool = self.catalogs.find_tool(permit, session, permit.own_name(&call.tool), age).await?;
                let arguments = arguments_to_send(&self.catalogs.schemas, permit, &tool, call).await?;
                Ok::<_, Error>((tool, arguments))
            };
            // A server need not say that it has changed a tool, so a pin is not checked against an expired list.
            let pins = &permit.caller().tenant.pins;
            let is_pinned = permit.hops().iter().any(|hop| pins.has(&hop.toolset.name));
            match with_definition(if is_pinned { Age::Unexpired } else { Age::Any }).await {
                Err(error) if error.code == Code::InvalidArguments => Box::pin(with_definition(Age::Unexpired)).await,
                // The node that first admitted the call may have had a newer description than this one.
                Err(error) if error.code == Code::Conflict && call.operation_digest.is_some() => {
                    Box::pin(with_definition(Age::FetchedAfter(Instant::now()))).await
                }
                checked => checked,
            }?
        };
        Ok(Checked { permit, call, arguments, session, tool, slot })
    }
}

/// The checks of a call against its tool's definition, in the order in which they apply.
pub(super) async fn arguments_to_send(
    schemas: &Schemas,
    permit: &Permit,
    tool: &KnownTool,
    call: &ProposedCall,
) -> Result<Arguments> {
    let definition = tool.tool.definition();
    if call.checks.from_model && !tool.is_for_models() {
        return Err(Error::not_found("tool", &call.tool));
    }
    catalog::ensure_toolsets_pins_allow(permit, &call.tool, definition)?;
    if let Some((admitted, operation)) = call.operation_digest.as_deref().zip(tool.operation.as_ref())
        && admitted != &**operation.digest()
    {
        let detail = "the description has changed after this call was made, and now the tool stands for another \
                      request; make the call again";
        return Err(Error::new(Code::Conflict, detail));
    }

    let arguments = fixed_and_valid(schemas, permit, tool, &call.arguments).await?;
    if let Some(mirrored) = &call.checks.mirrored {
        mirrored.verify(&catalog::offered_definition(permit, definition), &call.arguments).map_err(header_mismatch)?;
    }

    if call.stage != Stage::Admitted {
        return Ok(arguments);
    }
    if !idempotency::is_same(arguments.as_json(), call.arguments.as_json()) {
        let detail =
            "the toolset or the caller's attributes have changed, which gives this call other arguments; make it again";
        return Err(Error::new(Code::Conflict, detail));
    }
    Ok(call.arguments.clone())
}

pub(super) async fn fixed_and_valid(
    schemas: &Schemas,
    permit: &Permit,
    tool: &KnownTool,
    arguments: &Arguments,
) -> Result<Arguments> {
    let arguments = match permit.hops() {
        [] => arguments.clone(),
        _ => catalog::fix_arguments(permit, tool.declared_arguments(), arguments)?,
    };
    if permit.server().settings.validate_arguments != Some(false) {
        let violations = schemas.violations(tool, &arguments).await;
        if !violations.is_empty() {
            let is_hidden = |name: &&str| catalog::is_hidden_argument(permit, name);
            let advice = match violations.iter().filter_map(|it| it.pointer.split('/').nth(1)).find(is_hidden) {
                Some(name) => format!(". The toolset sets `{name:.100}`, so mend its entry or the caller's attribute"),
                None if permit.hops().is_empty() => {
                    ". If the schema is wrong, set the server's `validate_arguments` to false".to_owned()
                }
                None => String::new(),
            };
            return Err(
                Error::from_violations("the arguments do not fit the tool's schema", violations).append(&advice)
            );
        }
    }
    if let Some(Err(violation)) = tool.operation.as_ref().map(|operation| operation.check(&arguments)) {
        return Err(Error::from_violations("no request can be made of the arguments", vec![violation]));
    }
    Ok(arguments)
}

/// The MCP endpoint passes the JSON-RPC error in `upstream` on to its client unchanged.
fn header_mismatch(mismatch: RpcError) -> Error {
    Error::invalid(mismatch.message()).with_upstream(Some(mismatch.as_json().clone()))
}
