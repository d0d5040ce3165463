//! Lists, reads and deletes conversations. A conversation has no row of its own: it is its first and its latest run.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Input, RunStatus, Runs, store};
use crate::{
    access::Caller,
    base::{Code, ConversationId, Error, Page, Paging, Result, RunId},
    settings::Scope,
};

const MAX_TITLE_CHARS: usize = 80;

/// A chain of runs that continue one another. `GET /v1/runs?conversation=` has its messages.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Conversation {
    /// The conversation's id.
    #[schema(value_type = String)]
    pub id: ConversationId,
    /// The start of the user's first message. It is null if that has no text.
    pub title: Option<String>,
    /// The end user that the conversation belongs to.
    pub user: Option<String>,
    /// The agent of the latest run.
    pub agent: Option<String>,
    /// The id of the latest run.
    #[schema(value_type = String)]
    pub latest_run: RunId,
    /// The status of the latest run.
    #[schema(value_type = String)]
    pub status: RunStatus,
    /// When the first run was requested.
    pub created_at: DateTime<Utc>,
    /// When the latest run was requested.
    pub last_activity_at: DateTime<Utc>,
}

/// Which conversations to list.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ConversationFilter {
    /// Only the conversations of this end user.
    pub user: Option<String>,
    /// Only conversations whose latest run has this agent.
    pub agent: Option<String>,
}

/// The first words of the input, on one line.
pub(super) fn title_of(input: &Input) -> Option<String> {
    let text = input.first_words()?;
    let mut characters = text.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars())).skip(1);
    let mut title: String = characters.by_ref().take(MAX_TITLE_CHARS).collect();
    if characters.next().is_some() {
        title.pop();
        title.push('…');
    }
    (!title.is_empty()).then_some(title)
}

impl Runs {
    /// Lists conversations, the one with the latest run first.
    ///
    /// # Errors
    /// The caller lacks the scope `run`.
    pub async fn list_conversations(
        &self,
        caller: &Caller,
        filter: &ConversationFilter,
        paging: &Paging,
    ) -> Result<Page<Conversation>> {
        caller.require(Scope::Run)?;
        let mut tx = self.db.begin_list(caller, &caller.memory()).await?;
        let latest_runs = store::latest_runs(&mut tx, caller, filter, paging).await?;
        let conversations = store::conversations(&mut tx, &latest_runs).await?;
        paging.page(conversations, |conversation| conversation.latest_run.to_string())
    }

    /// Returns one conversation.
    ///
    /// # Errors
    /// The caller lacks the scope `run`, or there is no such conversation.
    pub async fn get_conversation(&self, caller: &Caller, id: &ConversationId) -> Result<Conversation> {
        let latest = self.latest_run(caller, id).await?;
        let conversations = store::conversations(&mut self.db.begin(caller).await?, &[latest]).await?;
        conversations.into_iter().next().ok_or_else(|| Error::not_found("conversation", id))
    }

    /// Deletes a conversation's runs, the latest first. A deletion that breaks off can be repeated.
    ///
    /// # Errors
    /// The caller lacks the scope `run`, there is no such conversation, or one of its runs has not ended or is hidden
    /// from the caller.
    pub async fn delete_conversation(&self, caller: &Caller, id: &ConversationId) -> Result<()> {
        let mut latest = self.latest_run(caller, id).await?;
        self.ensure_deletable(caller, id).await?;
        loop {
            self.delete(caller, &latest).await?;
            latest = match self.latest_run(caller, id).await {
                Err(error) if error.code == Code::NotFound => return Ok(()),
                found => found?,
            };
        }
    }

    async fn ensure_deletable(&self, caller: &Caller, id: &ConversationId) -> Result<()> {
        let mut tx = self.db.begin(caller).await?;
        if store::has_hidden_run(&mut tx, id, store::required_tag(caller)).await? {
            return Err(Error::new(
                Code::Conflict,
                "the conversation has another caller's run; only that caller can delete it",
            ));
        }
        if store::has_unfinished_run(&mut tx, id).await? {
            return Err(Error::new(Code::Conflict, "a run of the conversation has not ended; cancel it first"));
        }
        Ok(())
    }

    async fn latest_run(&self, caller: &Caller, id: &ConversationId) -> Result<RunId> {
        caller.require(Scope::Run)?;
        store::latest_run(&mut self.db.begin(caller).await?, id, store::required_tag(caller)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_is_one_short_line() {
        let title = |text: &str| title_of(&Input::Text(text.into()));
        assert_eq!(title(" Where is\r\n my order? ").unwrap(), "Where is my order?");
        assert_eq!(title(&"é".repeat(81)).unwrap(), "é".repeat(79) + "…");
        assert_eq!(title(" \n"), None);
    }
}
