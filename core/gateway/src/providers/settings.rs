//! A provider's settings: how they are checked, shown and turned into a client.

use std::{collections::BTreeMap, time::Duration};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Error, Result, Secret, Versioned,
    access::Caller,
    document::{check_range, http_url},
    headers,
    servers::path_keys,
    tenants::definitions::{Definition, Stored},
};

/// Where models are asked. Read-only fields are ignored in a request, so what GET gives can be PUT back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Provider {
    /// Its name, which comes before the `/` in a run's `model`.
    #[serde(default)]
    #[schema(read_only)]
    pub name: String,
    /// The API that it speaks.
    pub kind: ProviderKind,
    /// What the vendor's own SDK takes, such as `https://api.openai.com/v1`. By default the vendor's. Its query is a
    /// secret, and so is a generated key in its path.
    pub base_url: Option<String>,
    /// The key. If it is left out it stays, and is set aside while `base_url` has another origin; an empty one removes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<String>)]
    pub api_key: Option<Secret>,
    /// Headers for every request, such as Azure's `api-key`. They are secret, and stay or are set aside as `api_key`
    /// is. `{}` removes them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<HashMap<String, String>>, example = json!({"api-key": "…"}))]
    pub headers: Option<BTreeMap<String, Secret>>,
    /// How long it may be silent, before or within a turn, until that try is given up: up to 3,600, and 300 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = 300)]
    pub timeout_seconds: Option<u32>,
    /// The most tools that it takes in one request: by default OpenAI's 128, and 1,000 for `anthropic`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tools: Option<u32>,
    /// The secrets that are stored: `api_key`, `base_url.path`, `base_url.query` and `headers.NAME`.
    #[serde(default)]
    #[schema(read_only)]
    pub secrets: Vec<String>,
    /// Whether the operator has defined it for all tenants. They are not shown where it is.
    #[serde(default)]
    #[schema(read_only)]
    pub shared: bool,
    /// When it was made.
    #[schema(read_only)]
    pub created_at: Option<DateTime<Utc>>,
    /// When it was last changed.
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
    /// The adapter, and the vendor's base URL.
    fn details(self) -> (toolway_llm::Kind, &'static str) {
        match self {
            Self::OpenAiChat => (toolway_llm::Kind::OpenAiChat, "https://api.openai.com/v1"),
            Self::OpenAiResponses => (toolway_llm::Kind::OpenAiResponses, "https://api.openai.com/v1"),
            Self::Anthropic => (toolway_llm::Kind::Anthropic, "https://api.anthropic.com"),
        }
    }
}

impl Definition for Provider {
    const KIND: &'static str = "provider";

    fn keeps_credentials_of(&self, old: &Self) -> bool {
        self.url().is_ok_and(|url| old.url().is_ok_and(|old| old.origin() == url.origin()))
    }

    fn inheriting(mut self, old: &Self) -> Self {
        if let (true, Ok(mut url), Ok(old_url)) = (self.keeps_credentials_of(old), self.url(), old.url()) {
            if url.query().is_none() {
                url.set_query(old_url.query());
            }
            path_keys::restore(&mut url, &old_url);
            self.base_url = Some(url.into());
            self.api_key = self.api_key.or_else(|| old.api_key.clone());
            self.headers = self.headers.or_else(|| old.headers.clone());
        }
        self
    }
}

impl Versioned for Provider {
    fn updated_at(&self) -> Option<DateTime<Utc>> {
        self.updated_at
    }
}

impl Provider {
    fn url(&self) -> Result<url::Url> {
        http_url("base_url", self.base_url.as_deref().unwrap_or(self.kind.details().1))
    }

    pub(crate) fn max_tools(&self) -> usize {
        self.max_tools.unwrap_or(if self.kind == ProviderKind::Anthropic { 1000 } else { 128 }) as usize
    }

    pub(crate) fn client(&self, caller: &Caller) -> Result<toolway_llm::Provider> {
        let key = self.api_key.as_ref().map(|key| key.expose().to_owned()).unwrap_or_default();
        let url = self.url()?;
        let keys_in_path = path_keys::keys(&url).map(str::to_owned).collect();
        let provider = toolway_llm::Provider::new(self.kind.details().0, caller.tenant.http.clone(), url, key);
        let provider =
            provider.with_secrets(keys_in_path).with_headers(headers::parse("headers", self.headers.as_ref())?);
        Ok(match self.timeout_seconds {
            Some(seconds) => provider.with_timeout(Duration::from_secs(seconds.into())),
            None => provider,
        })
    }

    pub(super) fn checked(self) -> Result<Self> {
        check_range("timeout_seconds", self.timeout_seconds, 1..=3600)?;
        headers::parse("headers", self.headers.as_ref())?;
        check_range("max_tools", self.max_tools, 2..=10_000)?;
        let (mut url, key) = (self.url()?, self.api_key);
        path_keys::check_whole("base_url", &url)?;
        if url.query() == Some("") {
            url.set_query(None);
        }
        let key = key.map(|key| key.expose().trim().to_owned()).filter(|key| !key.is_empty());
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
}

impl Stored<Provider> {
    pub(super) fn shown(&self, caller: &Caller) -> Provider {
        let url = self.settings.url().ok();
        let secrets = [
            ("api_key", self.settings.api_key.is_some()),
            ("base_url.path", url.as_ref().is_some_and(path_keys::has_any)),
            ("base_url.query", url.as_ref().is_some_and(|url| url.query().is_some())),
        ];
        let secrets = secrets.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.to_owned());
        let headers = self.settings.headers.iter().flatten().map(|(name, _)| format!("headers.{name}"));
        Provider {
            name: self.name.to_string(),
            base_url: url.filter(|_| !self.is_shared || caller.tenant.id.is_shared()).map(path_keys::shown_url),
            shared: self.is_shared,
            api_key: None,
            headers: None,
            secrets: secrets.chain(headers).collect(),
            created_at: Some(self.created_at),
            updated_at: Some(self.updated_at),
            ..self.settings
        }
    }
}
