//! Answers a child's DNS queries (RFC 1035) with the addresses that it may connect to. The gateway resolves each name
//! itself, and never forwards a query.

use std::{net::IpAddr, os::fd::OwnedFd, sync::Arc};

use tokio::net::UnixDatagram;

use super::destinations::Destinations;

const HEADER_BYTES: usize = 12;
const MAX_MESSAGE_BYTES: usize = 512;
const MAX_LABEL_BYTES: usize = 63;
const MAX_NAME_BYTES: usize = 255;
/// This many answers fit into one message even with the longest name, so no client has to ask again over TCP.
const MAX_ANSWERS: usize = 8;
const TIME_TO_LIVE_SECONDS: u32 = 30;

const TYPE_A: u16 = 1;
const TYPE_AAAA: u16 = 28;
const CLASS_INTERNET: u16 = 1;
/// The header flags of a response, with "recursion desired" and "recursion available" set.
const RESPONSE_FLAGS: u16 = 0x8180;
/// The response code NXDOMAIN.
const NO_SUCH_NAME: u16 = 3;
/// A compressed name: a pointer to the name in the question, which follows the header.
const NAME_OF_QUESTION: u16 = 0xc000 | HEADER_BYTES as u16;

/// Serves one socket until the child closes its end.
pub(super) async fn serve(socket: OwnedFd, destinations: Arc<Destinations>) {
    let Ok(socket) = UnixDatagram::from_std(socket.into()) else { return };
    let mut message = [0; MAX_MESSAGE_BYTES];
    while let Ok(length @ 1..) = socket.recv(&mut message).await {
        let Some(query) = Query::parse(&message[..length]) else { continue };
        let addresses = destinations.resolve(&query.name).await;
        if socket.send(&query.response(&addresses)).await.is_err() {
            return;
        }
    }
}

struct Query<'a> {
    id: &'a [u8],
    /// The question's name, type and class, as the child sent them.
    question: &'a [u8],
    name: String,
    record_type: u16,
}

impl<'a> Query<'a> {
    /// Returns `None` unless the message is a standard query with one question, about a valid host name.
    fn parse(message: &'a [u8]) -> Option<Self> {
        let (header, body) = message.split_at_checked(HEADER_BYTES)?;
        let is_standard_query = header[2] & 0xf8 == 0;
        if !is_standard_query || header[4..6] != [0, 1] {
            return None;
        }

        let mut labels = Vec::new();
        let mut position = 0;
        while let length @ 1.. = usize::from(*body.get(position)?) {
            let label = body.get(position + 1..position + 1 + length)?;
            if length > MAX_LABEL_BYTES
                || !label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
            {
                return None;
            }
            labels.push(String::from_utf8_lossy(label).to_ascii_lowercase());
            position += 1 + length;
        }

        let name_bytes = position + 1;
        if name_bytes > MAX_NAME_BYTES {
            return None;
        }
        let question = body.get(..name_bytes + 4)?;
        let record_type = u16::from_be_bytes([question[name_bytes], question[name_bytes + 1]]);
        Some(Self { id: &header[..2], question, name: labels.join("."), record_type })
    }

    fn response(&self, addresses: &[IpAddr]) -> Vec<u8> {
        let of_the_asked_type = |address: &IpAddr| match (address, self.record_type) {
            (IpAddr::V4(address), TYPE_A) => Some(address.octets().to_vec()),
            (IpAddr::V6(address), TYPE_AAAA) => Some(address.octets().to_vec()),
            _ => None,
        };
        let answers: Vec<_> = addresses.iter().filter_map(of_the_asked_type).take(MAX_ANSWERS).collect();

        let flags = if addresses.is_empty() { RESPONSE_FLAGS | NO_SUCH_NAME } else { RESPONSE_FLAGS };
        let mut message = self.id.to_vec();
        // The flags, and the numbers of questions, answers, authority records and additional records.
        message.extend([flags, 1, answers.len() as u16, 0, 0].map(u16::to_be_bytes).as_flattened());
        message.extend(self.question);
        for answer in answers {
            message.extend([NAME_OF_QUESTION, self.record_type, CLASS_INTERNET].map(u16::to_be_bytes).as_flattened());
            message.extend(TIME_TO_LIVE_SECONDS.to_be_bytes());
            message.extend((answer.len() as u16).to_be_bytes());
            message.extend(answer);
        }
        message
    }
}

#[cfg(test)]
mod tests {
    use super::{MAX_MESSAGE_BYTES, Query};

    fn query_for_ipv6(labels: &[&str]) -> Vec<u8> {
        let mut message = vec![7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in labels {
            message.push(label.len() as u8);
            message.extend(label.bytes());
        }
        message.extend([0, 0, 28, 0, 1]);
        message
    }

    #[test]
    fn a_query_that_is_cut_short_is_ignored() {
        let message = query_for_ipv6(&["API", "example", "com"]);
        assert_eq!(Query::parse(&message).unwrap().name, "api.example.com");
        assert!((0..message.len()).all(|length| Query::parse(&message[..length]).is_none()));
    }

    #[test]
    fn a_label_cannot_smuggle_in_other_syntax() {
        for label in ["a.b", "a\0", "a\r\n", "a:1", "a@b"] {
            assert!(Query::parse(&query_for_ipv6(&[label, "com"])).is_none(), "{label:?}");
        }
    }

    #[test]
    fn the_longest_response_fits_one_message() {
        let label = "x".repeat(63);
        let message = query_for_ipv6(&[&label, &label, &label, &label[..61]]);
        let response = Query::parse(&message).unwrap().response(&["::1".parse().unwrap(); 100]);
        assert!(response.len() > message.len() && response.len() <= MAX_MESSAGE_BYTES);
    }
}
