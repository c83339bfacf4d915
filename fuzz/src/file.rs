//! Passes arbitrary file contents to the importer and to the parser of label files.

#![no_main]

use tidemill_core::Timestamp;
use tidemill_import_export::{Import, ImportOptions, read_labels};
use tidemill_parsers::parse_time_zone;

/// A fixed time keeps every input reproducible.
const NOW: Timestamp = Timestamp::from_millis(1_800_000_000_000);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let options = ImportOptions {
        site: Some("a".to_owned()),
        device: Some("b".to_owned()),
        timezone: parse_time_zone("Europe/Berlin").ok(),
        ..ImportOptions::default()
    };
    if let Ok(import) = Import::analyze(file.path(), options, NOW) {
        assert_eq!(import.run(|_| Ok(())).unwrap().series, import.summary.series);
    }
    let _ = read_labels(file.path());
});
