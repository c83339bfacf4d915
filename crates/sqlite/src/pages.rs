//! Reads the latest version of each page from a database file and its write-ahead log, without SQLite.
//! <https://sqlite.org/fileformat2.html> defines the offsets.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::Path,
};

use crate::paths::append_suffix;

pub(crate) const FILE_MAGIC: &[u8] = b"SQLite format 3\0";
pub(crate) const FILE_HEADER_BYTES: usize = 100;
const WAL_MAGIC: &[u8] = b"\x37\x7f\x06";
const WAL_HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: u64 = 24;
/// The length of the file's prefix from which an unknown page size is inferred.
const SAMPLE_BYTES: usize = 1 << 20;

pub(crate) const INTERIOR_INDEX_PAGE: u8 = 2;
pub(crate) const INTERIOR_TABLE_PAGE: u8 = 5;
pub(crate) const LEAF_INDEX_PAGE: u8 = 10;
pub(crate) const LEAF_TABLE_PAGE: u8 = 13;

pub(crate) fn read_u16(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

pub(crate) fn read_u32(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// A file that may be missing. Bytes that are beyond its end or unreadable are read as zeros.
struct PaddedFile {
    file: Option<File>,
    length: u64,
}

impl PaddedFile {
    fn open(path: &Path) -> io::Result<PaddedFile> {
        match File::open(path) {
            Ok(file) => Ok(PaddedFile { length: file.metadata()?.len(), file: Some(file) }),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(PaddedFile { file: None, length: 0 }),
            Err(error) => Err(error),
        }
    }

    fn read_bytes(&self, offset: u64, byte_count: usize) -> Vec<u8> {
        let mut bytes = vec![0; byte_count];
        if let Some(file) = &self.file {
            let _ = file.read_exact_at(&mut bytes, offset);
        }
        bytes
    }
}

pub(crate) struct PageReader {
    pub page_bytes: usize,
    database: PaddedFile,
    wal: PaddedFile,
    /// The offset in `wal` of the latest version of each page.
    wal_offsets: BTreeMap<u32, u64>,
}

impl PageReader {
    pub fn open(path: &Path) -> io::Result<PageReader> {
        let database = PaddedFile::open(path)?;
        let wal = PaddedFile::open(&append_suffix(path, "-wal"))?;
        let stated_sizes = [
            read_u16(&database.read_bytes(16, 2), 0).map(|size| if size == 1 { 1 << 16 } else { size }),
            read_u32(&wal.read_bytes(8, 4), 0).map(|size| size as usize),
        ];
        let page_bytes = stated_sizes
            .into_iter()
            .flatten()
            .find(|size| size.is_power_of_two() && (512..=1 << 16).contains(size))
            .unwrap_or_else(|| infer_page_bytes(&database.read_bytes(0, SAMPLE_BYTES)));
        Ok(PageReader { page_bytes, wal_offsets: index_wal(&wal, page_bytes), database, wal })
    }

    fn count_file_pages(&self) -> u32 {
        self.database.length.div_ceil(self.page_bytes as u64) as u32
    }

    pub fn list_page_numbers(&self) -> impl Iterator<Item = u32> {
        let file_page_count = self.count_file_pages();
        (1..=file_page_count).chain(self.wal_offsets.range(file_page_count + 1..).map(|(number, _)| *number))
    }

    /// Page numbers start at 1. Returns `None` if the page does not exist.
    pub fn read_page(&self, page_number: u32) -> Option<Vec<u8>> {
        if let Some(offset) = self.wal_offsets.get(&page_number) {
            return Some(self.wal.read_bytes(*offset, self.page_bytes));
        }
        let offset = u64::from(page_number.checked_sub(1)?) * self.page_bytes as u64;
        (offset < self.database.length).then(|| self.database.read_bytes(offset, self.page_bytes))
    }
}

/// Returns the page size at which `sample` has the most plausible leaf pages.
fn infer_page_bytes(sample: &[u8]) -> usize {
    let is_plausible_leaf = |page: &&[u8]| {
        matches!(page[0], LEAF_INDEX_PAGE | LEAF_TABLE_PAGE)
            && read_u16(page, 5).is_some_and(|content_offset| (8..=page.len()).contains(&content_offset))
            && (0..read_u16(page, 3).unwrap_or(0))
                .all(|index| read_u16(page, 8 + 2 * index).is_some_and(|offset| offset < page.len()))
    };
    // Of equal maxima, `max_by_key` returns the last, which is the smallest size.
    let sizes = (9..=16).rev().map(|exponent| 1 << exponent);
    sizes.max_by_key(|size| sample.chunks_exact(*size).filter(is_plausible_leaf).count()).unwrap_or(4096)
}

/// Unlike SQLite, ignores the frames' checksums, so that one damaged frame does not discard all later commits.
fn index_wal(wal: &PaddedFile, page_bytes: usize) -> BTreeMap<u32, u64> {
    let header = wal.read_bytes(0, WAL_HEADER_BYTES as usize);
    let mut salts = header.starts_with(WAL_MAGIC).then(|| (read_u32(&header, 16), read_u32(&header, 20)));
    let mut committed_offsets = BTreeMap::new();
    let mut uncommitted_offsets = Vec::new();
    let frame_bytes = FRAME_HEADER_BYTES + page_bytes as u64;
    for frame_index in 0..wal.length.saturating_sub(WAL_HEADER_BYTES) / frame_bytes {
        let frame_offset = WAL_HEADER_BYTES + frame_index * frame_bytes;
        let frame = wal.read_bytes(frame_offset, FRAME_HEADER_BYTES as usize);
        let Some(page_number @ 1..) = read_u32(&frame, 0) else { continue };
        let frame_salts = (read_u32(&frame, 8), read_u32(&frame, 12));
        let current_salts = salts.get_or_insert(frame_salts);
        // Both salts differ in a frame that was left over from before the log's last restart.
        if frame_salts.0 == current_salts.0 || frame_salts.1 == current_salts.1 {
            uncommitted_offsets.push((page_number, frame_offset + FRAME_HEADER_BYTES));
            let is_commit_frame = read_u32(&frame, 4) != Some(0);
            if is_commit_frame {
                committed_offsets.extend(uncommitted_offsets.drain(..));
            }
        }
    }
    committed_offsets
}
