//! Gives each operation a tool's name.

use std::collections::HashSet;

use sha2::{Digest, Sha256};

/// The limit that MCP recommends.
const MAX_LENGTH: usize = 128;
const HASH_LENGTH: usize = 8;

pub(crate) struct Unnamed<'a> {
    pub(crate) id: Option<&'a str>,
    pub(crate) method: &'a str,
    pub(crate) path: &'a str,
}

/// Returns a distinct name for each operation. Rights and rules go by these names, so the order of the operations in
/// the description must not decide which of them gets a name that two want.
pub(crate) fn assign(operations: &[Unnamed]) -> Vec<String> {
    let wanted: Vec<_> = operations.iter().map(Unnamed::name).collect();
    let mut order: Vec<_> = (0..operations.len()).collect();
    order.sort_by_key(|&index| {
        let Unnamed { id, method, path } = operations[index];
        (id != Some(&wanted[index]), id.is_none(), path, method != "GET", method)
    });

    let mut taken = HashSet::new();
    let mut names = vec![None; operations.len()];
    for &index in &order {
        if taken.insert(wanted[index].clone()) {
            names[index] = Some(wanted[index].clone());
        }
    }
    for index in order {
        names[index].get_or_insert_with(|| operations[index].other_name(&wanted[index], &mut taken));
    }
    names.into_iter().flatten().collect()
}

impl Unnamed<'_> {
    fn name(&self) -> String {
        let from_id = self.id.map(cleaned).filter(|name| name.contains(|it: char| it.is_ascii_alphanumeric()));
        self.shortened(from_id.unwrap_or_else(|| self.route_name()))
    }

    fn route_name(&self) -> String {
        cleaned(&format!("{} {}", self.method.to_lowercase(), self.path.replace('.', " ")))
    }

    /// A name for an operation whose `wanted` one is taken.
    fn other_name(&self, wanted: &str, taken: &mut HashSet<String>) -> String {
        let route = self.route_name();
        let mut name = self.shortened(if wanted == route { route } else { format!("{wanted}_{route}") });
        while !taken.insert(name.clone()) {
            name = self.with_hash(&name);
        }
        name
    }

    fn shortened(&self, name: String) -> String {
        if name.len() > MAX_LENGTH { self.with_hash(&name) } else { name }
    }

    fn with_hash(&self, name: &str) -> String {
        let hash = hex::encode(Sha256::digest(format!("{name} {} {}", self.method, self.path)));
        format!("{}_{}", &name[..name.len().min(MAX_LENGTH - HASH_LENGTH - 1)], &hash[..HASH_LENGTH])
    }
}

/// Replaces each run of characters that MCP does not allow in a tool's name by one `_`.
pub(crate) fn cleaned(text: &str) -> String {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || matches!(character, '_' | '-' | '.');
    text.split(|character| !is_allowed(character)).filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(operations: &[(Option<&str>, &str, &str)]) -> Vec<String> {
        assign(&operations.iter().map(|&(id, method, path)| Unnamed { id, method, path }).collect::<Vec<_>>())
    }

    #[test]
    fn an_operation_is_named_by_its_id_or_else_by_its_route() {
        let operations =
            [(Some("issues/list-for-repo"), "GET", "/a"), (None, "GET", "/pets/{id}.json"), (Some("天気"), "PUT", "/")];
        assert_eq!(names(&operations), ["issues_list-for-repo", "get_pets_id_json", "put"]);
    }

    #[test]
    fn the_order_of_the_description_does_not_decide_who_gets_a_repeated_id() {
        let read = (Some("pet"), "GET", "/pets/{id}");
        let delete = (Some("pet"), "DELETE", "/pets/{id}");
        assert_eq!(names(&[read, delete]), ["pet", "pet_delete_pets_id"]);
        assert_eq!(names(&[delete, read]), ["pet_delete_pets_id", "pet"]);
    }

    #[test]
    fn an_id_wins_over_a_name_that_had_to_be_made() {
        let named = names(&[(None, "GET", "/a"), (Some("get/a"), "GET", "/b"), (Some("get_a"), "GET", "/c")]);
        assert!(named[0].starts_with("get_a_") && named[1..] == ["get_a_get_b", "get_a"], "{named:?}");
    }

    #[test]
    fn long_ids_are_shortened_and_stay_distinct() {
        let ids = ["a", "b"].map(|end| "x".repeat(200) + end);
        let named = names(&[(Some(&ids[0]), "GET", "/a"), (Some(&ids[1]), "GET", "/b")]);
        assert!(named[0] != named[1] && named.iter().all(|name| name.len() == MAX_LENGTH));
    }
}
