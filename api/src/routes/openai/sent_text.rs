//! Decides which of the model's text a client still has to get.
//!
//! Text that has been sent cannot be taken back. If a turn is retried and its text starts with what was already sent,
//! only the rest is sent. Otherwise the text starts a new paragraph, as does that of each later turn.

#[derive(Default)]
pub(super) struct SentText {
    /// The client's last paragraph, if it belongs to the current turn.
    paragraph: String,
    /// How many bytes the current attempt at the turn has written. They are the start of `paragraph`.
    written: usize,
    /// Whether an attempt at the current turn has been discarded.
    is_retry: bool,
    /// Whether any turn has sent text.
    has_sent: bool,
}

impl SentText {
    pub(super) fn begin_turn(&mut self) {
        *self = Self { has_sent: self.has_sent, ..Self::default() };
    }

    pub(super) fn discard_attempt(&mut self) {
        self.written = 0;
        self.is_retry = true;
    }

    /// Takes the next piece of the attempt's text, and returns what to send for it.
    pub(super) fn append(&mut self, piece: &str) -> Option<String> {
        let start = self.written;
        self.written += piece.len();
        let sent_before = &self.paragraph[start..];
        if sent_before.starts_with(piece) {
            return None;
        }

        let follows_earlier_turn = self.paragraph.is_empty() && self.has_sent;
        let text = match piece.strip_prefix(sent_before) {
            Some(rest) if !follows_earlier_turn => rest.to_owned(),
            _ => format!("\n\n{}{piece}", &self.paragraph[..start]),
        };
        self.paragraph.replace_range(start.., piece);
        self.has_sent = true;
        Some(text)
    }

    /// Takes all of the attempt's text so far, and returns what to send for it.
    pub(super) fn replace(&mut self, whole: &str) -> Option<String> {
        self.written = 0;
        self.append(whole)
    }

    /// Takes the finished turn's text, and returns what to send for it. If a discarded attempt went on beyond that text,
    /// the client's last paragraph is not the turn, so the turn is sent again.
    pub(super) fn complete(&mut self, whole: &str) -> Option<String> {
        self.replace(whole).or_else(|| {
            let has_discarded_rest = self.is_retry && !self.paragraph[self.written..].trim().is_empty();
            (has_discarded_rest && !whole.is_empty()).then(|| format!("\n\n{whole}"))
        })
    }

    /// The bytes that are kept for comparing a retry with.
    pub(super) fn kept_bytes(&self) -> usize {
        self.paragraph.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a client gets for these attempts at one turn, each given as its pieces.
    fn received(attempts: &[&[&str]]) -> String {
        let mut sent = SentText::default();
        let mut received = String::new();
        for pieces in attempts {
            sent.discard_attempt();
            received.extend(pieces.iter().filter_map(|piece| sent.append(piece)));
        }
        received
    }

    #[test]
    fn a_retry_that_repeats_the_text_adds_only_the_rest() {
        assert_eq!(received(&[&["Grü", "ße"], &["G", "rüße, ", "Welt"]]), "Grüße, Welt");
    }

    #[test]
    fn a_retry_that_differs_starts_a_paragraph_with_all_of_its_text() {
        assert_eq!(received(&[&["Grüße"], &["Gr", "öß", "e"], &["Größe!"]]), "Grüße\n\nGröße!");
    }

    #[test]
    fn a_retry_that_ends_earlier_is_sent_as_a_paragraph() {
        let mut sent = SentText::default();
        sent.append("It is 42");
        sent.discard_attempt();
        assert_eq!([sent.append("It is 4"), sent.complete("It is 4")], [None, Some("\n\nIt is 4".into())]);
    }

    #[test]
    fn a_later_turn_starts_a_paragraph() {
        let mut sent = SentText::default();
        sent.append("Looking.");
        sent.begin_turn();
        assert_eq!([sent.append(""), sent.append("Looking.")], [None, Some("\n\nLooking.".into())]);
    }

    #[test]
    fn a_snapshot_adds_what_the_deltas_have_missed() {
        let mut sent = SentText::default();
        sent.append("One");
        assert_eq!([sent.replace("One, two"), sent.replace("One, two")], [Some(", two".into()), None]);
    }
}
