//! The cached lists of each connection, and the compiled schemas of their tools.

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use sha2::{Digest, Sha256};
use tokio::{sync::Notify, time::Instant};
use toolway_mcp::{Arguments, List, Listing, RawJson, Schema, Violation};

use super::{changes, digest, visibility};
use crate::{Result, cache::Cache, sessions::Hold};

const MIB: u64 = 1024 * 1024;
/// For a server that gives no hint.
const DEFAULT_TTL: Duration = Duration::from_secs(15);
const MAX_TTL: Duration = Duration::from_secs(3600);
/// Only a part of a longer schema is compiled. It has to fit into the cache, or every call would compile it again.
const MAX_WEIGHED_SCHEMA: usize = 1024 * 1024;
const LISTS: [List; 4] = [List::Tools, List::Resources, List::ResourceTemplates, List::Prompts];

/// How often a server has said that each of its lists changed.
#[derive(Default)]
pub(crate) struct Generations {
    counts: [AtomicU64; LISTS.len()],
    pub(crate) tools_changed: Notify,
}

impl Generations {
    pub(crate) fn notice(&self, method: &str) {
        for (_, generation) in LISTS.iter().zip(&self.counts).filter(|(list, _)| list.is_changed_by(method)) {
            generation.fetch_add(1, SeqCst);
        }
        if List::Tools.is_changed_by(method) {
            self.tools_changed.notify_one();
        }
    }

    fn of(&self, list: List) -> u64 {
        LISTS.iter().zip(&self.counts).find(|(it, _)| **it == list).map_or(0, |(_, generation)| generation.load(SeqCst))
    }
}

/// How new a list has to be. One that its server has called outdated is never new enough.
#[derive(Clone, Copy)]
pub(crate) enum Age {
    Any,
    Unexpired,
    FetchedAfter(Instant),
}

#[derive(Clone, Copy)]
struct Stamp {
    generation: u64,
    asked_at: Instant,
    ttl: Duration,
}

impl Stamp {
    fn satisfies(self, age: Age, generation: u64, now: Instant) -> bool {
        let is_new_enough = match age {
            Age::Any => true,
            Age::Unexpired => now <= self.asked_at + self.ttl,
            Age::FetchedAfter(time) => self.asked_at >= time,
        };
        is_new_enough && self.generation >= generation
    }
}

pub(crate) struct Fetched<T> {
    pub(crate) content: T,
    stamp: Stamp,
    bytes: usize,
}

pub(crate) struct Tools {
    pub(crate) all: Vec<Arc<KnownTool>>,
    by_name: HashMap<String, usize>,
}

impl Tools {
    pub(crate) fn get(&self, name: &str) -> Option<&Arc<KnownTool>> {
        self.by_name.get(name).map(|place| &self.all[*place])
    }
}

pub(crate) struct KnownTool {
    pub(crate) tool: toolway_mcp::Tool,
    /// The input schema and its hash, found at the first call.
    schema: OnceLock<Option<(RawJson, [u8; 32])>>,
    digest: OnceLock<String>,
    is_for_models: OnceLock<bool>,
}

impl KnownTool {
    fn new(tool: toolway_mcp::Tool) -> Self {
        Self { tool, schema: OnceLock::new(), digest: OnceLock::new(), is_for_models: OnceLock::new() }
    }

    pub(super) fn is_for_models(&self) -> bool {
        *self.is_for_models.get_or_init(|| visibility::is_for_models(self.tool.definition()))
    }

    pub(super) fn digest(&self) -> &str {
        self.digest.get_or_init(|| digest::of(self.tool.definition()))
    }
}

/// A tenant, a user, a server's revision and a tool.
type ToolOfUser = (String, Option<Arc<str>>, i64, String);
type Lists<T> = Cache<(u64, List), Arc<Fetched<T>>>;

pub(crate) struct Catalogs {
    tools: Lists<Tools>,
    others: Lists<Vec<RawJson>>,
    /// By the hash of their text, so sessions share them. `None` is one that is no schema at all.
    schemas: Cache<[u8; 32], (usize, Option<Schema>)>,
    /// Whether a tool is for models, when that was asked, and the entry's bytes.
    pub(super) visibilities: Cache<ToolOfUser, (bool, Instant, usize)>,
}

impl Catalogs {
    pub(crate) fn new() -> Self {
        Self {
            tools: Cache::new(256 * MIB, |tools: &Arc<Fetched<_>>| tools.bytes),
            others: Cache::new(128 * MIB, |items: &Arc<Fetched<_>>| items.bytes),
            // A compiled schema is some tens of times its text.
            schemas: Cache::new(128 * MIB, |(length, _)| 4096 + 60 * MAX_WEIGHED_SCHEMA.min(*length)),
            visibilities: Cache::new(16 * MIB, |(_, _, bytes)| *bytes),
        }
    }

    pub(crate) async fn tools(&self, session: &Hold, age: Age) -> Result<Arc<Fetched<Tools>>> {
        let fetch = || async {
            let Listing { items, ttl, .. } =
                session.read(List::Tools.method(), async |it| it.client.tools().await).await?;
            // Postgres cannot store a NUL, and no URL could name the other two.
            let is_usable = |name: &str| !name.is_empty() && name.len() <= 1024 && !name.contains('\0');
            let usable = items.into_iter().filter(|tool| is_usable(tool.name()));
            let all: Vec<_> = usable.map(KnownTool::new).map(Arc::new).collect();
            let bytes = all.iter().map(|known| known.tool.definition().as_bytes().len() + 384).sum();
            let by_name = all.iter().enumerate().map(|(place, known)| (known.tool.name().to_owned(), place)).collect();
            let before = session.open_connection().and_then(|it| self.tools.peek(&(it.serial, List::Tools)));
            changes::announce(session, before.map(|before| before.content.all.clone()), all.clone());
            Ok((Tools { all, by_name }, ttl, bytes))
        };
        cached(&self.tools, session, List::Tools, age, fetch).await
    }

    pub(crate) async fn others(&self, session: &Hold, list: List, age: Age) -> Result<Arc<Fetched<Vec<RawJson>>>> {
        let fetch = || async {
            let Listing { items, ttl, .. } =
                session.read(list.method(), |it| async move { it.client.list(list).await }).await?;
            let bytes = items.iter().map(|item| item.as_bytes().len() + 32).sum();
            Ok((items, ttl, bytes))
        };
        cached(&self.others, session, list, age, fetch).await
    }

    /// A tool without a schema takes any arguments.
    pub(crate) async fn violations(&self, known: &KnownTool, arguments: &Arguments) -> Vec<Violation> {
        let find =
            || known.tool.definition().get("inputSchema").map(|it| (it.clone(), Sha256::digest(it.as_bytes()).into()));
        let Some((text, hash)) = known.schema.get_or_init(find) else { return Vec::new() };
        let compile = || async {
            let schema = Schema::compile(text.clone()).await;
            let tool = known.tool.name();
            let schema = schema.inspect_err(|error| tracing::info!(tool, %error, "not validated")).ok();
            if let Some(defect) = schema.as_ref().and_then(Schema::defect) {
                tracing::info!(tool, defect, "only a part of the schema is validated");
            }
            Ok((schema.as_ref().map_or(0, |_| text.as_bytes().len()), schema))
        };
        match self.schemas.get(hash, |_| true, compile).await {
            Ok((_, Some(schema))) => schema.violations(arguments).await,
            _ => Vec::new(),
        }
    }

    pub(crate) fn forget(&self, connection: u64) {
        self.tools.remove(&(connection, List::Tools));
        for list in LISTS {
            self.others.remove(&(connection, list));
        }
    }
}

async fn cached<T, F>(
    lists: &Lists<T>,
    session: &Hold,
    list: List,
    age: Age,
    fetch: impl Fn() -> F,
) -> Result<Arc<Fetched<T>>>
where
    T: Send + Sync + 'static,
    F: Future<Output = Result<(T, Option<Duration>, usize)>>,
{
    let key = (session.connect().await?.serial, list);
    let (wanted, now) = (session.generations.of(list), Instant::now());
    let load = || async {
        let (generation, asked_at) = (session.generations.of(list), Instant::now());
        let (content, ttl, bytes) = fetch().await?;
        let ttl = asked_at.elapsed() + ttl.unwrap_or(DEFAULT_TTL).min(MAX_TTL);
        Ok(Arc::new(Fetched { content, stamp: Stamp { generation, asked_at, ttl }, bytes }))
    };
    lists.get(&key, |fetched| fetched.stamp.satisfies(age, wanted, now), load).await
}
