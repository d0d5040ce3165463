//! Decides which addresses belong to the public internet, following IANA's special-purpose address registries.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

const fn v4(a: u8, b: u8, c: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, 0), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

const RESERVED_V4: [Ipv4Net; 15] = [
    v4(0, 0, 0, 8),                                           // "this network"
    v4(10, 0, 0, 8),                                          // private
    v4(100, 64, 0, 10),                                       // carrier-grade NAT
    v4(127, 0, 0, 8),                                         // loopback
    v4(169, 254, 0, 16),                                      // link-local, where clouds keep instance metadata
    v4(172, 16, 0, 12),                                       // private
    v4(192, 0, 0, 24),                                        // protocol assignments
    v4(192, 0, 2, 24),                                        // documentation
    v4(192, 88, 99, 24),                                      // 6to4 relays
    v4(192, 168, 0, 16),                                      // private
    v4(198, 18, 0, 15),                                       // benchmarking
    v4(198, 51, 100, 24),                                     // documentation
    v4(203, 0, 113, 24),                                      // documentation
    v4(224, 0, 0, 3),                                         // multicast, reserved and broadcast
    Ipv4Net::new_assert(Ipv4Addr::new(168, 63, 129, 16), 32), // Azure's host agent
];

const GLOBAL_UNICAST: Ipv6Net = v6(0x2000, 0, 3);
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);
const RESERVED_V6: [Ipv6Net; 4] = [
    v6(0x2001, 0, 23),     // protocol assignments, Teredo among them
    v6(0x2001, 0xdb8, 32), // documentation
    v6(0x2002, 0, 16),     // 6to4
    v6(0x3fff, 0, 20),     // documentation
];

/// Whether an address is public. An IPv6 address that embeds an IPv4 address (mapped or NAT64) is judged by that
/// address.
pub(crate) fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !RESERVED_V4.iter().any(|net| net.contains(&address)),
        IpAddr::V6(address) if NAT64.contains(&address) => {
            let [.., a, b, c, d] = address.octets();
            is_public(Ipv4Addr::new(a, b, c, d).into())
        }
        IpAddr::V6(address) => {
            GLOBAL_UNICAST.contains(&address) && !RESERVED_V6.iter().any(|net| net.contains(&address))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::is_public;

    #[test]
    fn special_ranges_are_not_public_in_any_spelling() {
        let addresses = "0.0.0.0 10.1.2.3 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.9 169.254.169.254 \
            172.16.0.1 172.31.255.255 192.0.0.192 192.168.1.1 198.19.0.1 224.0.0.1 255.255.255.255 168.63.129.16 \
            :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1 \
            fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        for address in addresses.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
    }

    #[test]
    fn their_neighbours_are_public() {
        let addresses = "1.1.1.1 9.255.255.255 11.0.0.0 100.128.0.1 172.15.255.255 172.32.0.0 223.255.255.255 \
            ::ffff:1.1.1.1 64:ff9b::101:101 2606:4700::1111 2001:4860::1";
        for address in addresses.split_whitespace() {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }
}
