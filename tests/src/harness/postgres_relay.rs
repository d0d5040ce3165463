//! A relay to Postgres that does what networks and failovers do to a node's connections.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, sink},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

/// The simple query `COMMIT`, with its length.
const COMMIT: &[u8] = b"Q\0\0\0\x0bCOMMIT\0";
/// How long Postgres keeps its end of a silent connection, and with it any locks, after the node has given up.
const ORPHAN_TIME: Duration = Duration::from_secs(20);

struct Shared {
    target: Mutex<SocketAddr>,
    period: AtomicUsize,
    commits: AtomicUsize,
    unconfirmed: AtomicUsize,
    /// A change makes every open connection silent.
    silence: watch::Sender<()>,
    /// A change makes every open connection go silent at one of its next statements.
    silence_soon: watch::Sender<()>,
    /// A change closes every open connection.
    cut: watch::Sender<()>,
    /// The next connection that sends this text goes silent after Postgres has got it.
    silence_after: Mutex<Option<&'static str>>,
}

pub struct PostgresRelay {
    pub port: u16,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

impl PostgresRelay {
    pub async fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (period, commits, unconfirmed, silence, silence_soon, cut, silence_after) = Default::default();
        let shared = Arc::new(Shared {
            target: target.into(),
            period,
            commits,
            unconfirmed,
            silence,
            silence_soon,
            cut,
            silence_after,
        });
        let port = listener.local_addr().unwrap().port();
        let own = shared.clone();
        let task = tokio::spawn(async move {
            while let Ok((node, _)) = listener.accept().await {
                tokio::spawn(own.clone().serve(node));
            }
        });
        Self { port, shared, _task: AbortOnDropHandle::new(task) }
    }

    /// Sends new connections elsewhere, as a change in DNS does. The open ones stay as they are.
    pub fn retarget(&self, target: SocketAddr) {
        *self.shared.target.lock().unwrap() = target;
    }

    pub fn close_open_connections(&self) {
        self.shared.cut.send_replace(());
    }

    /// Makes the open connections drop all bytes for good, without closing. New connections work.
    pub fn silence_open_connections(&self) {
        self.shared.silence.send_replace(());
    }

    /// Like [`Self::silence_open_connections`], but each goes silent at a random one of its next few statements, and so
    /// usually within a transaction.
    pub fn silence_open_connections_soon(&self) {
        self.shared.silence_soon.send_replace(());
    }

    /// Makes the next connection that sends this text silent, so that Postgres's answer is lost.
    pub fn silence_after(&self, text: &'static str) {
        *self.shared.silence_after.lock().unwrap() = Some(text);
    }

    /// Whether the text of [`Self::silence_after`] has been sent.
    pub fn has_silenced(&self) -> bool {
        self.shared.silence_after.lock().unwrap().is_none()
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

enum Ending {
    Closed,
    Silent,
}

impl Shared {
    async fn serve(self: Arc<Self>, mut node: TcpStream) -> io::Result<()> {
        let (mut silence, mut cut) = (self.silence.subscribe(), self.cut.subscribe());
        let target = *self.target.lock().unwrap();
        let mut postgres = TcpStream::connect(target).await?;
        node.set_nodelay(true).and(postgres.set_nodelay(true))?;

        let ending = tokio::select! {
            ending = self.carry(&mut node, &mut postgres) => ending?,
            _ = silence.changed() => Ending::Silent,
            _ = cut.changed() => Ending::Closed,
        };
        if matches!(ending, Ending::Silent) {
            let _ = copy(&mut node, &mut sink()).await;
            sleep(ORPHAN_TIME).await;
        }
        Ok(())
    }

    async fn carry(&self, node: &mut TcpStream, postgres: &mut TcpStream) -> io::Result<Ending> {
        let mut request = vec![0; 1 << 16];
        let mut reply = vec![0; 1 << 16];
        let mut is_doomed = false;
        let silence_soon = self.silence_soon.subscribe();
        loop {
            tokio::select! {
                read = node.read(&mut request) => {
                    let length @ 1.. = read? else { return Ok(Ending::Closed) };
                    let request = &request[..length];
                    is_doomed |= request.ends_with(COMMIT) && self.is_due();
                    postgres.write_all(request).await?;
                    let is_sent = |text: &mut &str| String::from_utf8_lossy(request).contains(*text);
                    let is_chosen = silence_soon.has_changed().unwrap() && rand::random_ratio(1, 4);
                    if is_chosen || self.silence_after.lock().unwrap().take_if(is_sent).is_some() {
                        return Ok(Ending::Silent);
                    }
                }
                read = postgres.read(&mut reply) => {
                    let length @ 1.. = read? else { return Ok(Ending::Closed) };
                    if is_doomed {
                        self.unconfirmed.fetch_add(1, SeqCst);
                        return Ok(Ending::Closed);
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
