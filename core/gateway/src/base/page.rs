//! Paged lists.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Error, Result, ids::is_id};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;
/// A catalog is in memory already, and its callers mostly want all of it.
const CATALOG_LIMIT: usize = 10_000;

/// Which page of a list to return.
#[derive(Clone, Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct Paging {
    /// How many items to return at most. For tools, resources and prompts, the maximum and the default are 10,000. For
    /// other lists, the maximum is 1,000 and the default is 100.
    #[param(minimum = 1)]
    pub limit: Option<usize>,
    /// The `next_cursor` of the previous page. Leave it out, or empty, for the first page.
    pub cursor: Option<String>,
}

/// One page of a list.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Page<T> {
    /// The items.
    pub data: Vec<T>,
    /// The `cursor` that gets the next page. It is null on the last page.
    #[schema(required)]
    pub next_cursor: Option<String>,
}

fn invalid_cursor() -> Error {
    Error::invalid("`cursor` is not a `next_cursor` of this list")
}

impl Paging {
    fn limit(&self, default: usize, max: usize) -> Result<usize> {
        let limit = self.limit.unwrap_or(default);
        if (1..=max).contains(&limit) { Ok(limit) } else { Err(Error::invalid(format!("`limit` must be 1 to {max}"))) }
    }

    /// How many rows to fetch: one more than a page, to learn whether there is another.
    pub(crate) fn fetch(&self) -> Result<i64> {
        self.limit(DEFAULT_LIMIT, MAX_LIMIT).map(|limit| limit as i64 + 1)
    }

    /// Makes a page from the items that follow the cursor. The last one's key is the next cursor.
    pub(crate) fn page<T>(&self, items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> String) -> Result<Page<T>> {
        let limit = self.limit(DEFAULT_LIMIT, MAX_LIMIT)?;
        let mut items = items.into_iter();
        let data: Vec<T> = items.by_ref().take(limit).collect();
        Ok(Page { next_cursor: items.next().and(data.last()).map(key), data })
    }

    fn cursor(&self) -> Option<&str> {
        self.cursor.as_deref().filter(|cursor| !cursor.is_empty())
    }

    /// The cursor of a list that is sorted by ids with this prefix. Any other text would give a wrong page.
    pub(crate) fn id_cursor(&self, prefix: &str) -> Result<Option<&str>> {
        match self.cursor() {
            Some(cursor) if !is_id(cursor, prefix) => Err(invalid_cursor()),
            cursor => Ok(cursor),
        }
    }

    /// Whether an item with this key follows the cursor, in a list that is sorted by key.
    pub(crate) fn admits(&self, key: &str) -> bool {
        self.cursor().is_none_or(|cursor| key > cursor)
    }

    /// Where the page starts, in a list whose cursor is a position.
    pub(crate) fn position(&self) -> Result<usize> {
        let position = self.cursor().map_or(Ok(0), str::parse::<u32>);
        position.map(|it| it as usize).map_err(|_| invalid_cursor())
    }

    /// Cuts a page from a whole catalog, which is in its server's order. The cursor is a position.
    pub(crate) fn slice<T>(&self, items: impl Iterator<Item = T>) -> Result<Page<T>> {
        let limit = self.limit(CATALOG_LIMIT, CATALOG_LIMIT)?;
        let start = self.position()?;
        let mut items = items.skip(start);
        let data = items.by_ref().take(limit).collect();
        Ok(Page { data, next_cursor: items.next().map(|_| (start + limit).to_string()) })
    }
}
