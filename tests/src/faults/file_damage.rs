//! Damages bytes and SQLite files.

use std::{fs, path::Path};

use rand::{RngExt, rngs::StdRng};
use rusqlite::Connection;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Damage {
    FlipBits,
    Truncate,
}

impl Damage {
    /// `bytes` must not be empty.
    pub fn apply(self, bytes: &mut Vec<u8>, flip_count: usize, rng: &mut StdRng) {
        match self {
            Damage::FlipBits => {
                for _ in 0..flip_count {
                    let index = rng.random_range(0..bytes.len());
                    bytes[index] ^= 1 << rng.random_range(0..8);
                }
            }
            Damage::Truncate => bytes.truncate(rng.random_range(0..bytes.len())),
        }
    }

    /// Damages the database at `path`, which no process may have open.
    pub fn apply_to_sqlite_file(self, path: &Path, rng: &mut StdRng) {
        /// Much of a file is free space, which a single flip would often hit.
        const FLIP_COUNT: usize = 8;
        // Without a checkpoint, the write-ahead log would supersede most damaged pages.
        Connection::open(path).unwrap().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        let mut bytes = fs::read(path).unwrap();
        self.apply(&mut bytes, FLIP_COUNT, rng);
        fs::write(path, bytes).unwrap();
    }
}
