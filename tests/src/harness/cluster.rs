//! API nodes and workers on one database and one Redis.

use futures_util::future::join_all;

use super::{Node, Redis, until};

pub struct Cluster {
    pub apis: Vec<Node>,
    pub workers: Vec<Node>,
    pub redis: Redis,
    database_url: String,
    settings: Vec<(String, String)>,
    has_log_pipes: bool,
}

impl Cluster {
    pub async fn start(database_url: &str, apis: usize, workers: usize, settings: &[(&str, &str)]) -> Self {
        Self::launch(database_url, apis, workers, settings, false).await
    }

    /// Like [`Self::start`], with nodes whose logs can be left unread.
    pub async fn start_with_log_pipes(
        database_url: &str,
        apis: usize,
        workers: usize,
        settings: &[(&str, &str)],
    ) -> Self {
        Self::launch(database_url, apis, workers, settings, true).await
    }

    async fn launch(
        database_url: &str,
        apis: usize,
        workers: usize,
        settings: &[(&str, &str)],
        has_log_pipes: bool,
    ) -> Self {
        let settings = settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let redis = Redis::start().await;
        let database_url = database_url.to_owned();
        let mut cluster = Self { apis: Vec::new(), workers: Vec::new(), redis, database_url, settings, has_log_pipes };
        let nodes = |role, count| join_all((0..count).map(|_| cluster.new_node(role)).collect::<Vec<_>>());
        (cluster.apis, cluster.workers) = tokio::join!(nodes("api", apis), nodes("worker", workers));
        cluster.settle().await;
        cluster
    }

    /// Starts another node. The caller has to add it to `apis` or `workers`.
    pub async fn new_node(&self, role: &str) -> Node {
        let redis_url = self.redis.url();
        let own = [("TOOLWAY_ROLE", role), ("REDIS_URL", &redis_url), ("TOOLWAY_DATABASE_CONNECTIONS", "4")];
        let settings = self.settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let settings: Vec<_> = own.into_iter().chain(settings).collect();
        if self.has_log_pipes {
            Node::start_with_log_pipe(&self.database_url, &settings).await
        } else {
            Node::start(&self.database_url, &settings).await
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.apis.iter().chain(&self.workers)
    }

    /// Waits until every node knows of every worker and has reached Redis.
    pub async fn settle(&self) {
        self.await_metric("toolway_workers", self.workers.len() as f64).await;
        self.await_metric("toolway_redis_up", 1.0).await;
    }

    pub async fn await_metric(&self, series: &str, value: f64) {
        for node in self.nodes() {
            until(&format!("{series} is {value}"), async || node.metric(series).await == Some(value)).await;
        }
    }

    /// How many sessions each worker holds.
    pub async fn sessions(&self) -> Vec<u64> {
        join_all(self.workers.iter().map(async |it| it.metric("toolway_sessions").await.unwrap() as u64)).await
    }
}
