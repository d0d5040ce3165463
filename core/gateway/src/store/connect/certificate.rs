//! Parses the fields of an X.509 certificate (RFC 5280, section 4.1) that libpq's rules need and rustls does not
//! expose.

use std::{net::IpAddr, ops::RangeInclusive};

use rustls::pki_types::UnixTime;

// DER tags, and the complete encodings of two object identifiers.
const VERSION: u8 = 0xa0;
const EXTENSIONS: u8 = 0xa3;
const DNS_NAME: u8 = 0x82;
const IP_ADDRESS: u8 = 0x87;
const COMMON_NAME: &[u8] = &[6, 3, 0x55, 4, 3];
const SUBJECT_ALT_NAME: &[u8] = &[6, 3, 0x55, 0x1d, 0x11];

pub(super) struct Certificate {
    pub(super) is_self_issued: bool,
    /// In seconds since 1970.
    validity: RangeInclusive<i64>,
    common_name: Option<Vec<u8>>,
    dns_names: Vec<Vec<u8>>,
    addresses: Vec<Vec<u8>>,
}

/// The DER encoding of each member of a sequence.
fn members(der: &[u8]) -> Option<Vec<Vec<u8>>> {
    yasna::parse_der(der, |reader| reader.collect_sequence_of(|member| member.read_der())).ok()
}

/// A DER value without its tag and length.
fn content(der: &[u8]) -> Option<Vec<u8>> {
    Some(yasna::parse_der(der, |reader| reader.read_tagged_der()).ok()?.value().to_vec())
}

fn unix_time(der: &[u8]) -> Option<i64> {
    yasna::parse_der(der, |reader| Ok(reader.read_utctime()?.datetime().unix_timestamp()))
        .or_else(|_| yasna::parse_der(der, |reader| Ok(reader.read_generalized_time()?.datetime().unix_timestamp())))
        .ok()
}

/// The value of the attribute or extension with this identifier. Both are sequences that start with their identifier
/// and end with their value.
fn value_of(identifier: &[u8], entries: &[Vec<u8>]) -> Option<Vec<u8>> {
    let entry =
        entries.iter().filter_map(|entry| members(entry)).find(|it| it.first().is_some_and(|id| id == identifier))?;
    content(entry.last()?)
}

impl Certificate {
    pub(super) fn parse(der: &[u8]) -> Option<Self> {
        let mut fields = members(members(der)?.first()?)?;
        fields.retain(|field| !field.starts_with(&[VERSION]));
        let [_serial, _algorithm, issuer, validity, subject, _key, optional @ ..] = &fields[..] else { return None };
        let [not_before, not_after] = &members(validity)?[..] else { return None };

        let mut attributes = Vec::new();
        for set in members(subject)? {
            attributes.extend(yasna::parse_der(&set, |reader| reader.collect_set_of(|it| it.read_der())).ok()?);
        }
        let extensions = match optional.iter().find(|field| field.starts_with(&[EXTENSIONS])) {
            Some(field) => members(&content(field)?)?,
            None => Vec::new(),
        };
        let names = match value_of(SUBJECT_ALT_NAME, &extensions) {
            Some(names) => members(&names)?,
            None => Vec::new(),
        };
        let names_of = |kind| {
            names.iter().filter(|name| name.starts_with(&[kind])).map(|name| content(name)).collect::<Option<_>>()
        };

        Some(Self {
            is_self_issued: issuer == subject,
            validity: unix_time(not_before)?..=unix_time(not_after)?,
            common_name: value_of(COMMON_NAME, &attributes),
            dns_names: names_of(DNS_NAME)?,
            addresses: names_of(IP_ADDRESS)?,
        })
    }

    pub(super) fn is_valid_at(&self, now: UnixTime) -> bool {
        self.validity.contains(&now.as_secs().cast_signed())
    }

    /// Whether the certificate is for this host. As in libpq, the common name counts only if there is no subject
    /// alternative name of the host's kind, which is a DNS name or an IP address.
    pub(super) fn is_for_host(&self, host: &str) -> bool {
        let (has_address, names_of_its_kind) = match host.parse() {
            Ok(IpAddr::V4(address)) => (self.addresses.contains(&address.octets().into()), &self.addresses),
            Ok(IpAddr::V6(address)) => (self.addresses.contains(&address.octets().into()), &self.addresses),
            Err(_) => (false, &self.dns_names),
        };
        let common_name = if names_of_its_kind.is_empty() { self.common_name.as_ref() } else { None };
        has_address || self.dns_names.iter().chain(common_name).any(|name| name_matches(name, host))
    }
}

/// Whether a name in a certificate matches the host. A leading `*` matches exactly one label.
fn name_matches(name: &[u8], host: &str) -> bool {
    match (name.strip_prefix(b"*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => !label.is_empty() && domain.eq_ignore_ascii_case(rest.as_bytes()),
        _ => name.eq_ignore_ascii_case(host.as_bytes()),
    }
}
