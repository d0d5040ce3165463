//! A relay to Postgres that can leave a node in doubt about its commit.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::task::AbortOnDropHandle;

/// The simple query `COMMIT`, with its length.
const COMMIT: &[u8] = b"Q\0\0\0\x0bCOMMIT\0";

struct Shared {
    target: Mutex<SocketAddr>,
    period: AtomicUsize,
    commits: AtomicUsize,
    unconfirmed: AtomicUsize,
}

pub struct Commits {
    pub port: u16,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

impl Commits {
    pub async fn relay_to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (period, commits, unconfirmed) = Default::default();
        let shared = Arc::new(Shared { target: target.into(), period, commits, unconfirmed });
        let port = listener.local_addr().unwrap().port();
        let own = shared.clone();
        let task = tokio::spawn(async move {
            while let Ok((node, _)) = listener.accept().await {
                tokio::spawn(own.clone().carry(node));
            }
        });
        Self { port, shared, _task: AbortOnDropHandle::new(task) }
    }

    pub fn retarget(&self, target: SocketAddr) {
        *self.shared.target.lock().unwrap() = target;
    }

    /// Breaks a connection after every `period` commits, once Postgres has committed but before the node gets the
    /// reply. A period of 0 turns this off.
    pub fn lose_replies(&self, period: usize) {
        self.shared.period.store(period, SeqCst);
    }

    pub fn unconfirmed(&self) -> usize {
        self.shared.unconfirmed.load(SeqCst)
    }
}

impl Shared {
    async fn carry(self: Arc<Self>, mut node: TcpStream) -> io::Result<()> {
        let target = *self.target.lock().unwrap();
        let mut postgres = TcpStream::connect(target).await?;
        node.set_nodelay(true).and(postgres.set_nodelay(true))?;
        let mut request = vec![0; 1 << 16];
        let mut reply = vec![0; 1 << 16];
        let mut is_doomed = false;
        loop {
            tokio::select! {
                read = node.read(&mut request) => {
                    let length @ 1.. = read? else { return Ok(()) };
                    is_doomed |= request[..length].ends_with(COMMIT) && self.is_due();
                    postgres.write_all(&request[..length]).await?;
                }
                read = postgres.read(&mut reply) => {
                    let length @ 1.. = read? else { return Ok(()) };
                    if is_doomed {
                        self.unconfirmed.fetch_add(1, SeqCst);
                        return Ok(());
                    }
                    node.write_all(&reply[..length]).await?;
                }
            }
        }
    }

    fn is_due(&self) -> bool {
        (self.commits.fetch_add(1, SeqCst) + 1).is_multiple_of(self.period.load(SeqCst))
    }
}
