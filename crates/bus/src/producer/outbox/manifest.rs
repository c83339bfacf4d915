//! A second copy of the outbox's state, in a file of its own.
//!
//! SQLite silently discards the commits in a damaged write-ahead log, and a truncated database cannot tell what
//! it contained. The manifest reveals both. It is written after the database is synced, so a power failure can
//! only leave it behind the database, which is harmless. A commit therefore does not need to sync it.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use super::state::{COUNTER_COUNT, Counters, Metadata, OutboxState};

/// The file has two records, each a CRC-32 and its content: the counters, and then the metadata.
const METADATA_OFFSET: usize = 4 + 8 * COUNTER_COUNT;

fn build_manifest_path(outbox_path: &Path) -> PathBuf {
    outbox_path.with_extension("manifest")
}

fn encode_record(content: &[u8]) -> Vec<u8> {
    [&crc32fast::hash(content).to_le_bytes(), content].concat()
}

fn decode_record(record: &[u8]) -> Option<&[u8]> {
    let (checksum, content) = record.split_first_chunk()?;
    (crc32fast::hash(content) == u32::from_le_bytes(*checksum)).then_some(content)
}

/// The parts of the state that were readable in one location.
#[derive(Default)]
pub(super) struct PartialState {
    pub counters: Option<Counters>,
    pub metadata: Option<Metadata>,
}

pub(super) fn read_manifest(outbox_path: &Path) -> PartialState {
    let content = fs::read(build_manifest_path(outbox_path)).unwrap_or_default();
    let Some((counters, metadata)) = content.split_at_checked(METADATA_OFFSET) else {
        return PartialState::default();
    };
    let decode_counters = |bytes: &[u8]| {
        Counters::from_integers(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes)))
    };
    PartialState {
        counters: decode_record(counters).map(decode_counters),
        metadata: decode_record(metadata).and_then(|json| serde_json::from_slice(json).ok()),
    }
}

pub(super) struct ManifestWriter {
    path: PathBuf,
    /// The open file, and the revision of the metadata in it.
    file: Option<(File, u64)>,
}

impl ManifestWriter {
    pub fn new(outbox_path: &Path) -> ManifestWriter {
        ManifestWriter { path: build_manifest_path(outbox_path), file: None }
    }

    /// A failure is ignored, since the outbox also works with an outdated manifest. The next call retries.
    pub fn write_state(&mut self, state: &OutboxState) {
        self.file = self.write_records(state).ok().map(|file| (file, state.metadata.revision));
    }

    fn write_records(&mut self, state: &OutboxState) -> io::Result<File> {
        let mut content = encode_record(state.counters.to_integers().map(i64::to_le_bytes).as_flattened());
        if let Some((file, revision)) = self.file.take()
            && revision == state.metadata.revision
        {
            file.write_all_at(&content, 0)?;
            return Ok(file);
        }
        content.extend(encode_record(&state.metadata.to_json()));
        // Overwriting the existing blocks also works on a full disk.
        let file = File::options().write(true).create(true).truncate(false).open(&self.path)?;
        file.write_all_at(&content, 0)?;
        file.set_len(content.len() as u64)?;
        // An outdated clock correction would give salvaged batches wrong times.
        file.sync_data()?;
        Ok(file)
    }
}
