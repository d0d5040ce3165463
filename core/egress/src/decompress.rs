//! Decompresses a body piece by piece, so that the reader's size limit stops a decompression bomb early.

use std::{io, pin::Pin};

use async_compression::{
    tokio::bufread::{BrotliDecoder, DeflateDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder},
    zstd::DParameter,
};
use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderMap, header::CONTENT_ENCODING};
use tokio::io::{AsyncBufReadExt, AsyncRead};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{Error, Reservation};

const PIECE_BYTES: usize = 16 * 1024;
/// A body can be compressed twice, because two proxies in a row may each compress it.
const MAX_CODINGS: usize = 2;
/// The largest window that RFC 9659 allows in HTTP, as a power of two.
const ZSTD_WINDOW_LOG: u32 = 23;
/// The low seven bits of the first byte of a brotli stream with the "large window" extension. That extension is not in
/// RFC 7932, and lets a stream demand a window of up to 1 GiB.
const BROTLI_LARGE_WINDOW: u8 = 0x11;

pub(crate) type Chunks = BoxStream<'static, Result<Bytes, Error>>;

/// A compression format that `Content-Encoding` can name.
#[derive(Clone, Copy)]
pub(crate) enum Coding {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

impl Coding {
    /// The response's codings, in the order in which they were applied. Unknown words are ignored, as other clients
    /// ignore them: some servers put a charset in this header.
    pub(crate) fn from_headers(headers: &HeaderMap) -> Vec<Self> {
        let values = headers.get_all(CONTENT_ENCODING).iter().filter_map(|value| value.to_str().ok());
        let named = |name: &str| match name.trim().to_ascii_lowercase().as_str() {
            "gzip" | "x-gzip" => Some(Self::Gzip),
            "deflate" => Some(Self::Deflate),
            "br" => Some(Self::Brotli),
            "zstd" => Some(Self::Zstd),
            _ => None,
        };
        values.flat_map(|value| value.split(',')).filter_map(named).collect()
    }

    /// The most output that the decoder keeps in memory as its window. It is 0 where the window is too small to count
    /// against a budget.
    fn window_bytes(self) -> usize {
        match self {
            Self::Gzip | Self::Deflate => 0,
            Self::Brotli => 1 << 24,
            Self::Zstd => 1 << ZSTD_WINDOW_LOG,
        }
    }

    async fn decoder(self, chunks: Chunks) -> io::Result<Pin<Box<dyn AsyncRead + Send>>> {
        let mut input = StreamReader::new(chunks.map_err(io::Error::other));
        // A proxy sets `Content-Encoding` even on the empty body of a 202, which a decoder would take for truncated.
        let Some(&first) = input.fill_buf().await?.first() else { return Ok(Box::pin(tokio::io::empty())) };

        Ok(match self {
            Self::Gzip => {
                let mut decoder = GzipDecoder::new(input);
                decoder.multiple_members(true);
                Box::pin(decoder)
            }
            // HTTP's `deflate` has a zlib header, which some servers leave out.
            Self::Deflate if first & 0x0f == 8 => Box::pin(ZlibDecoder::new(input)),
            Self::Deflate => Box::pin(DeflateDecoder::new(input)),
            Self::Brotli if first & 0x7f == BROTLI_LARGE_WINDOW => {
                return Err(io::Error::other("its window is larger than 16 MiB"));
            }
            Self::Brotli => Box::pin(BrotliDecoder::new(input)),
            Self::Zstd => {
                let mut decoder = ZstdDecoder::with_params(input, &[DParameter::window_log_max(ZSTD_WINDOW_LOG)]);
                decoder.multiple_members(true);
                Box::pin(decoder)
            }
        })
    }

    fn decode(self, chunks: Chunks, window: Reservation) -> Chunks {
        let pieces =
            stream::once(self.decoder(chunks)).map_ok(|decoder| ReaderStream::with_capacity(decoder, PIECE_BYTES));

        // The decoder's window fills as it writes output, so the reservation grows with the output, up to the window's
        // size.
        let mut unclaimed_window = self.window_bytes();
        let claim_window = move |piece: io::Result<Bytes>| {
            let piece = piece
                .map_err(|error| error.downcast().unwrap_or_else(|other| Error::Decompression(other.to_string())))?;
            let kept = piece.len().min(unclaimed_window);
            if kept > 0 {
                unclaimed_window -= kept;
                window.add(kept).map_err(Error::OverBudget)?;
            }
            Ok(piece)
        };

        // A few bytes from the network can decompress to many pieces without any waiting, so let other tasks run in
        // between.
        let yield_if_due = async |piece| {
            tokio::task::coop::consume_budget().await;
            piece
        };
        pieces.try_flatten().map(claim_window).then(yield_if_due).boxed()
    }
}

/// Decompresses `chunks`. The decoders' own memory counts against the budget of `reservation`.
pub(crate) fn decode(codings: &[Coding], chunks: Chunks, reservation: &Reservation) -> Chunks {
    if codings.len() > MAX_CODINGS {
        return stream::iter([Err(Error::Decompression(format!("it has more than {MAX_CODINGS} codings")))]).boxed();
    }
    codings.iter().rev().fold(chunks, |chunks, coding| coding.decode(chunks, reservation.share().reserve()))
}
