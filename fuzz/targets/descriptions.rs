#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    toolway_fuzz::descriptions(input);
});
