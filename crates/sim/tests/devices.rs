//! The modelled disks against figures measured on `lab/slowdisk.c`, and their further behaviours.
#![cfg(test)]

use iofair_sim::{Bare, Client, Credits, DeviceModel, Figures, Host, Outcome, Scenario, Stalls};

fn alone(device: DeviceModel, client: Client, seconds: f64) -> Outcome {
    let scenario = Scenario { host: Host::default(), ..Scenario::flat(device, [(100, client)]) };
    scenario.run(Box::<Bare>::default(), seconds).unwrap()
}

fn mbps(device: DeviceModel, client: Client) -> f64 {
    alone(device, client, 4.0).total_mbps(&(1.0..4.0))
}

#[track_caller]
fn assert_near(got: f64, expected: f64, tolerance: f64) {
    assert!((got / expected - 1.0).abs() <= tolerance, "{got} is not {expected}");
}

#[test]
fn the_labs_disks_have_the_labs_speeds() {
    for (device, speeds) in [
        (DeviceModel::SLOW_SSD, [49.6, 40.3, 16.6, 2.2]),
        (DeviceModel::CLOUD, [62.5, 62.5, 6.15, 2.1]),
        (DeviceModel::HDD, [149.0, 149.0, 0.7, 0.7]),
    ] {
        for (client, speed) in
            [Client::SEQ, Client::WRITE, Client::DEEP, Client::RAND].into_iter().zip(speeds)
        {
            assert_near(mbps(device, client), speed, 0.05);
        }
    }
}

#[test]
fn reordering_speeds_up_a_deep_queue() {
    let reordering = DeviceModel::named("hdd-ncq").unwrap();
    assert!(mbps(reordering, Client::DEEP) > 2.0 * mbps(reordering, Client::RAND));
}

#[test]
fn burst_credits_run_out() {
    let device = DeviceModel {
        credits: Some(Credits { seconds: 2.0, baseline: 0.25, refill_seconds: 0.0 }),
        ..DeviceModel::CLOUD
    };
    let outcome = alone(device, Client::DEEP, 8.0);
    assert_near(outcome.total_mbps(&(0.0..2.0)), 6.15, 0.02);
    assert_near(outcome.total_mbps(&(4.0..8.0)), 6.15 / 4.0, 0.02);
}

#[test]
fn garbage_collection_stalls_writers() {
    let stalls = Some(Stalls { every_mib: 10.0, length_us: 26_000.0 });
    assert_near(mbps(DeviceModel { stalls, ..DeviceModel::SLOW_SSD }, Client::WRITE), 40.3 / 2.0, 0.2);
}

#[test]
fn a_fitted_model_gives_the_figures_it_was_fitted_to() {
    let large = Client { request_bytes: 1 << 20, ..Client::SEQ.at_depth(8) };
    let measure = |device| Figures {
        read_bytes_per_second: mbps(device, large.clone()) * 1e6,
        write_bytes_per_second: mbps(device, Client::WRITE) * 1e6,
        read_iops: mbps(device, Client::DEEP) * 1e6 / 4096.0,
        read_latency_seconds: 4096.0 / 1e6 / mbps(device, Client::RAND),
        sequential_latency_seconds: 4096.0 / 1e6 / mbps(device, Client { sequential: true, ..Client::RAND }),
    };
    let far_cloud = DeviceModel { read_us: 800.0, ..DeviceModel::CLOUD };
    for device in [DeviceModel::SATA_SSD, DeviceModel::CLOUD, far_cloud, DeviceModel::HDD] {
        let original = measure(device);
        let fitted = DeviceModel::fitted(original).unwrap();
        assert_eq!(fitted.seek_us > 0.0, device.seek_us > 0.0);
        let copy = measure(fitted);
        assert_near(copy.read_bytes_per_second, original.read_bytes_per_second, 0.05);
        assert_near(copy.write_bytes_per_second, original.write_bytes_per_second, 0.05);
        assert_near(copy.read_iops, original.read_iops, 0.4);
        assert_near(copy.read_latency_seconds, original.read_latency_seconds, 0.3);
    }
}

#[test]
fn a_seed_replays_a_run() {
    let speed = |seed| {
        let scenario = Scenario { seed, ..Scenario::flat(DeviceModel::NVME, [(100, Client::DEEP)]) };
        scenario.run(Box::<Bare>::default(), 0.1).unwrap().total_mbps(&(0.0..0.1))
    };
    assert_eq!(speed(1), speed(1));
    assert_ne!(speed(1), speed(2));
}
