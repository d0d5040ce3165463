//! A stream that a task fills.

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

const CAPACITY: usize = 16;

/// Spawns a task, and returns the items that it sends. Dropping the stream aborts the task.
pub(crate) fn spawn_stream<T, F>(task: impl FnOnce(mpsc::Sender<T>) -> F) -> BoxStream<'static, T>
where
    T: Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(CAPACITY);
    let task = AbortOnDropHandle::new(tokio::spawn(task(sender)));
    stream::unfold((receiver, task), async |(mut receiver, task)| {
        let item = receiver.recv().await?;
        Some((item, (receiver, task)))
    })
    .boxed()
}
