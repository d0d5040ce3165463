//! Passes the answer to an action back to the server that asked the question.

use std::sync::Arc;

use toolway_mcp::Question;

use super::store;
use crate::{
    actions::{self, ActionStatus, QuestionState},
    base::{ActionId, Result},
    calls::{Calls, record::CallRecord, updates::Subscription},
};

impl Calls {
    /// Waits until the action is settled, on any node. Dropping the question without an answer declines it.
    pub(in crate::calls) async fn relay_answer(
        self: Arc<Self>,
        call: CallRecord,
        action: ActionId,
        mut question: Question,
        mut updates: Subscription,
    ) {
        updates.poll_row();
        loop {
            let state = async {
                actions::question_state(&mut self.db.begin_step(&call.tenant, call.user_column()).await?, &action).await
            };
            match state.await {
                Ok(QuestionState::Answered(response)) => return question.answer(response),
                Ok(QuestionState::Declined) => return,
                Ok(QuestionState::Open) => {}
                // The next poll makes it look again.
                Err(_) => updates.known_state = None,
            }

            tokio::select! {
                () = updates.until_changed() => {}
                () = question.withdrawn() => {
                    // If this fails, the end of the call cancels the action.
                    let _ = self.withdraw_question(&call, &action).await;
                    return;
                }
            }
        }
    }

    async fn withdraw_question(&self, call: &CallRecord, action: &ActionId) -> Result<()> {
        let mut tx = self.db.begin_step(&call.tenant, call.user_column()).await?;
        let lease = store::lock(&mut tx, &call.id).await?;
        if actions::settle(&mut tx, action, ActionStatus::Cancelled, None).await? {
            let change = self.resume(&mut tx, &call.id, lease.as_ref()).await?;
            self.commit_change(tx, change).await?;
        }
        Ok(())
    }
}
