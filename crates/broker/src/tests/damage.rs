//! A damaged file is quarantined and reported, and its intact content is kept.

use std::fs;

use tempfile::tempdir;

use super::fixture::*;

const FILE_NAMES: [&str; 2] = ["retained.sqlite", "sessions.sqlite"];
const MESSAGE_COUNT: u16 = 400;

#[tokio::test]
async fn damaged_file_is_quarantined_and_reported_and_its_intact_messages_are_kept() {
    let original = tempdir().unwrap();
    let broker = TestBroker::start(original.path());
    broker.connect("c").await.subscribe("a/#", 1).await;
    let mut publisher = broker.connect("").await;
    let payloads = Vec::from_iter((0..MESSAGE_COUNT).map(|number| format!("value {number:050}")));
    for (number, payload) in (1..).zip(&payloads) {
        publisher.publish(QOS_1 | RETAIN, &format!("a/{number:03}"), number, payload).await;
    }
    publisher.take_payloads().await;
    broker.stop().await;

    // Each edit, and the minimum number of messages that survive it.
    type Damage = fn(&mut Vec<u8>);
    let cases: [(Damage, u16); 5] = [
        (|content| content.clear(), 0),
        (|content| content.truncate(57), 0),
        (|content| content.truncate(content.len() - 5000), MESSAGE_COUNT / 2),
        (|content| content[..4096].fill(0), MESSAGE_COUNT),
        (
            |content| {
                let offset = content.windows(6).rposition(|window| window == b"value ").unwrap();
                content[offset + 9] ^= 1;
            },
            MESSAGE_COUNT - 1,
        ),
    ];
    for damaged_name in FILE_NAMES {
        for (case_index, (edit, min_count)) in cases.iter().enumerate() {
            let directory = tempdir().unwrap();
            for name in FILE_NAMES {
                let mut content = fs::read(original.path().join(name)).unwrap();
                if name == damaged_name {
                    edit(&mut content);
                }
                fs::write(directory.path().join(name), content).unwrap();
            }
            // The second start shows that the report and the salvaged content persist.
            TestBroker::start(directory.path()).stop().await;
            let broker = TestBroker::start(directory.path());
            let mut client = match damaged_name {
                "retained.sqlite" => broker.connect("").await.subscribe("a/#", 1).await,
                _ => broker.connect("c").await,
            };
            let received = client.take_payloads().await;
            let case = format!("{damaged_name}, case {case_index}, {} messages", received.len());
            assert!(received.len() >= usize::from(*min_count), "{case}");
            assert!(
                received.is_sorted() && received.iter().all(|payload| payloads.contains(payload)),
                "{case}"
            );
            let report = broker.telemetry.build_status_report();
            assert!(report.errors.is_empty(), "{case}");
            assert!(report.warnings.iter().any(|warning| warning.contains(damaged_name)), "{case}");
            broker.stop().await;
        }
    }
}

#[tokio::test]
async fn retained_messages_of_format_1_are_migrated() {
    let directory = tempdir().unwrap();
    let fixture_path =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/0.1.0/data/broker/retained.sqlite");
    fs::copy(fixture_path, directory.path().join("retained.sqlite")).unwrap();
    TestBroker::start(directory.path()).stop().await;
    let broker = TestBroker::start(directory.path());
    let (_, body) = broker.connect("").await.subscribe("état/#", 0).await.read_packet().await;
    assert_eq!(body, [&encode_string("état/door")[..], b"open"].concat());
    assert!(broker.telemetry.build_status_report().warnings.is_empty());
}
