//! Reads fio's iologs, blkparse's text and iofair's own traces.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| iofair_fuzz::read_and_simulate("trace", data));
