//! Parsers for the date part and the time-of-day part of a timestamp.

use jiff::civil::{Date, Time};

/// The English and German prefixes of each month's name.
#[rustfmt::skip]
const MONTH_PREFIXES: [&[&str]; 12] = [
    &["jan"], &["feb"], &["mar", "mär", "mrz"], &["apr"], &["may", "mai"], &["jun"],
    &["jul"], &["aug"], &["sep"], &["oct", "okt"], &["nov"], &["dec", "dez"],
];

/// Weekdays, ordinal suffixes and separators, which do not affect the date.
const IGNORED_WORDS: [&str; 17] = [
    "mon", "tue", "wed", "thu", "fri", "sat", "sun", "t", "st", "nd", "rd", "th", "at", "of", "年", "月",
    "日",
];

/// Parses the time of day at the start of `text`. Returns it, whether it was `24:00` (returned as midnight),
/// and the remaining text.
pub(super) fn parse_time_of_day(text: &str) -> Option<(Time, bool, &str)> {
    let remaining = text.trim_start_matches(|c: char| c.is_ascii_digit() || ":.,".contains(c));
    let digits = text[..text.len() - remaining.len()].trim_end_matches([',', '.']);
    let (digits, fraction) = digits.split_once(['.', ',']).unwrap_or((digits, ""));
    let mut fields = digits.split(':').map(|field| field.parse::<i8>().ok().filter(|_| field.len() <= 2));
    let (mut hour, minute, second) = (fields.next()??, fields.next()??, fields.next());
    // Two fields and a fraction are `MM:SS.f`, to which spreadsheets truncate a time with fractional seconds.
    if fields.next().is_some() || (second.is_none() && !fraction.is_empty()) {
        return None;
    }
    let nanoseconds = if fraction.is_empty() { 0 } else { format!("{fraction:0<9}")[..9].parse().ok()? };
    let mut remaining = remaining.trim_start();
    for (meridiem, hour_offset) in [("am", 0), ("a.m.", 0), ("pm", 12), ("p.m.", 12)] {
        if remaining.get(..meridiem.len()).is_some_and(|prefix| prefix.eq_ignore_ascii_case(meridiem))
            && hour <= 12
        {
            hour = hour % 12 + hour_offset;
            remaining = remaining[meridiem.len()..].trim_start();
        }
    }
    let second = second.unwrap_or(Some(0))?;
    let is_end_of_day = (hour, minute, second) == (24, 0, 0);
    let hour = if is_end_of_day { 0 } else { hour };
    // A leap second is mapped to the preceding second.
    let second = if second == 60 { 59 } else { second };
    Some((Time::new(hour, minute, second, nanoseconds).ok()?, is_end_of_day, remaining))
}

/// Parses a date with the year, the day and the month first. Returns `None` if it is invalid in all three orders.
pub(super) fn parse_date_candidates(text: &str) -> Option<[Option<Date>; 3]> {
    let mut named_month = None;
    for word in
        text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_lowercase)
    {
        let month_index =
            MONTH_PREFIXES.iter().position(|prefixes| prefixes.iter().any(|prefix| word.starts_with(prefix)));
        let is_ignored = IGNORED_WORDS.iter().any(|ignored| {
            word == *ignored || (ignored.len() == 3 && word.starts_with(ignored) && word.ends_with("day"))
        });
        if !is_ignored {
            named_month = Some(month_index? as i8 + 1);
        }
    }
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter(|number| !number.is_empty());
    let dates = match ([numbers.next(), numbers.next(), numbers.next(), numbers.next()], named_month) {
        ([Some(year), Some(day), None, _], Some(month)) if year.len() == 4 => {
            [build_date(year, month, day); 3]
        }
        ([Some(day), Some(year), None, _], Some(month)) => [build_date(year, month, day); 3],
        ([Some(year), Some(month), Some(day), None], None) if year.len() == 4 => {
            [build_numeric_date(year, month, day); 3]
        }
        ([Some(first), Some(second), Some(third), None], None) => {
            // A date that is separated by points never starts with the month or a two-digit year.
            let has_points = text.contains('.');
            let year_first = build_numeric_date(first, second, third).filter(|_| !has_points);
            let day_first = build_numeric_date(third, second, first);
            let month_first = build_numeric_date(third, first, second).filter(|_| !has_points);
            [year_first, day_first, month_first]
        }
        _ => return None,
    };
    dates.iter().any(Option::is_some).then_some(dates)
}

/// A two-digit `year` is in the range 1970 to 2069.
fn build_date(year: &str, month: i8, day: &str) -> Option<Date> {
    let year = match (year.len(), year.parse::<i16>().ok()?) {
        (2, year) => year + if year < 70 { 2000 } else { 1900 },
        (4, year @ 1900..2200) => year,
        _ => return None,
    };
    Date::new(year, month, day.parse().ok().filter(|_| day.len() <= 2)?).ok()
}

fn build_numeric_date(year: &str, month: &str, day: &str) -> Option<Date> {
    build_date(year, month.parse().ok().filter(|_| month.len() <= 2)?, day)
}
