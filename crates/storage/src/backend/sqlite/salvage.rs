//! Copies every readable row of a damaged SQLite file into a new file.
//!
//! A row that is damaged or lost becomes a [`Placeholder`], so that the loss is durable before the old file is
//! replaced. The indexes tell which rows existed. Where they are damaged too, a placeholder names the range of
//! keys about which nothing is known.

use std::collections::{BTreeMap, HashMap, HashSet};

use bson::{DateTime, RawDocument};
use rusqlite::{OptionalExtension, Transaction};
use serde::de::IgnoredAny;
use tidemill_sqlite::{Record, TreeKind, TreeReader};

use super::rows::{join_document, upsert_document};
use crate::{
    backend::{
        collection::{Collection, field},
        interface::{Revision, prefix_upper_bound},
        placeholder::Placeholder,
    },
    document::Stored,
};

const SCHEMA_ROOT_PAGE: u32 = 1;

/// The positions of a table's columns.
mod column {
    pub const KEY: usize = 0;
    pub const SERIES: usize = 2;
    pub const START: usize = 3;
    pub const END: usize = 4;
    pub const HEAD: usize = 5;
    pub const DATA: usize = 6;
}

/// How a row was found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RowOrigin {
    /// In the tree of the table with this index.
    Tree(usize),
    /// On a page that is neither in a tree nor free.
    OrphanPage,
    /// On a page that is in no tree, and may be free. The row may be outdated.
    UnknownPage,
}

struct Table {
    collection: Collection,
    keys_by_row_id: BTreeMap<i64, String>,
    /// The pairs of keys between which the key index is unreadable.
    unlisted_key_ranges: Vec<(String, String)>,
    /// Entries of `series, end, start`.
    time_entries_by_row_id: BTreeMap<i64, Record>,
    is_time_index_complete: bool,
    is_tree_complete: bool,
    /// The rows that are known to have been copied in their latest version.
    copied_keys: HashSet<String>,
    copied_row_ids: HashSet<i64>,
    damaged_rows: BTreeMap<i64, Record>,
    /// Those of `damaged_rows` that are intact, but were found on an unknown page.
    outdated_row_ids: HashSet<i64>,
}

impl Table {
    fn read_indexes(reader: &TreeReader, roots: &HashMap<String, u32>, collection: Collection) -> Table {
        let get_root = |name: String| roots.get(&name).copied().unwrap_or(0);
        let mut keys_by_row_id = BTreeMap::new();
        let mut unlisted_key_ranges: Vec<(String, String)> = Vec::new();
        let mut last_key = String::new();
        let mut is_after_damage = false;
        let key_root = get_root(format!("sqlite_autoindex_{}_1", collection.name()));
        reader.walk_tree(key_root, TreeKind::Index, &mut |entry| match entry
            .as_ref()
            .and_then(|entry| Some((entry.get_rowid()?, entry.get_text(0)?)))
        {
            Some((row_id, key)) => {
                if std::mem::take(&mut is_after_damage) {
                    unlisted_key_ranges.push((last_key.clone(), key.to_owned()));
                }
                key.clone_into(&mut last_key);
                keys_by_row_id.insert(row_id, key.to_owned());
            }
            None => is_after_damage = true,
        });
        unlisted_key_ranges.extend(is_after_damage.then(|| (last_key, prefix_upper_bound(""))));

        let mut time_entries_by_row_id = BTreeMap::new();
        let mut is_time_index_complete = true;
        reader.walk_tree(get_root(format!("{}_by_time", collection.name())), TreeKind::Index, &mut |entry| {
            match entry.and_then(|entry| Some((entry.get_rowid()?, entry))) {
                Some((row_id, entry)) => drop(time_entries_by_row_id.insert(row_id, entry)),
                None => is_time_index_complete = false,
            }
        });
        Table {
            collection,
            keys_by_row_id,
            unlisted_key_ranges,
            time_entries_by_row_id,
            is_time_index_complete,
            is_tree_complete: true,
            copied_keys: HashSet::new(),
            copied_row_ids: HashSet::new(),
            damaged_rows: BTreeMap::new(),
            outdated_row_ids: HashSet::new(),
        }
    }

    fn lists_row(&self, row_id: i64, key: &str) -> bool {
        self.keys_by_row_id.get(&row_id).is_some_and(|listed_key| listed_key == key)
    }

    fn list_placeholders(&self) -> Vec<Placeholder> {
        let is_key_index_complete = self.unlisted_key_ranges.is_empty();
        let time_row_ids = self.time_entries_by_row_id.keys().filter(|_| !is_key_index_complete);
        let mut row_ids = Vec::from_iter(self.keys_by_row_id.keys().chain(time_row_ids));
        row_ids.retain(|row_id| !self.copied_row_ids.contains(row_id));
        row_ids.extend(self.damaged_rows.keys());
        row_ids.sort_unstable();
        row_ids.dedup();
        let mut placeholders =
            Vec::from_iter(row_ids.into_iter().filter_map(|row_id| self.describe_lost_row(*row_id)));
        let is_complete = self.is_tree_complete
            && self.damaged_rows.keys().all(|row_id| self.keys_by_row_id.contains_key(row_id));
        if !is_complete && !self.is_time_index_complete {
            placeholders.extend(self.unlisted_key_ranges.iter().map(|key_range| Placeholder {
                key: "unlisted".to_owned(),
                cause: "rows and their index entries are unreadable".to_owned(),
                key_range: Some(key_range.clone()),
                ..Placeholder::default()
            }));
        }
        placeholders
    }

    /// Prefers the index entries to the columns, which are part of the damaged row.
    fn describe_lost_row(&self, row_id: i64) -> Option<Placeholder> {
        let row = self.damaged_rows.get(&row_id);
        let (series, start, end) = match (self.time_entries_by_row_id.get(&row_id), row) {
            (Some(entry), _) => (entry.get_text(0), entry.get_integer(2), entry.get_integer(1)),
            (None, Some(row)) => {
                (row.get_text(column::SERIES), row.get_integer(column::START), row.get_integer(column::END))
            }
            (None, None) => (None, None, None),
        };
        let listed_key = self.keys_by_row_id.get(&row_id).map(String::as_str);
        let key =
            listed_key.or_else(|| row?.get_text(column::KEY)).or(series).filter(|key| !key.is_empty())?;
        let placeholder = Placeholder {
            key: key.to_owned(),
            cause: if row.is_some() { "its row is damaged" } else { "its row is unreadable" }.to_owned(),
            series: series.map(str::to_owned),
            start: start.map(DateTime::from_millis),
            end: end.map(DateTime::from_millis),
            is_outdated: self.outdated_row_ids.contains(&row_id),
            ..Placeholder::default()
        };
        let get_bytes = |column| row?.get_bytes(column);
        (!self.copied_keys.contains(key))
            .then(|| placeholder.with_content(get_bytes(column::HEAD), get_bytes(column::DATA)))
    }
}

struct Salvage<'a> {
    target: &'a Transaction<'a>,
    tables: Vec<Table>,
    /// The first failure to write to `target`.
    result: rusqlite::Result<()>,
}

/// Writes the rows of `collections` that `reader` can read, and placeholders for the others, to `target`.
pub(super) fn salvage_rows(
    reader: &TreeReader,
    collections: &[Collection],
    target: &Transaction,
) -> rusqlite::Result<()> {
    let mut roots = HashMap::new();
    let mut tree_pages = reader.walk_tree(SCHEMA_ROOT_PAGE, TreeKind::Table, &mut |row| {
        roots.extend(row.and_then(|row| Some((row.get_text(1)?.to_owned(), row.get_integer(3)? as u32))));
    });
    let tables = collections.iter().map(|collection| Table::read_indexes(reader, &roots, *collection));
    let mut salvage = Salvage { target, tables: tables.collect(), result: Ok(()) };
    for (index, collection) in collections.iter().enumerate() {
        let root = roots.get(collection.name()).copied().unwrap_or(0);
        tree_pages.extend(reader.walk_tree(root, TreeKind::Table, &mut |row| match row {
            Some(row) => salvage.add_row(row, RowOrigin::Tree(index)),
            None => salvage.tables[index].is_tree_complete = false,
        }));
    }
    reader.walk_orphan_pages(&tree_pages, |row, is_live| {
        salvage.add_row(row, if is_live { RowOrigin::OrphanPage } else { RowOrigin::UnknownPage });
    });
    salvage.result?;
    for table in &salvage.tables {
        for (index, placeholder) in table.list_placeholders().into_iter().enumerate() {
            let mut placeholder = Placeholder { revision: Revision::ABSENT.next().0, ..placeholder };
            // The key is taken if an older version of the row was copied.
            while !upsert_document(target, table.collection, &placeholder.encode(), Revision::ABSENT)? {
                placeholder.key += &format!("#lost{index}");
            }
        }
    }
    Ok(())
}

impl Salvage<'_> {
    fn add_row(&mut self, row: Record, origin: RowOrigin) {
        if self.result.is_ok() {
            self.result = self.copy_row(row, origin);
        }
    }

    fn copy_row(&mut self, row: Record, origin: RowOrigin) -> rusqlite::Result<()> {
        let row_id = row.get_rowid().unwrap_or_default();
        let tree_index = if let RowOrigin::Tree(index) = origin { Some(index) } else { None };
        let head = row.get_bytes(column::HEAD).and_then(|bytes| RawDocument::from_bytes(bytes).ok());
        let Some((head, stored)) =
            head.and_then(|head| Some((head, Stored::<IgnoredAny>::decode(head).ok()?)))
        else {
            if let Some(index) = tree_index {
                self.tables[index].damaged_rows.insert(row_id, row);
            }
            return Ok(());
        };
        // A damaged pointer can lead into the tree of another table, so the tree is the weakest evidence.
        let is_listed = |table: &Table| table.lists_row(row_id, &stored.key);
        let table_index = (self.tables.iter().position(|table| has_fields_of(head, table.collection)))
            .or(tree_index.filter(|index| is_listed(&self.tables[*index])))
            .or_else(|| self.tables.iter().position(is_listed))
            .or(tree_index);
        let Some(table) = table_index.map(|index| &mut self.tables[index]) else { return Ok(()) };
        if table.copied_keys.contains(&stored.key) {
            return Ok(());
        }
        let document = join_document(head.to_owned(), row.get_bytes(column::DATA));
        if origin == RowOrigin::UnknownPage {
            let is_deleted = table.unlisted_key_ranges.is_empty() && !is_listed(table);
            if is_deleted || table.collection == Collection::Metadata {
                return Ok(());
            } else if table.collection == Collection::Series {
                // An outdated entry would hide partitions, so it only serves to rebuild the entry.
                table.outdated_row_ids.insert(row_id);
                table.damaged_rows.entry(row_id).or_insert(row);
                return Ok(());
            } else if Stored::<IgnoredAny>::decode(&document).is_err() {
                return Ok(());
            }
        } else {
            table.copied_keys.insert(stored.key.clone());
            table.copied_row_ids.insert(row_id);
        }
        let sql = format!("SELECT revision FROM {} WHERE key = ?", table.collection.name());
        let copied_revision: Option<i64> =
            self.target.prepare_cached(&sql)?.query_row([&stored.key], |row| row.get(0)).optional()?;
        if copied_revision.is_none_or(|revision| revision < stored.revision.0) {
            upsert_document(
                self.target,
                table.collection,
                &document,
                Revision(copied_revision.unwrap_or(0)),
            )?;
        }
        Ok(())
    }
}

/// Recognizes the documents that cannot be rebuilt, by a field that no other document of their file has.
fn has_fields_of(head: &RawDocument, collection: Collection) -> bool {
    let has_field = |name| head.get(name).is_ok_and(|value| value.is_some());
    match collection {
        Collection::Journal(_) => has_field(field::PARTITION),
        Collection::Blocks | Collection::Buckets => has_field(field::SEQUENCE),
        Collection::Rollups => has_field(field::SERIES) && !has_field(field::SEQUENCE),
        Collection::Series => has_field("lanes"),
        _ => false,
    }
}
