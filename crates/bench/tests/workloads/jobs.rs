//! What fio's options do.

use iofair_bench::{Plan, builtin};

use crate::{assert_near, job, jobs, read_files, simulate, simulate_on, totals};

#[test]
fn a_job_does_as_much_as_its_options_say() {
    for (options, bytes, requests) in [
        ("size=1m", 1 << 20, 256),
        ("size=1m bs=64k numjobs=3 loops=2", 6 << 20, 96),
        ("size=1g io_size=2m bs=1m rw=randwrite", 2 << 20, 2),
        ("size=1m number_ios=10 rw=randrw iodepth=4 ioengine=libaio", 40_960, 10),
        ("size=1m rw=trim bs=128k", 0, 8),
        ("size=1m rw=trimwrite bs=128k", 1 << 20, 16),
        ("filesize=64k nrfiles=4 rw=read:-8k", 256 << 10, 64),
        ("size=64m bs=32m", 64 << 20, 2),
        ("size=4000 bs=1000 offset=7", 4000, 4),
    ] {
        assert_eq!(totals(&simulate(jobs(&format!("[a] {options}"))), "a"), (bytes, requests), "{options}");
    }
}

#[test]
fn rates_pauses_and_depth_set_the_speed() {
    // One synchronous read takes 0.18 ms on this disk, and it manages 40,500 a second.
    for (options, iops, tolerance) in [
        ("", 5560.0, 0.01),
        ("iodepth=${DEPTH} numjobs=4 ioengine=io_uring", 40_400.0, 0.02),
        ("iodepth=32 ioengine=psync", 5560.0, 0.01),
        ("rate_iops=500", 500.0, 0.01),
        ("rate=1m numjobs=2", 512.0, 0.01),
        ("rate_iops=2000 rate_process=poisson", 2000.0, 0.06),
        ("rw=randrw rate_iops=100,300", 400.0, 0.01),
        ("thinktime=1820", 500.0, 0.01),
        ("thinktime=8200us thinktime_blocks=10", 1000.0, 0.01),
    ] {
        let report = simulate(jobs(&format!("[a] rw=randread time_based runtime=1 {options}")));
        assert_near(job(&report.runs[0], "a").figures.iops, iops, tolerance);
    }
}

#[test]
fn block_sizes_follow_their_split() {
    for (options, mean) in
        [("bssplit=4k/75:64k/25", 19.0), ("bsrange=4k-12k", 8.0), ("rw=randrw rwmixread=25 bs=4k,8k", 7.0)]
    {
        let (bytes, requests) = totals(&simulate(jobs(&format!("[a] number_ios=5000 {options}"))), "a");
        assert_near(bytes as f64 / requests as f64, mean * 1024.0, 0.05);
    }
}

#[test]
fn lists_are_split_as_fio_splits_them() {
    for (options, kib) in [
        ("bs=8k-64k", [8, 64]),
        ("bs=8k:64k", [8, 64]),
        ("bs=8k-16k-32k", [8, 16]),
        ("bs=8k-16k,32k", [8, 32]),
        ("bs=8k,16k,32k,64k", [8, 16]),
        ("bs=8k,", [8, 4]),
        ("bs=8k-", [8, 4]),
        ("bs=8k,,32k", [8, 4]),
        ("bs=32k bs=,8k,", [32, 8]),
        ("bs=(16384-8192):(4*4096)", [8, 16]),
        ("bsrange=,8k:8k", [4, 8]),
        ("bsrange=16k-16k,", [16, 4]),
        ("bssplit=,8k/100:16k/0", [4, 8]),
    ] {
        let size = |rw| totals(&simulate(jobs(&format!("[a] number_ios=1 rw={rw} {options}"))), "a").0 >> 10;
        assert_eq!(["read", "write"].map(size), kib, "{options}");
    }
    assert!(jobs("[a] bs=8k-64k").notes[0].contains("8k for reads and 64k for writes"));
}

#[test]
fn every_spelling_of_a_list_or_range_gives_the_same_job() {
    let job = |options| jobs(&format!("[a] rw=randrw\n{options}")).jobs.remove(0);
    for (spelling, plain) in [
        ("rate=1m-2m", "rate=1m,2m,2m"),
        ("rate_iops=100:200", "rate_iops=100,200"),
        ("rate_min=1m rate_min=,2m", "rate_min=1m,2m"),
        ("rate_iops_min=5-6", "rate_iops_min=5,6"),
        ("percentage_random=20-80", "percentage_random=20,80"),
        ("blockalign=8k:16k", "blockalign=8k,16k"),
        ("bsrange=64k:4k", "bsrange=4k-64k"),
        ("filesize=3m,1m", "filesize=2m"),
        ("startdelay=2:1", "startdelay=1-2"),
        ("startdelay=1s,2s", "startdelay=1-2"),
        ("iodepth=32-16", "iodepth=32"),
        ("size=1m:2m runtime=5-9 rwmixread=70,30", "size=1m runtime=5 rwmixread=70"),
        ("iodepth=$ncpus-$ncpus+3", "iodepth=3"),
    ] {
        let (mut job, plain) = (job(spelling), job(plain));
        job.place.clone_from(&plain.place);
        assert_eq!(job, plain, "{spelling}");
    }
    assert!(jobs("[a] iodepth=32-16").notes[0].contains("is 32, as in fio"));
}

#[test]
fn an_engine_that_only_names_a_transport_runs_with_a_note() {
    for (engine, own_option, depth) in [
        ("nbd", "uri=${UNSET}", 16),
        ("rbd", "pool=vms", 16),
        ("libblkio", "libblkio_driver=virtio-blk-vhost-user", 16),
        ("gfapi", "brick=b", 1),
        ("spdk_bdev", "log_flags=all", 16),
        ("external:/opt/engine.so", "anything=1", 16),
    ] {
        let workload = jobs(&format!("[a] {own_option} ioengine={engine} iodepth=16 size=1m"));
        assert_eq!(workload.jobs[0].depth, depth, "{engine}");
        assert!(workload.notes.iter().any(|note| note.contains(&format!("ioengine={engine} is ignored"))));
        assert!(own_option.starts_with(&workload.ignored[0].option), "{engine}");
        assert_eq!(totals(&simulate(workload), "a"), (1 << 20, 256), "{engine}");
    }
}

#[test]
fn flushes_cost_time_but_are_not_counted_as_iops() {
    let run = |options| simulate(jobs(&format!("[a] rw=randwrite size=400k {options}")));
    let (plain, flushed, at_end) = (run(""), run("fdatasync=1"), run("end_fsync=1"));
    assert_eq!([&plain, &flushed, &at_end].map(|report| report.runs[0].requests), [100, 200, 101]);
    assert_eq!(totals(&flushed, "a"), totals(&plain, "a"));
    assert!(flushed.runs[0].total.seconds > 3.0 * plain.runs[0].total.seconds);
}

#[test]
fn synchronous_writes_keep_their_depth_and_include_their_flush() {
    let run = |options| simulate(jobs(&format!("[a] rw=randwrite time_based runtime=1 {options}")));
    let [flushed, one, deep] = ["fdatasync=1", "sync=1", "sync=1 iodepth=32"].map(run);
    let [flushed, one, deep] = [&flushed, &one, &deep].map(|report| &job(&report.runs[0], "a").figures);
    assert_near(one.iops, flushed.iops, 0.02);
    assert_near(one.mean_seconds * one.iops, 1.0, 0.02);
    assert_near(deep.mean_seconds * deep.iops, 32.0, 0.02);
}

#[test]
fn jobs_that_follow_each_other_do_not_compete() {
    for order in ["stonewall", "wait_for=a", "startdelay=1100ms"] {
        let report =
            simulate(jobs(&format!("[global] bs=128k iodepth=4 time_based runtime=1 [a] [b] {order}")));
        let run = &report.runs[0];
        assert_near(job(run, "b").slowdown.unwrap(), 1.0, 0.01);
        assert_near(job(run, "b").promised_bytes_per_second, 496e6, 0.01);
        assert_near(run.total.bytes_per_second, 496e6, 0.01);
        assert_near(run.total.seconds, 2.0, 0.001);
    }
}

#[test]
fn a_ramp_is_not_counted_and_exitall_ends_the_others() {
    let report =
        simulate(jobs("[global] rate_iops=100 [a] ramp_time=1 runtime=2 [b] time_based runtime=20 exitall"));
    assert_eq!((totals(&report, "a").1, totals(&report, "b").1), (200, 300));
    assert!(report.notes.iter().all(|note| !note.contains("stopped")));
}

#[test]
fn the_limit_leaves_time_for_every_stage_and_says_so() {
    let report = simulate(jobs(
        "[global] rate_iops=10 time_based stonewall [a] runtime=1h [b] runtime=4 [c] runtime=1d",
    ));
    for (name, seconds) in [("a", 13.0), ("b", 4.0), ("c", 13.0)] {
        assert_near(job(&report.runs[0], name).figures.seconds, seconds, 0.001);
    }
    assert!(report.notes.iter().any(|note| note.contains("30 simulated seconds")));
    let late = simulate(jobs("[a] startdelay=60"));
    assert!(late.notes.iter().any(|note| note.contains("before job \"a\" began")));
}

#[test]
fn a_stage_that_is_cut_short_leaves_nothing_behind() {
    let plan = Plan::new(jobs("[a] iodepth=256 bs=1m [b] stonewall rw=randread"), None).unwrap();
    assert_near(job(&simulate_on("hdd", &plan, "none", 2.0).runs[0], "b").slowdown.unwrap(), 1.0, 0.1);
}

#[test]
fn a_slow_job_is_not_slowed_down_by_an_idle_disk() {
    let report = simulate(jobs("[a] rate=200k bs=1m time_based runtime=20"));
    assert_near(job(&report.runs[0], "a").slowdown.unwrap(), 1.0, 0.05);
}

#[test]
fn a_flow_keeps_its_jobs_in_step() {
    let report = simulate(jobs("[global] time_based runtime=1 [a] bs=1m flow=1 [b] flow=4"));
    assert_near(totals(&report, "b").1 as f64 / totals(&report, "a").1 as f64, 4.0, 0.02);
}

#[test]
fn only_the_parts_of_files_that_jobs_touch_take_space() {
    for (words, mib) in [
        ("[a] size=10m numjobs=3", 30),
        ("[global] size=10m filename=f [a] numjobs=3 [b] offset=5m", 15),
        ("[a] size=1m filename=f offset=1t offset_increment=1t numjobs=3", 3),
    ] {
        assert_eq!(Plan::new(jobs(words), None).unwrap().disk_bytes, mib << 20, "{words}");
    }
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let clean = "[global]\ninclude common.fio\n[a]\nrw=randrw\nruntime=30\nsize=1536m\n";
    let untidy = "\u{feff}; jobs\r\n[global] # all\r\n include common.fio\r\n[a]\r\nreadwrite = randrw ; mix\r\ntimeout=30sec\r\nSize=1.5g";
    let utf16: Vec<u8> = untidy.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let read = |bytes: &[u8]| {
        let mut job = read_files(&[("a.fio", bytes), ("common.fio", b"bs=8k")]).0.unwrap().jobs.remove(0);
        job.place.clear();
        job
    };
    assert_eq!(read(clean.as_bytes()).largest_read(), 8192);
    assert_eq!(read(untidy.as_bytes()), read(clean.as_bytes()));
    let pasted = "\u{a0}[global]\u{200e}\ninclude\u{a0}common.fio\n[a]\nrw\u{202f}=randrw\u{2060}\nrun\u{ad}time=30\nsize=1536m";
    assert_eq!(read(pasted.as_bytes()), read(clean.as_bytes()));
    assert_eq!(read(&utf16), read(clean.as_bytes()));
}

#[test]
fn every_option_without_effect_is_listed() {
    let workload = jobs("[a] direct=1 filename=/dev/sdz exec_prerun=true verify=md5 bs=4KiB");
    let options: Vec<&str> = workload.ignored.iter().map(|ignored| ignored.option.as_str()).collect();
    assert_eq!(options, ["filename", "exec_prerun", "verify"]);
    assert!(workload.notes.iter().any(|note| note.contains("bs=4KiB is 4000")));
}

#[test]
fn every_job_of_every_built_in_workload_runs() {
    for name in builtin::NAMES {
        let plan = Plan::new(builtin::named(name).unwrap(), None).unwrap();
        let report = simulate_on("lab-ssd", &plan, "none", 4.0);
        assert!(report.runs[0].jobs.iter().all(|(_, job)| job.figures.iops > 0.0), "{name}");
    }
}
