#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| poprun_worker_fuzz::read_data("parquet", file));
