//! The handshake, frame and header decoders. Run with `cargo fuzz run decoders` in `popdist/`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| popdist::fuzzing::decode(bytes));
