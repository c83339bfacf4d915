//! Tests of the public output formats and of the gap tolerance.

use jiff::tz::TimeZone;
use tidemill_core::{HOUR, MINUTE, TimeRange, Timestamp, thresholds::ExcursionKind};

use crate::{
    generation::is_gap_tolerated,
    report::{ComplianceStatus, IntervalKind, Report, ReportInterval, SeriesReport},
};

fn create_report() -> Report {
    let excursion = ReportInterval {
        kind: IntervalKind::Excursion(ExcursionKind::Above),
        start: Timestamp::UNIX_EPOCH,
        end: Timestamp::from_millis(MINUTE),
        peak: Some(9.0),
    };
    let series = SeriesReport {
        error: None,
        series: "lab/<fridge>/t".to_owned(),
        unit: "°C".to_owned(),
        status: Some(ComplianceStatus::Outside),
        coverage: 1.0,
        min: Some(4.0),
        time_mean: Some(5.0),
        max: Some(9.0),
        duration: MINUTE,
        intervals: vec![excursion],
        omitted_count: 0,
    };
    Report {
        title: "Fridge".to_owned(),
        from: Timestamp::UNIX_EPOCH,
        to: Timestamp::from_millis(HOUR),
        generated_at: Timestamp::from_millis(2 * HOUR),
        below: None,
        above: Some(8.0),
        tolerance: 0,
        series: vec![series],
        time_zone: TimeZone::UTC,
    }
}

#[test]
fn json_has_the_public_field_names() {
    let expected = concat!(
        r#"{"title":"Fridge","from":0,"to":3600000,"made":7200000,"below":null,"above":8.0,"tolerance":0,"#,
        r#""series":[{"series":"lab/<fridge>/t","unit":"°C","verdict":"outside","coverage":1.0,"#,
        r#""min":4.0,"time_mean":5.0,"max":9.0,"duration":60000,"#,
        r#""entries":[{"state":"above","start":0,"end":60000,"peak":9.0}],"omitted":0}]}"#,
    );
    assert_eq!(serde_json::to_string(&create_report()).unwrap(), expected);
}

#[test]
fn csv_has_a_status_row_followed_by_interval_rows() {
    let expected = concat!(
        "series,row,state,start,end,seconds,unit,min,time_mean,max,coverage\n",
        "lab/<fridge>/t,verdict,outside,1970-01-01T00:00:00.000+00:00,1970-01-01T01:00:00.000+00:00,",
        "60.0,°C,4.0,5.0,9.0,1.0\n",
        "lab/<fridge>/t,excursion,above,1970-01-01T00:00:00.000+00:00,1970-01-01T00:01:00.000+00:00,",
        "60.0,°C,,,9.0,\n",
    );
    assert_eq!(create_report().render_csv(), expected);
}

#[test]
fn html_contains_the_headline_and_escapes_series_names() {
    let html = create_report().render_html();
    assert!(html.contains("<strong>1 outside</strong>"), "{html}");
    assert!(html.contains("<h2>lab/&lt;fridge&gt;/t</h2>"), "{html}");
}

#[test]
fn tolerance_does_not_apply_to_a_deleted_range() {
    let gap = TimeRange::from_millis(10 * MINUTE, 15 * MINUTE);
    let earlier_range = TimeRange::from_millis(0, MINUTE);
    let overlapping_range = TimeRange::from_millis(10 * MINUTE, 11 * MINUTE);
    assert!(is_gap_tolerated(gap, 5 * MINUTE, &[earlier_range]));
    assert!(!is_gap_tolerated(gap, 4 * MINUTE, &[]));
    assert!(!is_gap_tolerated(gap, HOUR, &[earlier_range, overlapping_range]));
}
