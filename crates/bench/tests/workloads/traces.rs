//! Recorded traffic is replayed with its sizes and its timing.

use iofair_bench::Report;

use crate::{assert_near, job, read_files, simulate, totals};

fn replay(files: &[(&str, &[u8])]) -> Report {
    let (workload, _folder) = read_files(files);
    simulate(workload.unwrap())
}

const IOLOG_2: &[u8] = b"fio version 2 iolog\n/dev/sdz add\n/dev/sdz open\n/dev/sdz read 0 4096\n\
    /dev/sdz wait 2000000 0\n/dev/sdz write 8192 65536\n/dev/sdz sync 0 0\n/dev/sdz close\n";
const IOLOG_3: &[u8] = b"fio version 3 iolog\n0 a file add\n5 a file open\n1000000 a file read 0 4096\n\
    3000000 a file write 8192 65536\n3000100 a file close\n";

#[test]
fn both_iologs_keep_their_times() {
    for log in [IOLOG_2, IOLOG_3] {
        let report = replay(&[("db.log", log)]);
        assert_eq!(totals(&report, "db"), (69_632, 2));
        assert_near(report.runs[0].total.seconds, 2.0, 0.01);
    }
}

#[test]
fn a_job_can_speed_a_trace_up_and_repeat_it() {
    let report = replay(&[
        ("a.fio", b"[a]\nread_iolog=db.log\nreplay_time_scale=400\nloops=3\nfsync=1"),
        ("db.log", IOLOG_3),
    ]);
    assert_eq!(totals(&report, "a"), (3 * 69_632, 6));
    assert_near(report.runs[0].total.seconds, 1.5, 0.01);
    assert_eq!(report.ignored[0].option, "fsync");
}

#[test]
fn each_process_of_blkparse_is_a_job_and_each_request_counts_once() {
    let text = b"  8,0 1 1 0.000000000 697 Q R 2048 + 8 [cat]\n  8,0 1 2 0.000001000 697 G R 2048 + 8 [cat]\n\
        8,0 1 3 0.000002000 697 D R 2048 + 8 [cat]\n8,0 1 4 0.000200000 0 C R 2048 + 8 [0]\n\
        8,0 0 5 0.500000000 9 Q WS 1900000000 + 256 [kworker/0:1]\n8,0 0 6 0.600000000 9 Q FWS [kworker/0:1]\n\
        CPU0 (8,0):\n Reads Queued: 1, 4KiB\t Writes Queued: 1, 128KiB\n";
    let report = replay(&[("sda.txt", text)]);
    assert_eq!((totals(&report, "cat"), totals(&report, "kworker/0:1")), ((4096, 1), (128 << 10, 1)));
    assert_eq!(report.runs[0].requests, 3);
}

#[test]
fn iofair_traces_keep_their_groups_and_may_step_back_in_time() {
    let text = br#"{"iofair_trace":1}
        {"time_seconds":6.0,"group":"db","volume":"db","op":"read","offset_bytes":0,"size_bytes":4096,"failed":false}
        {"lost":12}
        {"time_seconds":5.0,"group":"batch/backup","volume":"b","op":"write","offset_bytes":512,"size_bytes":1024}
        {"time_seconds":5.5,"group":"batch/backup","volume":"b","op":"zero","offset_bytes":0,"size_bytes":4000000000}"#;
    let report = replay(&[("trace.json", text)]);
    assert_eq!((totals(&report, "db"), totals(&report, "batch/backup")), ((4096, 1), (1024, 2)));
    assert_eq!(job(&report.runs[0], "batch/backup").group, "batch/backup");
    assert_near(report.runs[0].total.seconds, 1.0, 0.01);
    assert!(report.notes[0].starts_with("12 requests were lost"));
}

#[test]
fn decisions_in_a_trace_are_passed_over() {
    let text = br#"{"iofair_trace":2}
        {"decision":"round","time_seconds":0.0,"disk":"sda","group":null,"seconds":0.2,"reason":null,"for_group":null}
        {"decision":"held","time_seconds":1.0,"group":"web","seconds":0.1,"reason":"turn","for_group":"db"}
        {"lost_decisions":12}
        {"time_seconds":6.0,"group":"db","volume":"db","op":"read","offset_bytes":0,"size_bytes":4096}"#;
    let report = replay(&[("trace.json", text)]);
    assert_eq!((totals(&report, "db"), report.runs[0].jobs.len()), ((4096, 1), 1));
    assert!(report.notes.iter().all(|note| !note.contains("lost")));
}
