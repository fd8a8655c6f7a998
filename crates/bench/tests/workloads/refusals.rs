//! Bad input is refused with its file, line and cause, and none makes a panic or a hang.

use iofair_bench::{Plan, Simulator};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{read_files, simulate_on};

#[test]
fn an_error_gives_the_line_and_the_cause() {
    for (text, line, cause) in [
        ("[a]\niodpeth=4", ":2", "did you mean iodepth?"),
        ("bs=4k\n[a]", ":1", "outside any section"),
        ("[a]\n\nrw=sideways", ":3", "use read, write"),
        ("[a]\nioengine=rdma\nport=1", ":2", "ioengine=rdma"),
        ("[a]\nsize=${NOPE}", ":2", "NOPE is not set"),
        ("[a]\nnumjobs=1000000", ":2", "limit of 4096"),
        ("[a]\nsize=1p", ":2", "limit of 64t"),
        ("[a]\nsize=100", ":1", "give size a unit"),
        ("[a]\ninclude input", ":2", "cycle"),
        ("[a]\ninclude /", ":2", "not a regular file"),
        ("[a]\ncgroup=/", ":1", "names joined by /"),
        ("[a]\nnumjobs=4096\niodepth=4096", "", "past the limit of 32768"),
        ("[a]\nsize=1,5g", ":2", "no separators"),
        ("[a]\nnumber_ios=100,000", ":2", "no separators"),
        ("[a]\nbs=64k/4k", ":2", "put a comma"),
        ("[a]\nbs=,", ":2", "a number is missing"),
        ("[a]\nioengine=libaoi", ":2", "did you mean libaio?"),
        ("[a]\nioengine=null", ":2", "does no I/O"),
        ("[a]\nioengine=rbd\nrdbname=x", ":3", "did you mean rbdname?"),
        ("8,0 1 1 0.0 7 A R 8 + 8 <- (8,1) 0\n8,0 1 2 0.0 7 P N [a]", "", "Q, I, D or C"),
        ("8,0 1 1 0.0 7 Q R 8 [a]", "", "with sizes"),
        ("1.28166E+17,web,0,Read,0,512,9", ":1", "plain digits"),
        ("3,R,0,512,1\n3,R,\"65,536\",512,2", ":2", "6 fields, not 5"),
        ("3,R,0,512,1\n3,X,0,512,2", ":2", "column 2"),
        ("3,R,0,512,1\n3,R,0,512,1577808000000000", ":2", "limit of a year"),
        ("", "", "no jobs"),
        ("fio version 2 iolog\nf add\nf read 0 many", ":3", "the length \"many\""),
        ("fio version 3 iolog\n", "", "no requests"),
        ("8,0 1 1 0.0 7 Q R 8 + 8 [a]\n8,0 1 2 soon 7 Q R 8 + 8 [a]", ":2", "\"soon\""),
        ("8,0 1 1 0.0 7 Q R 8 + 8 [a]\r8,0 1 2 0.1 7 Q R 8 + 8 [a]", ":1", "carriage return"),
        ("[a]\nprogram=${NOPE}\nioengine=exec", ":3", "ioengine=exec"),
        ("{\"iofair_trace\":3}", ":1", "version 3"),
        ("{\"iofair_trace\":1}\n{\"op\":\"read\"}", ":2", "time_seconds is missing"),
        ("{\"iofair_trace\":1}\n{\"op\":", ":2", "iofair trace --json"),
    ] {
        let (workload, _folder) = read_files(&[("input", text.as_bytes())]);
        let error = workload.and_then(|workload| Plan::new(workload, None)).err().unwrap();
        assert!(
            error.place.ends_with(&format!("input{line}")) && error.cause.contains(cause),
            "{text:?}: {error}"
        );
    }
}

#[test]
fn any_other_file_is_told_the_formats_and_the_way_out() {
    let files: [(&[u8], &str); 12] = [
        (b"", "empty"),
        (b"; nothing yet\n", "empty"),
        (b"Dear colleague,\nthe disk is slow.\n[1]\n", "convert it"),
        (b"1000000 0 2048 16 1\n", "convert it"),
        (b"0,20941264,8192,W,0.551706\n", "convert it"),
        (b"10, 4096, 0, 4096, 0\n", "convert it"),
        (b"time,lba,size\n1,2,3\n", "convert it"),
        (b"{\n  \"fio version\": \"fio-3.33\"\n}\n", "convert it"),
        (b"[1, 2]\n", "convert it"),
        (b"[server]\ncolour_scheme = dark\n", "unknown option"),
        (b"\x1f\x8b\x08\0\0", "gunzip"),
        (b"\x07\x74\x61\x65\0\0\0\0", "blkparse -i"),
    ];
    for (bytes, way_out) in files {
        let cause = read_files(&[("input", bytes)]).0.unwrap_err().cause;
        for words in ["job file", "iolog", "blkparse", "MSR", "Alibaba", "iofair trace", way_out] {
            assert!(cause.contains(words), "{words} is not in: {cause}");
        }
    }
    let named = read_files(&[("a.fio", b"[a]\nread_iolog=b.gz"), ("b.gz", b"\x1f\x8b\x08\0")]).0.unwrap_err();
    assert!(named.place.ends_with("b.gz") && named.cause.contains("gunzip"), "{named}");
    assert!(
        read_files(&[("a.fio", b"; caf\xe9\n[caf\xe9]")])
            .0
            .unwrap_err()
            .to_string()
            .contains(":2: this line is not UTF-8")
    );
}

#[test]
fn a_profile_must_be_of_this_version_and_make_sense() {
    let good = r#"{"version": 1, "disk": "sda", "span_bytes": 1000000000, "read_bytes_per_second": 5e8,
        "write_bytes_per_second": 4e8, "read_iops": 40000, "read_latency_seconds": 0.0002,
        "sequential_latency_seconds": 0.0001}"#;
    let read = |text: &str| {
        let (_, folder) = read_files(&[("disk.json", text.as_bytes())]);
        Simulator::from_profile(&folder.path().join("disk.json")).err().map(|error| error.cause)
    };
    assert_eq!(read(good), None);
    for (from, to, cause) in
        [(": 1,", ": 2,", "version 2"), ("40000", "0", "read_iops is 0"), ("}", "", "not a profile")]
    {
        assert!(read(&good.replace(from, to)).unwrap().contains(cause), "{cause}");
    }
}

const KEYS: &str = "rw bs bsrange bssplit ba size filesize nrfiles io_size offset offset_increment numjobs iodepth \
    rate rate_iops rate_min thinktime thinktime_blocks thinktime_iotime startdelay ramp_time runtime time_based \
    stonewall exitall loops number_ios fsync end_fsync flow wait_for cgroup cgroup_weight prioclass percentage_random";
const VALUES: &str = "0 1 2 3 100 1us 365d 4k 32m 64t 50% 1-4k 1/50:4k 0,1 ,4k 1:2:3 a a/b read:-64t randrw:3 trimwrite write:64t";

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_is_accepted_runs_and_gives_numbers(
        settings in prop::collection::vec((
            prop::sample::select(vec!["[a]\n", "[b]\n", "", "", "", ""]),
            prop::sample::select(KEYS.split_whitespace().collect::<Vec<_>>()),
            prop::sample::select(VALUES.split_whitespace().collect::<Vec<_>>()),
        ), 1..30),
    ) {
        let plan = |text: &str| read_files(&[("a.fio", text.as_bytes())]).0.and_then(|jobs| Plan::new(jobs, None)).ok();
        let mut text = "[a]\n".to_owned();
        for (section, key, value) in settings {
            let longer = format!("{text}{section}{key}={value}\n");
            if plan(&longer).is_some_and(|plan| plan.workload.jobs.iter().all(|job| job.requests_at_once() <= 100)) {
                text = longer;
            }
        }
        for (name, job) in &simulate_on("sata-ssd", &plan(&text).unwrap(), "bfq", 0.01).runs[0].jobs {
            prop_assert!((job.figures.iops + job.promised_bytes_per_second).is_finite(), "{name} of {text}");
        }
    }
}
