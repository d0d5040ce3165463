//! The lists that a server offers: tools, resources, resource templates and prompts.

use serde::{Deserialize, Serialize};

use crate::{Notice, RawJson};

/// One of the lists that a server offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum List {
    /// `tools/list`.
    Tools,
    /// `resources/list`.
    Resources,
    /// `resources/templates/list`.
    ResourceTemplates,
    /// `prompts/list`.
    Prompts,
}

impl List {
    /// Every kind of list.
    pub const ALL: &[Self] = &[Self::Tools, Self::Resources, Self::ResourceTemplates, Self::Prompts];

    /// The method, and the member of its result that holds the items.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Tools => ("tools/list", "tools"),
            Self::Resources => ("resources/list", "resources"),
            Self::ResourceTemplates => ("resources/templates/list", "resourceTemplates"),
            Self::Prompts => ("prompts/list", "prompts"),
        }
    }

    /// The method that fetches this list.
    pub fn method(self) -> &'static str {
        self.names().0
    }

    /// The member of the list's result that holds the items.
    pub(crate) fn member(self) -> &'static str {
        self.names().1
    }

    /// The list that this method fetches.
    pub fn of_method(method: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|it| it.method() == method)
    }

    /// The member that uniquely identifies an item of this list.
    pub fn key(self) -> &'static str {
        match self {
            Self::Tools | Self::Prompts => "name",
            Self::Resources => "uri",
            Self::ResourceTemplates => "uriTemplate",
        }
    }

    /// Builds the result of this list's method, with all of `items` on one page.
    pub fn result(self, items: impl IntoIterator<Item = RawJson>) -> RawJson {
        [(self.names().1, RawJson::array(items))].into_iter().collect()
    }

    /// The notification that this list has changed.
    pub fn change(self) -> Notice {
        Notice::new(format!("notifications/{}/list_changed", self.capability()), RawJson::empty_object())
    }

    /// The key of the capability that declares this list.
    pub(crate) fn capability(self) -> &'static str {
        if self == Self::ResourceTemplates { "resources" } else { self.names().1 }
    }

    /// Whether a notification with this method says that the list has changed.
    pub fn is_changed_by(self, method: &str) -> bool {
        let subject = method.strip_prefix("notifications/").and_then(|rest| rest.strip_suffix("/list_changed"));
        subject == Some(self.capability())
    }
}
