use iofair_sim::{Client, DeviceModel, Scenario, lab};

use crate::{MEASURED, SSD, among, assert_in, judge, run, seconds};

#[test]
fn nobody_stalls_in_the_labs_mixes_on_flash() {
    for device in [SSD, DeviceModel::CLOUD] {
        for (name, clients) in lab::MIXES {
            let verdict = judge(&lab::mix(device, clients));
            assert_in(&format!("kept in {name}"), verdict.least_kept(), 0.9..);
            assert_in(&format!("the worst wait in {name}"), verdict.worst_wait(), ..=1.0);
        }
    }
}

#[test]
fn tenants_that_need_no_control_lose_nothing() {
    for device in [SSD, DeviceModel::CLOUD] {
        let verdict = judge(&lab::mix(device, &[lab::OLTP, lab::OLTP, lab::OLTP, lab::WEB]));
        assert_in("part of the throughput", verdict.unharmed().unwrap(), 0.95..);
    }
}

#[test]
fn huge_trims_do_not_stall_a_reader() {
    let trims = Client { request_bytes: 256 << 20, trims: true, ..Client::WRITE };
    let outcome = run(&Scenario::flat(SSD, [(100, Client::RAND), (100, trims)]));
    assert_in("the slowest read", outcome.served[0].worst_ms(&MEASURED), ..60.0);
    assert_in("trims a second", outcome.served[1].iops(&MEASURED), 5.0..);
}

#[test]
fn a_reader_that_turns_into_a_writer_stops_nobody() {
    for change in (0..40).map(|step| 0.2 + f64::from(step) * 0.02) {
        let mut scenario = among(DeviceModel::CLOUD, 100, Client::RAND, Client::WRITE);
        scenario.groups[0].client = Some(Client { becomes: Some((change, &Client::WRITE)), ..Client::RAND });
        let outcome = run(&scenario);
        assert!(seconds().all(|second| outcome.served.iter().all(|it| it.iops(&second) > 0.0)), "{change}");
    }
}
