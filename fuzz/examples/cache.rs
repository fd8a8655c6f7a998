//! Writes out a cache file. The input has its number of pages, the start of its header, and its first entries.
#![no_main]

use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use iofair_disk::Image;

const GIVEN_BYTES: usize = 256;
const HEADER_BYTES: usize = 32_768;
const IMAGE_BYTES: u64 = 1 << 20;

static IMAGE: LazyLock<Image> =
    LazyLock::new(|| Image::scratch(iofair_fuzz::file_in_memory(0), 0, IMAGE_BYTES).unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [pages, rest @ ..] = input else { return };
    let (header, entries) = rest.split_at(rest.len().min(GIVEN_BYTES));
    let file = iofair_fuzz::file_in_memory(usize::from(*pages) << 12);
    file.write_all_at(header, 0).unwrap();
    file.write_all_at(entries, HEADER_BYTES as u64).unwrap();
    if let Ok(bytes) = iofair_engine::fuzz::write_out(file, &IMAGE) {
        assert!(bytes <= u64::from(*pages) << 12, "it wrote more than it has");
    }
    assert_eq!(IMAGE.file.metadata().unwrap().len(), IMAGE_BYTES);
});
