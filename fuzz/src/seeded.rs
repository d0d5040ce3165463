//! Checks the properties on random mutations of the seeds. `TOOLWAY_SEED` sets the random seed, and `TOOLWAY_EFFORT`
//! multiplies the number of inputs.

use std::{env, ops::Range, panic::catch_unwind};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

/// The range of the token at `start`: a string, a word, a pair of brackets with its contents, or else one byte.
fn part_at(text: &[u8], start: usize) -> Range<usize> {
    let is_word = |byte: &&u8| byte.is_ascii_alphanumeric();
    let end = match text[start] {
        b'"' => (start + 1..text.len()).find(|at| text[*at] == b'"' && text[at - 1] != b'\\').map(|at| at + 1),
        b'{' | b'[' => {
            let mut at = start + 1;
            while at < text.len() && !matches!(text[at], b'}' | b']') {
                at = part_at(text, at).end;
            }
            Some(text.len().min(at + 1))
        }
        _ => Some(start + text[start..].iter().take_while(is_word).count().max(1)),
    };
    start..end.unwrap_or(text.len())
}

/// Picks a random part of `text`. It is usually a key or a value, so that most mutations leave JSON well-formed and
/// reach the code behind the parser.
fn some_part(text: &[u8], random: &mut StdRng) -> Range<usize> {
    let starts: Vec<_> = (1..text.len()).filter(|at| b"{[:,\t".contains(&text[at - 1])).collect();
    let start = starts.choose(random).copied().filter(|_| random.random_ratio(7, 8));
    part_at(text, start.unwrap_or_else(|| random.random_range(0..text.len())))
}

fn changed(seeds: &[&str], random: &mut StdRng) -> Vec<u8> {
    let mut text = seeds.choose(random).unwrap().as_bytes().to_vec();
    for _ in 0..random.random_range(1..4) {
        let other = seeds.choose(random).unwrap().as_bytes();
        let old = some_part(&text, random);
        let new = &other[some_part(other, random)];
        let new = match random.random_range(0..10) {
            0 => vec![random.random()],
            1 => [&text[old.clone()], new].concat(),
            2 if old.len() < text.len() => Vec::new(),
            _ => new.to_vec(),
        };
        text.splice(old, new);
    }
    text
}

fn check(property: fn(&[u8]) -> bool, seeds: &str, cases: u64) {
    let number = |name| env::var(name).map_or(1, |number| number.parse().unwrap());
    let seeds = seeds.lines().collect::<Vec<_>>();
    let cases = cases * number("TOOLWAY_EFFORT");
    let mut random = StdRng::seed_from_u64(number("TOOLWAY_SEED"));
    let inputs = seeds.iter().map(|seed| seed.as_bytes().to_vec());
    let well_formed = inputs.chain((0..cases).map(|_| changed(&seeds, &mut random))).filter(|input| {
        catch_unwind(|| property(input)).unwrap_or_else(|_| panic!("with {}", String::from_utf8_lossy(input)))
    });
    let percent = 100 * well_formed.count() as u64 / cases;
    assert!((5..95).contains(&percent), "{percent}% of the inputs were well-formed");
}

#[test]
fn framing() {
    check(crate::framing, include_str!("../seeds/framing.txt"), 20_000);
}

#[test]
fn text_scanner() {
    check(crate::text_scanner, include_str!("../seeds/text_scanner.txt"), 5000);
}

#[test]
fn provider_streams() {
    check(crate::provider_streams, include_str!("../seeds/provider_streams.txt"), 3000);
}

#[test]
fn names() {
    check(crate::names, include_str!("../seeds/names.txt"), 20_000);
}

#[test]
fn schemas() {
    check(crate::schemas, include_str!("../seeds/schemas.txt"), 1500);
}

#[test]
fn import() {
    check(crate::import, include_str!("../seeds/import.txt"), 10_000);
}

#[test]
fn descriptions() {
    check(crate::descriptions, include_str!("../seeds/descriptions.txt"), 5000);
}

#[test]
fn requests() {
    check(crate::requests, include_str!("../seeds/requests.txt"), 10_000);
}
