use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn rates_mean_what_the_manual_says() {
    let bytes = [
        (
            10_000_000,
            &["10MB/s", "10 mb/s", "10MB", " 10 MB / sec ", "10MBps", "10_000kB/S", "10\u{a0}MB"][..],
        ),
        (10_485_760, &["10MiB/s", "10Mi", "10M", "10m", "10mib/s", "10M/s", "10240k"]),
        (1_610_612_736, &["1.5G", "1.50GiB/s"]),
        (1_153_434, &["1.1M"]),
        (512, &["512B/s", ".5K", "512 bytes/second"]),
    ];
    for (value, forms) in bytes {
        for form in forms {
            assert_eq!(parse_speed(form), Ok(Speed::BytesPerSecond(value)), "{form}");
        }
    }
    for (form, value) in [("500iops", 500), ("500 IOPS", 500), ("10k iops", 10_000), ("1.5Kiops", 1500)] {
        assert_eq!(parse_speed(form), Ok(Speed::Iops(value)), "{form}");
    }
}

#[test]
fn a_doubtful_rate_is_refused_with_a_form_that_works() {
    for (form, advice) in [
        ("100Mbps", r#""12.5MB/s""#),
        ("100mbps", r#""100MB/s""#),
        ("100MBPS", "bits"),
        ("10Mb/s", r#""1.25MB/s""#),
        ("8Mib/s", r#""1MiB/s""#),
        ("1Gbit/s", "bits"),
        ("500", r#""500iops""#),
        ("1,5M", r#""1.5M" or "15M""#),
        ("1,000,000iops", "comma"),
        ("1 000iops", "one number"),
        ("1e6B", "one number"),
        ("-1MB/s", "negative"),
        ("10MB/min", "unknown unit"),
        ("10é", "unknown unit"),
        ("0.5iops", "whole"),
        ("0.1B/s", "too small"),
        ("99999999P", "too large"),
        ("", "10MB/s"),
    ] {
        let error = parse_speed(form).unwrap_err().0;
        assert!(error.contains(advice), "{form}: {error}");
    }
}

#[test]
fn times_and_percentages_need_their_unit() {
    for (form, micros) in [("250us", 250), ("250 µs", 250), ("5MS", 5000), ("1.5s", 1_500_000), ("0", 0)] {
        assert_eq!(parse_time(form), Ok(Duration::from_micros(micros)), "{form}");
    }
    assert!(parse_time("5").unwrap_err().0.contains(r#""5ms""#));
    assert!(parse_time("5m").unwrap_err().0.contains(r#""5min""#));
    assert_eq!(parse_percent("90 %"), Ok(0.9));
    assert_eq!(parse_percent("100%"), Ok(1.0));
    for form in ["90", "0.9", "100.1%", "-5%"] {
        assert!(parse_percent(form).is_err(), "{form}");
    }
}

#[test]
fn figures_are_shown_briefly() {
    assert_eq!([show_size(10_000_000), show_size(3 << 29), show_size(0)], ["10MB", "1536MiB", "0B"]);
    assert_eq!([0.0, 999.7, 12_340_000.0].map(rough_bytes), ["0B", "1.00kB", "12.3MB"]);
    assert_eq!([0.000_25, 0.005, 1234.0].map(rough_time), ["250us", "5.00ms", "1234s"]);
    assert_eq!(grouped(10_000_005), "10,000,005");
    assert_eq!(show_percent(0.575), "57.5%");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_is_shown_reads_back(digits in 0u64..1 << 20, shift in 0u32..40, zeroes in 0u32..12) {
        for number in [digits << shift, digits * 10u64.pow(zeroes)] {
            prop_assert_eq!(parse_size(&show_size(number)), Ok(number));
            let time = Duration::from_nanos(number);
            prop_assert_eq!(parse_time(&show_time(time)), Ok(time));
        }
    }

    #[test]
    fn every_refusal_quotes_the_value(text in "[0-9.,_ ]{0,24}[kKMPibBopsµé%/ ]{0,6}") {
        let errors = [parse_speed(&text).err(), parse_size(&text).err(), parse_time(&text).err(), parse_percent(&text).err()];
        let quoted = format!("{text:?}");
        prop_assert!(errors.into_iter().flatten().all(|error| error.0.starts_with(&quoted)));
    }
}
