//! `fleet`: one document per group, window and page, with the aggregates of each member.

use bson::{RawArrayBuf, rawdoc};
use tidemill_core::{SeriesName, Timestamp, bins::Aggregate};
use tidemill_policy::FleetGroup;
use tidemill_storage::{ViewDocument, format_view_key, to_bson_time};

use super::bins::append_aggregates;

/// Page numbers start at 1, and the key of the first page has no suffix.
pub(crate) fn format_page_key(group: &str, start: Timestamp, page_number: usize) -> String {
    let key = format_view_key(group, start, false);
    if page_number == 1 { key } else { format!("{key}#{page_number}") }
}

/// Builds the documents of the window at `start` from the name, unit and aggregate of each member. They list
/// the members with a sample or a held value. A window in which no member has a sample has no documents.
pub(crate) fn build_pages<'a>(
    group: &FleetGroup,
    start: Timestamp,
    members: impl Iterator<Item = (&'a SeriesName, &'a str, &'a Aggregate)>,
) -> Vec<ViewDocument> {
    let members: Vec<_> = members.filter(|(.., aggregate)| !aggregate.is_empty()).collect();
    if members.iter().all(|(.., aggregate)| aggregate.count == 0) {
        return Vec::new();
    }
    let window_width = group.fleet.window.width();
    let pages = members.chunks(group.fleet.page_size.into());
    let page_count = pages.len();
    let build_page = |(page_number, page_members): (usize, &[(&SeriesName, &str, &Aggregate)])| {
        let mut entries = RawArrayBuf::new();
        for (series, unit, aggregate) in page_members {
            let mut entry = rawdoc! { "series": series.as_str(), "unit": *unit };
            append_aggregates(&mut entry, aggregate, window_width);
            entries.push(entry);
        }
        let body = rawdoc! {
            "group": group.name.as_str(),
            "start": to_bson_time(start),
            "end": to_bson_time(start + window_width),
            "page": page_number as i32,
            "pages": page_count as i32,
            "member_count": members.len() as i32,
            "members": entries,
        };
        ViewDocument { key: format_page_key(&group.name, start, page_number), start, body }
    };
    (1..).zip(pages).map(build_page).collect()
}
