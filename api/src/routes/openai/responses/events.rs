//! Converts a run's pieces into the events of a streamed response. All of its text is one message item.

use serde_json::{Value, json};
use toolway_gateway::{
    Code, Failure,
    runs::{Completion, FunctionCall, MessageText, Run},
};

use super::response::{self, call_item, message_item, refusal_part, text_part};
use crate::{
    context,
    routes::openai::{
        answer::has_schema,
        error::error_json,
        stream::{Encoder, Piece},
    },
};

pub(super) struct EventWriter {
    message_id: String,
    request_id: String,
    /// The response so far, without its items.
    response: Value,
    /// The items that are done.
    items: Vec<Value>,
    /// The text of the message that is being written.
    open_text: Option<String>,
    next_number: u64,
    /// The events that have not been returned yet.
    unsent: Vec<String>,
}

impl EventWriter {
    pub(super) fn new(run: &Run) -> Self {
        let response = response::in_progress(run);
        let mut writer = Self {
            message_id: run.id.message_id(if has_schema(run) { MessageText::Output } else { MessageText::AllTurns }),
            request_id: context::request_id(),
            response: response.clone(),
            items: Vec::new(),
            open_text: None,
            next_number: 0,
            unsent: Vec::new(),
        };
        writer.write("response.created", json!({"response": response}));
        writer.write("response.in_progress", json!({"response": response}));
        writer
    }

    fn write(&mut self, kind: &str, mut event: Value) {
        event["type"] = kind.into();
        event["sequence_number"] = self.next_number.into();
        self.next_number += 1;
        self.unsent.push(format!("event: {kind}\ndata: {event}\n\n"));
    }

    /// Writes an event about the item that is being written.
    fn write_of_item(&mut self, kind: &str, mut event: Value) {
        event["output_index"] = self.items.len().into();
        self.write(kind, event);
    }

    fn write_of_text(&mut self, kind: &str, mut event: Value) {
        event["item_id"] = self.message_id.as_str().into();
        event["content_index"] = 0.into();
        self.write_of_item(kind, event);
    }

    /// `growing` is the member that later events fill in.
    fn begin_item(&mut self, mut item: Value, growing: &str, empty: Value) {
        item["status"] = "in_progress".into();
        item[growing] = empty;
        self.write_of_item("response.output_item.added", json!({"item": item}));
    }

    fn end_item(&mut self, item: Value) {
        self.write_of_item("response.output_item.done", json!({"item": item}));
        self.items.push(item);
    }

    fn begin_message(&mut self, empty_part: Value) {
        self.begin_item(message_item(&self.message_id, &[]), "content", json!([]));
        self.write_of_text("response.content_part.added", json!({"part": empty_part}));
    }

    fn end_message(&mut self, part: Value) {
        self.write_of_text("response.content_part.done", json!({"part": part}));
        self.end_item(message_item(&self.message_id, &[part]));
    }

    fn add_text(&mut self, piece: &str) {
        if self.open_text.is_none() {
            self.begin_message(text_part(""));
        }
        self.open_text.get_or_insert_default().push_str(piece);
        self.write_of_text("response.output_text.delta", json!({"delta": piece, "logprobs": []}));
    }

    fn end_text(&mut self) {
        let Some(text) = self.open_text.take() else { return };
        self.write_of_text("response.output_text.done", json!({"text": text, "logprobs": []}));
        self.end_message(text_part(&text));
    }

    fn add_refusal(&mut self, text: &str) {
        self.begin_message(refusal_part(""));
        self.write_of_text("response.refusal.delta", json!({"delta": text}));
        self.write_of_text("response.refusal.done", json!({"refusal": text}));
        self.end_message(refusal_part(text));
    }

    fn add_call(&mut self, call: &FunctionCall) {
        let item = call_item(call);
        self.begin_item(item.clone(), "arguments", "".into());
        let delta = json!({"item_id": item["id"], "delta": call.arguments});
        self.write_of_item("response.function_call_arguments.delta", delta);
        let done = json!({"item_id": item["id"], "name": call.name, "arguments": call.arguments});
        self.write_of_item("response.function_call_arguments.done", done);
        self.end_item(item);
    }

    fn complete(&mut self, completion: &Completion) {
        self.end_text();
        for call in &completion.function_calls {
            self.add_call(call);
        }
        response::complete(&mut self.response, completion);
        self.end();
    }

    /// The clients raise an exception for an event that has the member `error`.
    fn fail(&mut self, failure: Failure) {
        self.end_text();
        let is_waiting = failure.code == Code::ActionRequired;
        response::fail(&mut self.response, &failure);

        let message = failure.detail.clone();
        let mut event: Value = error_json(failure, self.request_id.clone()).read().unwrap_or_default();
        event["message"] = message.into();
        self.write("error", event);
        // A run that waits has not failed, and can be read once its actions are answered.
        if !is_waiting {
            self.end();
        }
    }

    /// Writes the last event, which is named after the response's status.
    fn end(&mut self) {
        let mut response = self.response.take();
        response["output"] = std::mem::take(&mut self.items).into();
        let kind = format!("response.{}", response["status"].as_str().unwrap_or_default());
        self.write(&kind, json!({"response": response}));
    }
}

impl Encoder for EventWriter {
    fn encode(&mut self, piece: Piece) -> Vec<String> {
        match piece {
            Piece::Started | Piece::Reasoning(_) => {}
            Piece::Text(text) => self.add_text(&text),
            Piece::Refusal(text) => self.add_refusal(&text),
            Piece::Completed(completion) => self.complete(&completion),
            Piece::Failed(failure) => self.fail(*failure),
        }
        std::mem::take(&mut self.unsent)
    }

    fn kept_bytes(&self) -> usize {
        self.open_text.as_ref().map_or(0, String::len)
    }
}
