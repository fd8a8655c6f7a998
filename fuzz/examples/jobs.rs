//! Reads fio job files.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| iofair_fuzz::read_and_simulate("jobs.fio", data));
