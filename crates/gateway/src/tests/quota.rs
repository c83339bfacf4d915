//! The series limits, and deletions that free them.

use tidemill_core::SECOND;

use super::fixture::{START, TestGateway, advance_time};

const CONFIG: &str = "gateway.series_per_site = 2";

#[tokio::test(start_paused = true)]
async fn deleted_series_frees_its_quota_unless_it_was_written_again() {
    let mut gateway = TestGateway::start(CONFIG);
    gateway.publish("tidemill/in/lab/dead/t", "1");
    advance_time(2 * SECOND).await;
    gateway.publish("tidemill/in/lab/alive/t", "1");
    assert!(gateway.recorder.iter().any(|recorder| recorder.needs_deletions));
    for series in ["lab/dead/t", "lab/alive/t"] {
        gateway.recorder.iter_mut().for_each(|recorder| recorder.forget_series(series, START + SECOND));
    }
    gateway.commit_messages(&[]);
    gateway.restart();
    gateway.publish("tidemill/in/lab/new", r#"{"a":1,"b":1}"#);
    assert_eq!(["lab/new/a", "lab/new/b"].map(|series| gateway.get_samples(series).len()), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn rejected_series_uses_no_quota() {
    let mut gateway = TestGateway::start(CONFIG);
    let long_name = "x".repeat(300);
    gateway.publish(&format!("tidemill/in/lab/{long_name}/online"), "true");
    gateway.publish("tidemill/in/lab/meter", &format!(r#"{{"{long_name}":1,"a":1,"b":1}}"#));
    assert_eq!(["lab/meter/a", "lab/meter/b"].map(|series| gateway.get_samples(series).len()), [1, 1]);
}
