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

fn has_note(report: &Report, words: &str) -> bool {
    report.notes.iter().any(|note| note.contains(words))
}

#[test]
fn a_wrapped_time_lies_just_before_the_first_event() {
    for wrapped in ["1266874889.209551616", "18446744073.209551616"] {
        let text = format!(
            "8,0 0 1 0.000000000 1 Q R 8 + 8 [a]\n8,0 1 1 {wrapped} 2 Q W 8 + 8 [b]\n8,0 0 2 1.0 1 Q R 8 + 8 [a]"
        );
        let report = replay(&[("sda.txt", text.as_bytes())]);
        assert_eq!((totals(&report, "a"), totals(&report, "b")), ((8192, 2), (4096, 1)));
        assert_near(report.runs[0].total.seconds, 1.5, 0.01);
    }
}

#[test]
fn very_large_requests_are_zeroing_trims_or_reads_in_parts() {
    let text = b"8,0 0 1 0.0 1 Q WS 0 + 4194304 [zero]\n8,0 0 2 0.0 2 Q DS 0 + 8388607 [trim]\n8,0 0 3 0.0 3 Q R 0 + 163840 [read]";
    let report = replay(&[("sda.txt", text)]);
    assert_eq!(["zero", "trim", "read"].map(|name| totals(&report, name)), [(0, 1), (0, 1), (80 << 20, 3)]);
    assert!(has_note(&report, "as zeroing"));
}

#[test]
fn each_device_is_replayed_from_the_earliest_event_that_it_has() {
    let text = b"8,0 0 1 0.0 1 D R 8 + 8 (  120) [issued]\n8,0 0 2 0.1 0 C R 8 + 8 (   80) [0]\n\
        8,0 0 3 0.1 1 D R 36 (12 00 ..) [scsi_id]\n8,0 0 4 0.2 0 C R (12 00 ..) [0]\n8,0 0 0 0.2 0 m N bfq [x] idles\n\
        8,16 0 1 0.0 0 C WS 8 + 16 [0]\n8,16 0 2 0.1 0 C FN 0 [0]\n8,16 0 3 0.1 0 C WS 8 [0]\n\
        8,32 0 1 0.0 2 Q FWFS 8 + 24 [queued]\n";
    let report = replay(&[("disks.txt", text)]);
    assert_eq!(
        ["issued", "8,16", "queued"].map(|name| totals(&report, name)),
        [(4096, 1), (8192, 1), (12_288, 1)]
    );
    // With the two flushes.
    assert_eq!((report.runs[0].jobs.len(), report.runs[0].requests), (3, 5));
    assert!(has_note(&report, "8,16 has only completions"));
}

#[test]
fn a_request_that_passes_through_stacked_devices_counts_once() {
    let text = b"253,0 0 1 0.0 1 Q W 0 + 8 [db]\n8,1 0 1 0.0 1 A W 384 + 8 <- (253,0) 0\n\
        8,0 0 2 0.0 1 A W 2432 + 8 <- (8,1) 384\n8,0 0 3 0.0 1 Q W 2432 + 8 [db]\n";
    let report = replay(&[("disks.txt", text)]);
    assert_eq!(totals(&report, "db"), (4096, 1));
    assert!(has_note(&report, "253,0 is left out"));
}

#[test]
fn each_disk_of_a_public_trace_is_a_tenant() {
    let msr = "128100000000000000,web,0,Read,65536,4096,120\n128100000005000000,web,1,Write,0,8192,310\n\
        128100000020000000,web,0,Write,1024,512,90\n";
    let alibaba =
        "7,R,65536,4096,1577800000000000\n12,W,0,8192,1577800000500000\n7,W,1024,512,1577800002000000\n";
    for (header, rows, names) in [
        ("Timestamp,Hostname,DiskNumber,Type,Offset,Size,ResponseTime\n", msr, ["web_0", "web_1"]),
        ("device_id,opcode,offset,length,timestamp\n", alibaba, ["disk7", "disk12"]),
    ] {
        let headed = format!("{header}{rows}");
        let numbered: String = headed.lines().map(|line| format!("0,{line}\n")).collect();
        let saved =
            format!("\u{feff}sep=;\r\n\"{}\";;\r\n", headed.replace(',', "\";\"").replace('\n', "\"\r\n\""));
        for text in [rows, &headed, &format!("{headed}{header}"), &numbered, &saved] {
            let report = replay(&[("trace.csv", text.as_bytes())]);
            assert_eq!(names.map(|name| totals(&report, name)), [(4608, 2), (8192, 1)], "{text}");
            assert_near(report.runs[0].total.seconds, 2.0, 0.01);
        }
    }
}

#[test]
fn every_request_of_a_long_trace_with_many_tenants_is_replayed() {
    let disk_of = |row: u64| if row.is_multiple_of(10) { row / 10 % 100 } else { 0 };
    let rows: String =
        (0..5000).map(|row| format!("{},R,{},512,{}\n", disk_of(row), row * 512, row * 100)).collect();
    let report = replay(&[("trace.csv", rows.as_bytes())]);
    assert_eq!(
        (report.runs[0].jobs.len(), totals(&report, "disk0").1, totals(&report, "disk99").1),
        (100, 4505, 5)
    );

    let lines: String = (0..70).map(|process| format!("8,0 0 1 0.0 1 Q R 8 + 8 [p{process}]\n")).collect();
    let report = replay(&[("sda.txt", lines.as_bytes())]);
    assert_eq!(totals(&report, "(others)").1, 7);
    assert!(has_note(&report, "first 63 tenants"));
}
