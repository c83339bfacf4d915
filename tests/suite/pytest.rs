//! Runs each pytest test of `tests/python` as a Rust test, so that nextest schedules and reports it.

use std::collections::BTreeSet;

use tidemill_tests::{ChildProcess, find_binary};

const PYTHON_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/python");

/// Runs pytest with `arguments`, asserts that it succeeds, and returns its output.
fn run_pytest(arguments: &[&str]) -> String {
    let directory = tempfile::tempdir().unwrap();
    let binary_flag = format!("--tidemill={}", find_binary("tidemill").display());
    let temp_directory_flag = format!("--basetemp={}", directory.path().join("pytest").display());
    let common_arguments = ["-m", "pytest", "--quiet", binary_flag.as_str(), temp_directory_flag.as_str()];
    let mut pytest =
        ChildProcess::spawn(directory.path(), "python3", &[&common_arguments[..], arguments].concat());
    let exit_status = pytest.wait();
    let output = pytest.read_output();
    assert!(exit_status.success(), "{output}");
    output
}

/// Runs the test `node_id` with all of its parameters. pytest exits with 0 after a skip, so this also
/// checks the summary line.
fn run_pytest_test(node_id: &str) {
    let output = run_pytest(&[&format!("{PYTHON_DIRECTORY}/{node_id}")]);
    let summary = output.lines().rfind(|line| line.contains(" passed"));
    assert!(summary.is_some_and(|line| !line.contains(" skipped")), "{output}");
}

/// Defines the Rust test `module::name` for the function `test_name` of `test_module.py`.
macro_rules! pytest_tests {
    ($($module:ident { $($name:ident,)+ })+) => {
        const NODE_IDS: &[&str] =
            &[$($(concat!("test_", stringify!($module), ".py::test_", stringify!($name)),)+)+];

        $(mod $module {$(
            #[test]
            fn $name() {
                super::run_pytest_test(concat!("test_", stringify!($module), ".py::test_", stringify!($name)));
            }
        )+})+
    };
}

pytest_tests! {
    alert_config {
        invalid_config_fails_startup_with_its_cause_and_no_secret,
    }
    alert_delivery {
        restart_keeps_alerts_and_repeats_no_notification,
        failed_notifications_are_retried_in_order_after_a_restart,
        credentials_are_sent_only_over_trusted_tls_unless_opportunistic,
        notification_rejected_with_status_400_is_dropped_and_counted,
        device_names_cannot_inject_email_headers_or_html,
        simultaneous_notifications_are_batched_into_few_emails,
        scheduled_report_is_emailed_once_when_due,
    }
    alert_rules {
        range_rule_fires_after_its_duration_and_recovers_with_hysteresis,
        open_rule_reports_late_events_and_events_with_an_unknown_end,
        backlog_rule_fires_until_a_writer_starts,
        historical_readings_cause_no_notification,
        range_rule_fires_for_devices_with_skewed_clocks,
        silent_rule_ignores_an_idle_device_until_it_is_offline,
        silent_rule_ignores_pipeline_downtime,
        silent_rule_ignores_a_stopped_gateway,
        range_rule_fires_and_warns_when_units_differ,
        rule_without_matching_series_warns_until_one_exists,
    }
    analytics {
        analytics_match_pandas_across_gaps_and_a_dst_transition,
        analytics_match_pandas_on_room_occupancy_data,
        mixed_series_kinds_are_rejected_by_activity_but_not_by_correlation,
    }
    openapi {
        every_get_route_returns_data_that_matches_its_schema,
        every_post_and_delete_route_matches_its_schema,
    }
    output_formats {
        report_escapes_names_in_html_and_csv,
        prometheus_client_parses_latest_values_with_special_names,
        repeated_selectors_select_their_union,
        grafana_dashboard_queries_return_the_declared_column_types,
    }
    reports {
        report_lists_excursions_gaps_and_aggregates,
        gap_within_the_tolerance_is_compliant,
        report_command_writes_json_csv_and_html,
        period_follows_the_calendar_of_the_time_zone,
        invalid_report_parameters_are_rejected,
    }
}

#[test]
fn every_pytest_test_has_a_rust_test() {
    let output = run_pytest(&["--collect-only", PYTHON_DIRECTORY]);
    let collected_ids: BTreeSet<&str> = output
        .lines()
        .filter(|line| line.contains(".py::"))
        .map(|line| line.split_once('[').map_or(line, |(node_id, _parameters)| node_id))
        .collect();
    let declared_ids: BTreeSet<&str> = NODE_IDS.iter().copied().collect();
    let mismatched_ids = Vec::from_iter(collected_ids.symmetric_difference(&declared_ids));
    assert!(mismatched_ids.is_empty(), "pytest_tests! and tests/python differ in {mismatched_ids:?}");
}
