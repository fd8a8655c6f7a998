//! Reads fio's iologs, blkparse's text, the public CSV traces and iofair's own.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| iofair_fuzz::read_and_simulate("trace", data));
