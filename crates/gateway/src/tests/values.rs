//! Numbers that are ambiguous or too large for a double, and dry runs.

use super::fixture::{START, TestGateway, assert_contains};
use crate::{Settings, dry_run};

fn get_values(gateway: &TestGateway, series: &str) -> Vec<f64> {
    gateway.get_samples(series).into_iter().map(|(_, value)| value).collect()
}

#[tokio::test(start_paused = true)]
async fn ambiguous_comma_is_rejected_unless_the_mapping_settles_it() {
    for (config_toml, expected) in [
        ("", &[][..]),
        ("gateway.presets.tidemill.decimal = 'point'", &[1234.0]),
        (
            "[[mapping]]\ntopic = 'tidemill/in/{site}/{device}'\nfields = [{ path = 'p', decimal = 'comma' }]",
            &[1.234],
        ),
    ] {
        let mut gateway = TestGateway::start(config_toml);
        for text in ["987", "1,234.5", "21,5", "0,125", "1.234", "1,234"] {
            gateway.publish("tidemill/in/lab/meter", &format!(r#"{{"p":"{text}"}}"#));
        }
        assert_eq!(
            get_values(&gateway, "lab/meter/p"),
            [&[987.0, 1234.5, 21.5, 0.125, 1.234], expected].concat()
        );
        assert_eq!(gateway.rejection_reasons.concat().contains("set decimal = "), expected.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn integer_beyond_2_pow_53_is_stored_and_reported_as_rounded() {
    for (topic, template) in [
        ("tidemill/in/lab/meter", r#"{"count":N}"#),
        ("tidemill/in/lab/meter/count", "N"),
        ("tidemill/lines/lab", "meter count=Ni"),
    ] {
        let mut gateway = TestGateway::start("");
        gateway.publish(topic, &template.replace('N', "9007199254740992"));
        assert_eq!(gateway.get_warnings(), "");
        gateway.publish(topic, &template.replace('N', "9007199254740993"));
        assert_contains(
            &gateway.get_warnings(),
            r#""lab/meter/count" are beyond 2^53, and are stored rounded"#,
        );
        assert_eq!(get_values(&gateway, "lab/meter/count"), [9_007_199_254_740_992.0; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn scaling_keeps_every_digit_of_a_large_counter() {
    let mut gateway =
        TestGateway::start("[[mapping]]\ntopic = 'm/{site}/{device}'\nfields = [{ scale = 0.001 }]");
    gateway.publish("m/lab/meter", "123456789012345");
    assert_eq!(get_values(&gateway, "lab/meter/value"), [123_456_789_012.345]);
}

#[test]
fn dry_run_fails_if_the_recorder_rejects_every_reading() {
    let settings = Settings::parse("").unwrap();
    let long_text = "x".repeat(300);
    for (topic, payload) in [
        ("tidemill/in/lab/meter/t".to_owned(), format!(r#"{{"value":1,"unit":"{long_text}"}}"#)),
        (format!("tidemill/in/lab/{long_text}/t"), "1".to_owned()),
        (format!("tele/{long_text}/LWT"), "Online".to_owned()),
        ("tidemill/in/lab/log".to_owned(), r#"[{"time":60,"t":1},{"time":120,"t":2}]"#.to_owned()),
    ] {
        let output = dry_run(&settings, &topic, payload.as_bytes(), START).unwrap_err();
        assert!(output.starts_with("Rejected"), "{output}");
    }
}
