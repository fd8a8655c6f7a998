//! The names of fio's options, and why those that have no effect here have none.

const ON_SCRATCH: &str = "only a scratch file is used";
pub const OF_AN_ENGINE: &str = "it belongs to an engine of fio's, and only a scratch file is used";
pub const UNCACHED: &str = "all I/O is direct, except that of jobs that write under bench --cgroups";

/// Only for messages: `Draft::apply` decides what is read.
const APPLIED: &str = "name numjobs iodepth ioengine direct buffered rw readwrite rwmixread rwmixwrite \
    percentage_random bs blocksize bsrange bssplit blockalign filename size filesize nrfiles io_size offset \
    offset_increment number_ios loops runtime timeout time_based ramp_time startdelay stonewall wait_for exitall \
    rate rate_iops rate_min rate_iops_min rate_process thinktime thinktime_blocks thinktime_iotime flow flow_id \
    fsync fdatasync end_fsync sync prio prioclass cgroup cgroup_weight read_iolog replay_no_stall \
    replay_time_scale kb_base zonemode include";

const IGNORED: [(&str, &str); 9] = [
    ("no command is ever run", "exec_prerun exec_postrun"),
    (
        ON_SCRATCH,
        "directory opendir filename_format unique_filename lockfile filetype openfiles file_service_type \
        fallocate overwrite file_append fill_device fill_fs unlink unlink_each_loop create_serialize \
        create_fsync create_on_open create_only allow_file_create allow_mounted_write replay_redirect \
        ioscheduler cgroup_nodelete uid gid",
    ),
    (
        OF_AN_ENGINE,
        "uri clustername rbdname pool clientname conf busy_poll touch_objects rbd_encryption_format \
        rbd_encryption_passphrase libblkio_driver libblkio_path libblkio_pre_connect_props libblkio_num_entries \
        libblkio_queue_size libblkio_pre_start_props libblkio_vectored libblkio_write_zeroes_on_trim \
        libblkio_wait_mode libblkio_force_enable_completion_eventfd initiator nfs_url volume brick \
        single_instance cont chunk_size chunck_size object_class svcl https http_host http_user http_pass \
        http_s3_key http_s3_keyid http_s3_security_token http_swift_auth_token http_s3_region \
        http_s3_sse_customer_key http_s3_sse_customer_algorithm http_s3_storage_class http_mode http_verbose \
        http_object_mode namenode hostname port hdfsdirectory hdfs_use_direct gpu_dev_id gpu_dev_ids cuda_io \
        rocm_io skip_bad readfua writefua write_mode read_mode verify_mode verify_bytchk cmd_type cdb_len deac \
        md_per_io_size pi_act pi_chk apptag apptag_mask sg_write_mode stream_id xnvme_be xnvme_mem xnvme_async \
        xnvme_sync xnvme_admin xnvme_dev_nsid xnvme_dev_subnqn xnvme_iovec serverip direct_write_to_pmem \
        busy_wait_polling no_completion_thread spdk_conf spdk_json_conf spdk_mem spdk_single_seg",
    ),
    (UNCACHED, "invalidate pre_read fadvise_hint sync_file_range uncached end_syncfs"),
    (
        "the report has one form, and no logs are written",
        "description group_reporting new_group stats unit_base significant_figures percentile_list \
        clat_percentiles lat_percentiles slat_percentiles block_error_percentiles unified_rw_reporting \
        disk_util disable_lat disable_clat disable_slat disable_bw disable_bw_measurement gtod_reduce gtod_cpu \
        clocksource job_start_clock_id per_job_logs write_bw_log write_lat_log write_iops_log write_hist_log \
        write_iolog bwavgtime iopsavgtime log_entries log_avg_msec log_hist_msec log_hist_coarseness \
        log_max_value log_window_value log_offset log_prio log_issue_time log_compression log_compression_cpus \
        log_store_compressed log_unix_epoch log_alternate_epoch log_alternate_epoch_clock_id error_dump",
    ),
    (
        "writes send noise, and nothing is read back to check it",
        "verify do_verify verify_only verify_interval verify_offset verify_pattern verify_pattern_interval \
        verify_fatal verify_dump verify_async verify_async_cpus verify_backlog verify_backlog_batch \
        verify_state_load verify_state_save verify_header_seed verify_write_sequence verify_policy verifysort \
        verifysort_nr experimental_verify trim_percentage trim_verify_zero trim_backlog trim_backlog_batch \
        zero_buffers refill_buffers scramble_buffers buffer_pattern buffer_compress_percentage \
        buffer_compress_chunk dedupe_percentage dedupe_mode dedupe_working_set_percentage dedupe_global",
    ),
    (
        "iofair's own engine sends the requests, from one thread",
        "thread threads nice cpumask cpus_allowed cpus_allowed_policy numa_cpu_nodes numa_mem_policy mem iomem \
        mem_align iomem_align hugepage_size thp lockmem io_submit_mode iodepth_batch iodepth_batch_submit \
        iodepth_batch_complete iodepth_batch_complete_min iodepth_batch_complete_max iodepth_low \
        serialize_overlap userspace_reap libaio_vectored hipri hipri_percentage nowait atomic fixedbufs \
        registerfiles sqthread_poll sqthread_poll_cpu nonvectored force_async thinktime_spin thinkcycles \
        flow_sleep flow_watermark continue_on_error ignore_error exitall_on_error",
    ),
    (
        "random offsets are uniform and independent, with a seed of their own",
        "norandommap softrandommap randrepeat allrandrepeat randseed random_generator random_distribution \
        random_sequence_stride sprandom spr_cs spr_num_regions spr_op",
    ),
    (
        "not supported",
        "rw_sequencer rwmixcycle bs_unaligned blocksize_unaligned bs_is_seq_rand offset_align ramp_size \
        percentage_sequential write_barrier write_hint priohint cmdprio cmdprio_class cmdprio_hint \
        cmdprio_percentage cmdprio_bssplit exit_what profile comm rate_cycle ratecycle rate_ignore_thinktime \
        thinktime_blocks_type max_latency latency_target latency_window latency_percentile latency_run ss \
        ss_dur ss_ramp ss_interval steadystate steadystate_duration steadystate_ramp_time \
        steadystate_check_interval read_iolog_chunked replay_scale replay_align replay_skip \
        merge_blktrace_file merge_blktrace_scalars merge_blktrace_iters zonesize zonecapacity zonerange \
        zoneskip read_beyond_wp max_open_zones job_max_open_zones ignore_zone_limits zone_reset_threshold \
        zone_reset_frequency num_range fdp fdp_pli fdp_pli_select dataplacement data_placement plids \
        plid_select dp_scheme write_zone_remainder recover_zbd_write_error",
    ),
];

pub fn is_among(name: &str, names: &str) -> bool {
    names.split_whitespace().any(|known| known == name)
}

/// Why an option is ignored, if it is one that fio knows and iofair does not act on.
pub fn why_ignored(option: &str) -> Option<&'static str> {
    IGNORED.iter().find(|(_, names)| is_among(option, names)).map(|(reason, _)| *reason)
}

/// The option that `typed` is most likely a slip for.
pub fn nearest_option(typed: &str) -> Option<&'static str> {
    nearest_among(typed, [APPLIED].into_iter().chain(IGNORED.map(|(_, names)| names)))
}

pub fn is_option(name: &str) -> bool {
    is_among(name, APPLIED) || why_ignored(name).is_some()
}

pub fn nearest_among(typed: &str, lists: impl IntoIterator<Item = &'static str>) -> Option<&'static str> {
    let typed: String = typed.chars().take(64).collect();
    let known = lists.into_iter().flat_map(str::split_whitespace);
    let (distance, name) =
        known.map(|name| (strsim::osa_distance(&typed, name), name)).min_by_key(|pair| pair.0)?;
    (distance <= name.len().div_ceil(3).min(3)).then_some(name)
}
