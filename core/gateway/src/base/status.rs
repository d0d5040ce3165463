//! What the statuses of calls, runs and actions have in common.

/// A status with a table of the changes that it may go through.
pub(crate) trait Status: Copy + Eq + 'static {
    /// Each status that can change, with the statuses that it can change to. A status that is not listed is final.
    const TRANSITIONS: &[(Self, &[Self])];

    fn is_final(self) -> bool {
        Self::TRANSITIONS.iter().all(|(from, _)| *from != self)
    }

    /// The statuses that can change to this one. An `UPDATE` that sets a status has `status = ANY(predecessors)` in
    /// its `WHERE`, so a change that the table lacks updates no row.
    fn predecessors(self) -> Vec<Self> {
        let allowed = Self::TRANSITIONS.iter().filter(|(_, targets)| targets.contains(&self));
        allowed.map(|(from, _)| *from).collect()
    }
}

/// Checks a table of transitions against the `CHECK` constraint and the state diagram that have the name `name`.
#[cfg(test)]
pub(crate) fn assert_sound_transitions<S: Status + std::fmt::Display>(name: &str, all: &[S]) {
    use std::collections::BTreeSet;

    let between = |text: &'static str, start: &str, end: &str| {
        let (_, rest) = text.split_once(start).unwrap_or_else(|| panic!("`{start}` is missing"));
        rest.split_once(end).expect("it has an end").0
    };

    let migration = include_str!("../../migrations/0016_statuses.sql");
    let constraint = between(migration, &format!("CONSTRAINT {name} CHECK"), ")");
    let stored: Vec<_> = constraint.split('\'').skip(1).step_by(2).collect();
    assert_eq!(stored, all.iter().map(S::to_string).collect::<Vec<_>>(), "the CHECK constraint");

    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/architecture.md");
    let page = std::fs::read_to_string(page).expect("the page exists").leak();
    let arrows = between(page, &format!("%% {name}"), "```").lines().filter(|line| !line.contains("[*]"));
    let drawn: BTreeSet<_> = arrows
        .filter_map(|line| line.split(':').next()?.split_once("-->"))
        .map(|(from, to)| (from.trim().to_owned(), to.trim().to_owned()))
        .collect();
    let listed: BTreeSet<_> = (S::TRANSITIONS.iter())
        .flat_map(|(from, targets)| targets.iter().map(move |to| (from.to_string(), to.to_string())))
        .filter(|(from, to)| from != to)
        .collect();
    assert_eq!(drawn, listed, "the diagram in docs/architecture.md");
}
