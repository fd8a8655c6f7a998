//! Whatever parses as a rate, size, time or percentage is shown in a form that parses to the same.
#![no_main]

use iofair::units::*;

libfuzzer_sys::fuzz_target!(|typed: &str| {
    match parse_speed(typed) {
        Ok(Speed::BytesPerSecond(bytes)) => {
            assert_eq!(parse_speed(&(show_size(bytes) + "/s")), Ok(Speed::BytesPerSecond(bytes)));
        }
        Ok(Speed::Iops(iops)) => assert_eq!(parse_speed(&format!("{iops}iops")), Ok(Speed::Iops(iops))),
        Ok(Speed::Zero) | Err(_) => {}
    }
    if let Ok(size) = parse_size(typed) {
        assert_eq!(parse_size(&show_size(size)), Ok(size));
    }
    if let Ok(time) = parse_time(typed) {
        assert_eq!(parse_time(&show_time(time)), Ok(time));
    }
    if let Ok(fraction) = parse_percent(typed) {
        assert!((0.0..=1.0).contains(&fraction));
        assert!(parse_percent(&show_percent(fraction)).is_ok_and(|shown| (shown - fraction).abs() < 1e-6));
    }
});
