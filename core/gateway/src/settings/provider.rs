//! A provider's settings: how they are checked, shown and turned into a client.

use std::{collections::BTreeMap, time::Duration};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use url::Url;
use utoipa::ToSchema;

use super::{Definition, ModelFacts, Requester, Stored, model};
use crate::{
    base::{
        Error, Patterns, Result, Secret, Versioned,
        document::{check_range, http_url},
        headers,
    },
    masking::path_keys,
};

/// A service that runs models. Read-only fields are ignored in a request, so the response to a GET can be sent back in
/// a PUT.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Provider {
    /// The provider's name, which comes before the `/` in a run's `model`.
    #[serde(default)]
    #[schema(read_only)]
    pub name: String,
    /// The API that the provider speaks.
    pub kind: ProviderKind,
    /// The base URL, as the vendor's own SDK takes it, such as `https://api.openai.com/v1`. By default it is the
    /// vendor's. Its query is a secret, and so is a generated key in its path.
    pub base_url: Option<String>,
    /// The API key. If a request leaves it out, the stored key is kept, but it is not used while `base_url` has a
    /// different origin from the one that the key was stored for. An empty string removes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<String>)]
    pub api_key: Option<Secret>,
    /// Headers for every request, such as Azure's `api-key`. They are secret. If a request leaves them out, the same
    /// rules apply as for `api_key`. `{}` removes them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<HashMap<String, String>>, example = json!({"api-key": "…"}))]
    pub headers: Option<BTreeMap<String, Secret>>,
    /// How many seconds the provider may be silent, before or during a turn. After that, the attempt is abandoned. The
    /// maximum is 3,600, and the default is 300.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = 300)]
    pub timeout_seconds: Option<u32>,
    /// The maximum number of tools that the provider accepts in one request. The default is 1,000 for `anthropic`, and
    /// otherwise OpenAI's limit of 128.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tools: Option<u32>,
    /// Facts about the provider's models, by their names at the provider. `*` in a name stands for any text, and the
    /// most specific name counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = json!({"gpt-6*": {"context_tokens": 400_000, "price": {"input": 1.25, "output": 10}}}))]
    pub models: Option<BTreeMap<String, ModelFacts>>,
    /// For a shared provider: the tenants that get it. By default all do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenants: Option<Patterns>,
    /// The names of the secrets that are stored: `api_key`, `base_url.path`, `base_url.query` and `headers.NAME`.
    #[serde(default)]
    #[schema(read_only)]
    pub secrets: Vec<String>,
    /// Whether the operator has defined the provider for all tenants. Tenants cannot see the URL of a shared provider.
    #[serde(default)]
    #[schema(read_only)]
    pub shared: bool,
    /// When the provider was created.
    #[schema(read_only)]
    pub created_at: Option<DateTime<Utc>>,
    /// When the provider was last changed.
    #[schema(read_only)]
    pub updated_at: Option<DateTime<Utc>>,
}

/// An API that a provider speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub enum ProviderKind {
    /// OpenAI's Chat Completions, which vLLM, Ollama, llama.cpp, Gemini, DeepSeek and Mistral speak too.
    #[serde(rename = "openai_chat")]
    OpenAiChat,
    /// OpenAI's Responses API, which its reasoning models need in order to call tools.
    #[serde(rename = "openai_responses")]
    OpenAiResponses,
    /// Anthropic's Messages API.
    #[serde(rename = "anthropic")]
    Anthropic,
}

impl ProviderKind {
    pub(crate) fn adapter(self) -> toolway_llm::Kind {
        match self {
            Self::OpenAiChat => toolway_llm::Kind::OpenAiChat,
            Self::OpenAiResponses => toolway_llm::Kind::OpenAiResponses,
            Self::Anthropic => toolway_llm::Kind::Anthropic,
        }
    }

    fn default_base_url(self) -> &'static str {
        match self {
            Self::OpenAiChat | Self::OpenAiResponses => "https://api.openai.com/v1",
            Self::Anthropic => "https://api.anthropic.com",
        }
    }
}

impl Definition for Provider {
    const KIND: &'static str = "provider";

    fn binds(&self, tenant: &str) -> bool {
        self.tenants.as_ref().is_none_or(|tenants| tenants.allows_tenant(tenant))
    }

    fn keeps_credentials_of(&self, old: &Self) -> bool {
        self.url().is_ok_and(|url| old.url().is_ok_and(|old| old.origin() == url.origin()))
    }

    fn with_secrets_of(mut self, old: &Self) -> Self {
        if !self.keeps_credentials_of(old) {
            return self;
        }
        let (Ok(mut url), Ok(old_url)) = (self.url(), old.url()) else { return self };
        path_keys::inherit(&mut url, &old_url);

        self.base_url = Some(url.into());
        self.api_key = self.api_key.or_else(|| old.api_key.clone());
        self.headers = self.headers.or_else(|| old.headers.clone());
        self
    }
}

impl Versioned for Provider {
    fn updated_at(&self) -> Option<DateTime<Utc>> {
        self.updated_at
    }
}

impl Provider {
    fn url(&self) -> Result<Url> {
        http_url("base_url", self.base_url.as_deref().unwrap_or(self.kind.default_base_url()))
    }

    pub(crate) fn max_tools(&self) -> usize {
        let default = if self.kind == ProviderKind::Anthropic { 1000 } else { 128 };
        self.max_tools.unwrap_or(default) as usize
    }

    /// What is known about a model, by the provider's name for it.
    pub(crate) fn facts_of(&self, model: &str) -> ModelFacts {
        self.models.as_ref().map(|models| model::facts_of(models, model)).unwrap_or_default()
    }

    /// The name that traces give the vendor whose API this provider speaks.
    pub(crate) fn vendor(&self) -> &'static str {
        match self.kind {
            ProviderKind::OpenAiChat | ProviderKind::OpenAiResponses => "openai",
            ProviderKind::Anthropic => "anthropic",
        }
    }

    /// A client for the provider's API. `http` is the client of the tenant that uses the provider.
    pub(crate) fn client(&self, http: &toolway_egress::Client) -> Result<toolway_llm::Provider> {
        let key = self.api_key.as_ref().map(|key| key.expose().to_owned()).unwrap_or_default();
        let url = self.url()?;
        let keys_in_path = path_keys::keys(&url).map(str::to_owned).collect();
        let client = toolway_llm::Provider::new(self.kind.adapter(), http.clone(), url, key)
            .with_secrets(keys_in_path)
            .with_headers(headers::parse("headers", self.headers.as_ref())?);
        Ok(match self.timeout_seconds {
            Some(seconds) => client.with_timeout(Duration::from_secs(seconds.into())),
            None => client,
        })
    }

    /// Checks the settings. Returns them in a normal form, so that settings which mean the same compare equal.
    pub(crate) fn checked(self, requester: Requester) -> Result<Self> {
        requester.check_tenants(self.tenants.as_ref())?;
        check_range("timeout_seconds", self.timeout_seconds, 1..=3600)?;
        headers::parse("headers", self.headers.as_ref())?;
        check_range("max_tools", self.max_tools, 2..=10_000)?;
        self.models.as_ref().map_or(Ok(()), model::check)?;

        let url = path_keys::checked("base_url", self.url()?)?;

        let key = self.api_key.as_ref().map(|key| key.expose().trim().to_owned()).filter(|key| !key.is_empty());
        if key.as_ref().is_some_and(|key| !key.chars().all(|it| it.is_ascii_graphic())) {
            return Err(Error::invalid("`api_key` may hold only visible ASCII: no line break or space"));
        }

        Ok(Self {
            name: String::new(),
            base_url: Some(url.into()),
            api_key: key.map(Secret::from),
            headers: self.headers.filter(|headers| !headers.is_empty()),
            secrets: Vec::new(),
            shared: false,
            created_at: None,
            updated_at: None,
            ..self
        })
    }

    fn secret_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        if self.api_key.is_some() {
            names.push("api_key".to_owned());
        }
        if let Ok(url) = self.url() {
            if path_keys::has_any(&url) {
                names.push("base_url.path".to_owned());
            }
            if url.query().is_some() {
                names.push("base_url.query".to_owned());
            }
        }
        names.extend(self.headers.iter().flatten().map(|(name, _)| format!("headers.{name}")));
        names
    }
}

impl Stored<Provider> {
    /// The provider as the API shows it to `requester`, without its secrets.
    pub(crate) fn shown<'a>(&self, requester: impl Into<Requester<'a>>) -> Provider {
        let is_owner = self.shows_destination_to(requester.into());
        let url = if is_owner { self.settings.url().ok() } else { None };
        Provider {
            name: self.name.to_string(),
            base_url: url.map(path_keys::shown_url),
            tenants: if is_owner { self.settings.tenants.clone() } else { None },
            models: self.settings.models.clone(),
            shared: self.is_shared,
            api_key: None,
            headers: None,
            secrets: self.settings.secret_names(),
            created_at: Some(self.created_at),
            updated_at: Some(self.updated_at),
            ..self.settings
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn provider(base_url: &str, api_key: Option<&str>) -> Provider {
        serde_json::from_value(json!({"kind": "openai_chat", "base_url": base_url, "api_key": api_key})).unwrap()
    }

    #[test]
    fn the_key_is_inherited_only_within_its_origin() {
        let old = provider("https://example.com/v1", Some("key"));
        assert_eq!(provider("https://example.com/v2", None).with_secrets_of(&old).api_key, old.api_key);
        assert_eq!(provider("https://example.org/v1", None).with_secrets_of(&old).api_key, None);
    }

    #[test]
    fn a_tenant_cannot_see_the_url_of_a_shared_provider() {
        let own = Stored::for_test("llm", provider("https://example.com/v1", None));
        assert_eq!(own.shown(Requester::TENANT).base_url.as_deref(), Some("https://example.com/v1"));
        assert_eq!(Stored { is_shared: true, ..own }.shown(Requester::TENANT).base_url, None);
    }
}
