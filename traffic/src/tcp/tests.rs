//! Whole flows on loopback. Faults come from a relay between the two ends.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Barrier, Mutex};

use fleet_platform::tcp;
use fleet_proto::observation::Fact;
use fleet_proto::{Flow, ListenRange};
use proptest::test_runner::{Config, RngSeed};
use stress_kernels::Supervisor;

use super::endpoint::Endpoint;
use super::*;
use crate::Rendezvous;
use crate::secret::Secret;

/// The settings of a property test that tries the same cases every time.
pub(super) fn seeded() -> Config {
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(15),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Stands in for the agent. The closure is given this end's address, and gives both.
struct Agent<F>(F);

impl<F: Sync> Supervisor for Agent<F> {
    fn elapsed(&self) -> Duration {
        Duration::ZERO
    }

    fn alive(&self) {}

    fn observe(&self, _: Fact) {}

    fn temperature(&self, _: Duration) -> Option<i32> {
        None
    }
}

impl<F: Fn(String) -> Vec<String> + Sync> Rendezvous for Agent<F> {
    fn meet(&self, address: String) -> Vec<String> {
        self.0(address)
    }
}

fn flow() -> Flow {
    Flow {
        port: "lo".into(),
        address: "127.0.0.1/8".into(),
        partner_address: "127.0.0.1".into(),
        duration_ms: 100,
        streams: 2,
        listen: "21000-21999".parse().ok(),
        ..Flow::default()
    }
}

fn run_end(
    flow: &Flow,
    index: usize,
    meet: impl Fn(String) -> Vec<String> + Sync,
) -> Result<FlowResult, Ending> {
    run(&FlowEnd {
        flow,
        index,
        seed: 7,
        gpu: None,
        agent: &Agent(meet),
    })
}

/// Runs both ends. `meddle` sees where the second listens, and may change what the first is told.
fn run_pair(flow: &Flow, meddle: impl Fn(&mut Endpoint) + Sync) -> [FlowResult; 2] {
    let addresses = Mutex::new(vec![String::new(); 2]);
    let both_ready = Barrier::new(2);
    let member = |index: usize| {
        run_end(flow, index, |address| {
            let mut endpoint = Endpoint::parse(&address).unwrap();
            if index == 1 {
                meddle(&mut endpoint);
            }
            addresses.lock().unwrap()[index] = endpoint.to_string();
            both_ready.wait();
            addresses.lock().unwrap().clone()
        })
    };
    thread::scope(|scope| {
        let threads = [0, 1].map(|index| scope.spawn(move || member(index)));
        threads.map(|thread| thread.join().unwrap().unwrap())
    })
}

/// What a relay does to a piece of data, given the bytes before it. False drops the connection.
type Fault = fn(usize, &mut [u8]) -> bool;

/// Puts a relay before `endpoint`, which applies `fault` to all that is sent there.
fn relay(endpoint: &mut Endpoint, fault: Fault) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let target = std::mem::replace(&mut endpoint.address, listener.local_addr().unwrap());
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect(target).unwrap();
            let near_copy = near.try_clone().unwrap();
            let far_copy = far.try_clone().unwrap();
            thread::spawn(move || pass_on(near, far, fault));
            thread::spawn(move || pass_on(far_copy, near_copy, |_, _| true));
        }
    });
}

fn pass_on(mut from: TcpStream, mut to: TcpStream, fault: Fault) {
    to.set_nodelay(true).unwrap();
    let mut buffer = vec![0; 1 << 16];
    let mut offset = 0;
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let piece = &mut buffer[..length];
        if !fault(offset, piece) || to.write_all(piece).is_err() {
            break;
        }
        offset += length;
    }
    to.shutdown(Shutdown::Write).ok();
}

fn clean_transfer(result: &FlowResult) -> &Transfer {
    assert_eq!(result.problem(), Problem::None, "{result:?}");
    let transfer = result.host_memory.as_ref().unwrap();
    assert_eq!(transfer.wrong, 0);
    assert!(transfer.planted > 0, "{transfer:?}");
    assert_eq!(transfer.planted_caught, transfer.planted);
    assert!(transfer.bytes > 0 && transfer.ns > 0, "{transfer:?}");
    transfer
}

#[test]
fn a_sound_flow_is_checked_and_measured_both_ways() {
    for result in run_pair(&flow(), |_| {}) {
        let transfer = clean_transfer(&result);
        assert!(result.latency_ns.unwrap() > 0);
        assert!(transfer.sent_packets > transfer.retransmitted_packets);
        for busy in [transfer.sending_busy, transfer.receiving_busy] {
            assert!(busy.is_none_or(|share| (0.0..=1.0).contains(&share)));
        }
    }
}

#[test]
fn the_cap_holds_over_all_streams_and_the_shortest_flow_has_its_planted_error() {
    for (max_mbit_per_s, duration_ms) in [(40, 200), (1, 1), (1, 0)] {
        let flow = Flow {
            max_mbit_per_s,
            duration_ms,
            streams: 8,
            ..flow()
        };
        for result in run_pair(&flow, |_| {}) {
            let transfer = clean_transfer(&result);
            assert!(
                transfer.bytes * 8000 <= max_mbit_per_s * transfer.ns,
                "{transfer:?}"
            );
            let allowed_bytes = (max_mbit_per_s * 125 * duration_ms).max(1024);
            assert!(transfer.checked * 8 <= allowed_bytes, "{transfer:?}");
        }
    }
}

#[test]
fn strangers_get_nothing_and_do_not_disturb_the_flow() {
    let strangers = Mutex::new(Vec::new());
    let results = run_pair(&flow(), |endpoint| {
        let mut strangers = strangers.lock().unwrap();
        let connect = || TcpStream::connect(endpoint.address).unwrap();
        strangers.extend((0..100).map(|_| connect()));
        let wrong_secret = Message::Hello(Secret(1), 1).to_frame();
        for words in [&wrong_secret[..], &wrong_secret[..10], &[0x41; 500]] {
            let mut stranger = connect();
            stranger.write_all(words).unwrap();
            strangers.push(stranger);
        }
        // This one has the secret, and is at another address.
        let elsewhere = [127, 0, 0, 9].into();
        let mut stranger = tcp::start_connecting("lo", elsewhere, endpoint.address).unwrap();
        stranger.set_nonblocking(false).unwrap();
        stranger
            .write_all(&Message::Hello(endpoint.secret, 1).to_frame())
            .unwrap();
        strangers.push(stranger);
    });
    for result in &results {
        clean_transfer(result);
    }
    for mut stranger in strangers.into_inner().unwrap() {
        assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
    }
}

#[test]
fn damage_to_every_piece_is_counted_and_breaks_nothing() {
    let [first, second] = run_pair(&flow(), |endpoint| {
        relay(endpoint, |_, piece| {
            piece[piece.len() / 2] ^= 0x54;
            true
        });
    });
    clean_transfer(&first);
    assert_eq!(second.problem(), Problem::None);
    let transfer = second.host_memory.unwrap();
    assert!(transfer.wrong > 0 && !transfer.samples.is_empty());
    assert_eq!(transfer.planted_caught, transfer.planted);
}

#[test]
fn a_slow_link_ends_without_draining_the_senders_buffers() {
    let results = run_pair(&flow(), |endpoint| {
        relay(endpoint, |_, piece| {
            // 1 Mbit/s.
            thread::sleep(Duration::from_micros(8) * piece.len() as u32);
            true
        });
    });
    let transfer = clean_transfer(&results[1]);
    assert!(transfer.bytes * 8000 <= 2 * transfer.ns, "{transfer:?}");
    assert!(transfer.checked * 8 < 2 << 20, "{transfer:?}");
}

#[test]
fn a_stream_that_ends_early_has_broken_off_for_both_ends() {
    let flow = Flow {
        duration_ms: 20_000,
        ..flow()
    };
    for result in run_pair(&flow, |endpoint| {
        relay(endpoint, |offset, _| offset < 1 << 20)
    }) {
        assert_eq!(result.problem(), Problem::BrokeOff, "{result:?}");
    }
}

#[test]
#[ignore = "slow"]
fn data_that_stops_has_broken_off_for_both_ends() {
    let hold_up: Fault = |offset, _| {
        if offset > 100_000 {
            thread::sleep(Duration::from_secs(60));
        }
        true
    };
    for result in run_pair(&flow(), |endpoint| relay(endpoint, hold_up)) {
        assert_eq!(result.problem(), Problem::BrokeOff, "{result:?}");
    }
}

#[test]
fn a_refusal_in_one_direction_is_blocked_for_both_ends() {
    // A connection's own port is held, and nothing listens on it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let closed = holder.local_addr().unwrap();
    for result in run_pair(&flow(), |endpoint| endpoint.address = closed) {
        assert_eq!(result.problem(), Problem::Blocked, "{result:?}");
        assert_eq!(result.host_memory, None);
    }
}

#[test]
fn a_listener_that_lacks_our_secret_gets_no_data() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let (report, received) = std::sync::mpsc::channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            stream
                .write_all(&Message::Welcome(Secret(1)).to_frame())
                .ok();
            let mut bytes = Vec::new();
            stream.read_to_end(&mut bytes).ok();
            report.send(bytes.len()).ok();
        }
    });
    let [first, _] = run_pair(&flow(), |endpoint| endpoint.address = address);
    assert_eq!(first.problem(), Problem::Blocked);
    let most_bytes = received.try_iter().max().unwrap();
    assert_eq!(most_bytes, Message::Ping.to_frame().len());
}

#[test]
fn no_address_but_the_partners_is_dialled() {
    let bystander = TcpListener::bind("127.0.0.2:0").unwrap();
    let address: SocketAddr = bystander.local_addr().unwrap();
    let outcome = run_end(&flow(), 0, |own| vec![own, format!("{address} 1 plain")]);
    assert!(
        outcome
            .unwrap_err()
            .detail
            .contains("may only reach 127.0.0.1")
    );
    bystander.set_nonblocking(true).unwrap();
    assert!(bystander.accept().is_err());
}

#[test]
fn an_end_that_cannot_listen_has_a_fault_of_set_up() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().into();
    let range_in_use = Flow {
        listen: Some(ListenRange {
            first: port,
            last: port,
        }),
        ..flow()
    };
    let on_port = |name: &str| Flow {
        port: name.into(),
        ..flow()
    };
    for flow in [range_in_use, on_port("gone0"), on_port("")] {
        let ending = run_end(&flow, 0, |_| panic!("it must not meet")).unwrap_err();
        assert_eq!(ending.kind(), Kind::Setup, "{ending:?}");
        assert!(!ending.remedy.is_empty());
    }
}
