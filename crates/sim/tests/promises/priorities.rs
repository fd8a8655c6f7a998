use iofair_sched::Priority;
use iofair_sim::{Client, DeviceModel, Scenario};

use crate::{MEASURED, SSD, assert_in, run};

#[test]
fn an_idle_group_costs_little_advances_and_takes_an_idle_disk() {
    let kinds = [Client::RAND, Client::SEQ, Client::WRITE, Client::DEEP];
    for device in [SSD, DeviceModel::HDD] {
        for (busy, idle) in kinds.iter().flat_map(|busy| [(busy, Client::WRITE), (busy, Client::DEEP)]) {
            let busy = Client { present: 0.0..12.0, ..busy.clone() };
            let mut scenario = Scenario::flat(device, [(100, busy), (100, idle)]);
            scenario.groups[1].settings.priority = Priority::Idle;
            let outcome = run(&scenario);
            let part = |group: usize, seconds| {
                outcome.served[group].mbps(&seconds) / scenario.solo_mbps(group, &(1.0..4.0)).unwrap()
            };
            assert_in("the busy group", part(0, 3.0..12.0), 0.9..);
            assert_in("the idle group", part(1, 3.0..12.0), 0.005..);
            assert_in("the idle group alone", part(1, 13.0..15.0), 0.9..);
        }
    }
}

#[test]
fn classes_go_in_order_whatever_their_weights() {
    for (top, winner) in [(Client::SEQ, 0), (Client { on_off: Some((0.001, 0.05)), ..Client::RAND }, 1)] {
        let mut scenario = Scenario::flat(SSD, [(1, top), (100, Client::SEQ), (10_000, Client::SEQ)]);
        scenario.groups[0].settings.priority = Priority::Realtime;
        scenario.groups[2].settings.priority = Priority::Idle;
        let outcome = run(&scenario);
        assert_in("the highest busy class", outcome.served[winner].mbps(&MEASURED) / 49.6, 0.85..);
        assert_in("the idle class", outcome.served[2].mbps(&MEASURED) / 49.6, 0.01..0.05);
    }
}
