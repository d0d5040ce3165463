//! `?tools=search`, which lists the two [`meta_tools`] in place of the servers' own.

use serde_json::json;
use toolway_mcp::{List, RawJson};

use super::{errors::with_meta, handler::RequestContext};
use crate::{
    access::Use,
    base::Result,
    catalog::{
        Gathered, Tool,
        meta_tools::{self, MetaTool, SEARCH_TOOLS},
    },
};

impl RequestContext {
    /// This asks no server, so it is quick however many there are.
    pub(super) fn list_meta_tools(&self) -> RawJson {
        let permits = self.caller.permits(Use::SomeTools);
        let servers = match &self.server {
            Some(server) => vec![server.as_str()],
            None => permits.iter().map(|permit| permit.server().name.as_str()).collect(),
        };
        let definition = |MetaTool { name, description, input_schema }| {
            let annotations = json!({"readOnlyHint": name == SEARCH_TOOLS});
            RawJson::of(
                &json!({"name": name, "description": description, "inputSchema": input_schema, "annotations": annotations}),
            )
        };
        List::Tools.result(meta_tools::definitions(&servers, None).map(definition))
    }

    pub(super) async fn search_tools(&self, arguments: &RawJson) -> Result<RawJson> {
        let query = meta_tools::query_of(arguments)?;
        let catalogs = &self.serving.catalogs;
        let Gathered { mut items, errors } = catalogs.permitted_tools(&self.caller, self.server.as_deref()).await?;
        items.retain(Tool::is_for_models);
        let found = catalogs.rank(items, &query).await?;

        let show = |tool: &Tool| {
            let name = RawJson::of(if self.server.is_some() { &tool.name } else { &tool.alias });
            let [description, input_schema, annotations] =
                tool.definition.get_all(["description", "inputSchema", "annotations"]);
            let members = [
                ("name", Some(name)),
                ("description", description),
                ("input_schema", input_schema),
                ("annotations", annotations),
            ];
            members.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
        };
        let mut answer = meta_tools::answer(found.iter().map(show), &errors);

        // In a run, the caller's own interface shows these links. Here only the model can pass them on.
        let logins =
            errors.iter().filter_map(|error| Some((&error.server, RawJson::of(error.authorization_url.as_ref()?))));
        let logins: Vec<_> = logins.collect();
        if !logins.is_empty() {
            answer = answer.with("sign_in_at", Some(logins.into_iter().collect()));
        }

        let content = RawJson::of(&json!([{"type": "text", "text": answer.as_str()}]));
        let result = [("content", content), ("structuredContent", answer)].into_iter().collect();
        Ok(if errors.is_empty() { result } else { with_meta(&result, "toolway/errors", RawJson::of(&errors)) })
    }
}
