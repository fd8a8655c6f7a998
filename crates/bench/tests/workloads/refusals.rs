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
        ("[a]\nbs=16k-4k", ":2", "use bsrange"),
        ("", "", "no jobs"),
        ("fio version 2 iolog\nf add\nf read 0 many", ":3", "the length \"many\""),
        ("fio version 3 iolog\n", "", "no requests"),
        ("8,0 1 1 0.0 7 Q R 8 + 8 [a]\n8,0 1 2 soon 7 Q R 8 + 8 [a]", ":2", "\"soon\""),
        ("8,0 1 1 0.0 7 Q R 8 + 8 [a]\r8,0 1 2 0.1 7 Q R 8 + 8 [a]", ":1", "carriage return"),
        ("[a]\nuri=${NOPE}\nioengine=nbd", ":3", "ioengine=nbd"),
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
const VALUES: &str =
    "0 1 2 3 100 1us 365d 4k 32m 64t 50% 1-4k 1/50:4k 0,1 a a/b read:-64t randrw:3 trimwrite write:64t";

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
