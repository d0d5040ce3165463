//! An HTTP/1.1 connection, which the task that waits for the response drives by itself.
//!
//! hyper's client passes each request and each body through channels to a driver. A small call pays noticeably for that,
//! so this module writes the request directly, and reads the response with `httparse`.

mod framing;
mod head;

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use http::{Method, Response, StatusCode, header::CONNECTION};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncWrite, task::unconstrained};
use tokio_util::io::poll_read_buf;

use self::framing::Framing;
pub(crate) use self::head::Address;
use crate::{connect::Socket, request::Request};

/// The usual size of one read, and the size up to which a request's body is written together with its head.
const SMALL_BUFFER_BYTES: usize = 8 * 1024;
/// The size of one read of a long body. A larger buffer would fall out of the CPU's cache between two reads.
const LARGE_BUFFER_BYTES: usize = 128 * 1024;

pub(crate) struct Http1Connection {
    socket: TokioIo<Socket>,
    /// What is left to write of the request.
    unsent_head: BytesMut,
    unsent_body: Bytes,
    sending: Sending,
    /// What has been read, and not yet handed on.
    received: BytesMut,
    /// What is left to read of the response's body.
    framing: Framing,
    /// Whether the last response has a head, and that head allows another request.
    keeps_alive: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    UnderWay,
    Done,
    Failed,
}

impl Http1Connection {
    pub(crate) fn new(socket: Socket) -> Self {
        Self {
            socket: TokioIo::new(socket),
            unsent_head: BytesMut::new(),
            unsent_body: Bytes::new(),
            sending: Sending::Done,
            received: BytesMut::new(),
            framing: Framing::Ended,
            keeps_alive: true,
        }
    }

    /// Whether the last exchange has ended in a way that lets the connection carry another.
    pub(crate) fn is_reusable(&self) -> bool {
        self.keeps_alive && self.sending == Sending::Done && self.framing == Framing::Ended && self.received.is_empty()
    }

    /// Whether the server has neither closed the idle connection, nor sent something that nobody asked for.
    pub(crate) fn is_quiet(&mut self) -> bool {
        // Without `unconstrained`, a task that has used up its cooperative budget in tokio would not see the close.
        let read = unconstrained(poll_fn(|context| self.poll_receive(context)));
        pin!(read).poll(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// Sends a request, and returns the head of its final response. [`Http1Connection::poll_chunk`] reads the body.
    pub(crate) async fn send(&mut self, request: &Request<'_>, address: Address<'_>) -> io::Result<Response<()>> {
        let is_head = request.method == Method::HEAD;
        let asks_to_close =
            request.given(&CONNECTION).is_some_and(|value| !value.as_bytes().eq_ignore_ascii_case(b"keep-alive"));
        self.keeps_alive = false;
        self.sending = Sending::UnderWay;
        head::write(request, address, &mut self.unsent_head);
        if request.body.len() <= SMALL_BUFFER_BYTES {
            self.unsent_head.extend_from_slice(request.body);
        } else {
            self.unsent_body = request.body.clone();
        }

        let mut searched = 0;
        loop {
            match head::take(&mut self.received, searched)? {
                None => {
                    searched = self.received.len();
                    if poll_fn(|context| self.poll_receive(context)).await? == 0 {
                        return Err(closed_early());
                    }
                }
                Some(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                    return Err(malformed("it switches protocols"));
                }
                Some(response) if response.status().is_informational() => searched = 0,
                Some(response) => {
                    self.framing = if is_head { Framing::Ended } else { Framing::of(&response)? };
                    self.keeps_alive = !asks_to_close && head::allows_reuse(&response);
                    return Ok(response);
                }
            }
        }
    }

    /// How much is left of the body's `Content-Length`, or zero if it has none.
    pub(crate) fn declared_length(&self) -> u64 {
        if let Framing::Length(length) = self.framing { length } else { 0 }
    }

    /// The next bytes of the response's body, or `None` at its end.
    pub(crate) fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        loop {
            let chunk = self.framing.take(&mut self.received)?;
            if chunk.is_some() || self.framing == Framing::Ended {
                return Poll::Ready(Ok(chunk));
            }
            if ready!(self.poll_receive(context))? == 0 {
                return Poll::Ready(if self.framing == Framing::UntilClose { Ok(None) } else { Err(closed_early()) });
            }
        }
    }

    /// Reads more of the response, and returns zero if the server has closed the connection.
    ///
    /// It also goes on writing the request, because a server may answer before it has read all of it.
    fn poll_receive(&mut self, context: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if self.sending == Sending::UnderWay
            && let Poll::Ready(written) = self.poll_send(context)
        {
            // A server that refuses a long request may close at once. Its response says more than this error.
            self.sending = if written.is_ok() { Sending::Done } else { Sending::Failed };
            self.unsent_body = Bytes::new();
        }

        let expected = self.framing.expected_bytes().min(LARGE_BUFFER_BYTES as u64) as usize;
        self.received.reserve(expected.max(SMALL_BUFFER_BYTES));
        poll_read_buf(Pin::new(&mut self.socket), context, &mut self.received)
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut socket = Pin::new(&mut self.socket);
        let parts: [&mut dyn Buf; 2] = [&mut self.unsent_head, &mut self.unsent_body];
        for part in parts {
            while part.has_remaining() {
                let written = ready!(socket.as_mut().poll_write(context, part.chunk()))?;
                if written == 0 {
                    return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
                }
                part.advance(written);
            }
        }
        socket.poll_flush(context)
    }
}

fn closed_early() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed it before the end of the response")
}

fn malformed(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the response is not valid HTTP: {cause}"))
}

#[cfg(test)]
mod tests;
