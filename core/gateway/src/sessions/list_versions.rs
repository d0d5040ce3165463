//! Counts a server's `list_changed` notifications, so that the catalog can tell whether a cached list is outdated.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tokio::sync::Notify;
use toolway_mcp::List;

/// For each list, how often the server has said that it changed.
#[derive(Default)]
pub(crate) struct ListVersions {
    versions: [AtomicU64; List::ALL.len()],
    pub(super) tools_changed: Notify,
}

impl ListVersions {
    /// Raises the version of each list that a notification with this method makes outdated.
    pub(super) fn on_notification(&self, method: &str) {
        for (list, version) in List::ALL.iter().zip(&self.versions) {
            if list.is_changed_by(method) {
                version.fetch_add(1, SeqCst);
            }
        }
        if List::Tools.is_changed_by(method) {
            self.tools_changed.notify_one();
        }
    }

    pub(crate) fn of(&self, list: List) -> u64 {
        let index = List::ALL.iter().position(|known| *known == list);
        index.map_or(0, |index| self.versions[index].load(SeqCst))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notification_raises_only_the_versions_of_its_lists() {
        let versions = ListVersions::default();
        versions.on_notification("notifications/resources/list_changed");
        versions.on_notification("notifications/message");
        assert_eq!(List::ALL.iter().map(|list| versions.of(*list)).collect::<Vec<_>>(), [0, 1, 1, 0]);
    }
}
