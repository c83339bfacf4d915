//! Extracts every decodable row from the b-tree pages of a damaged file, even if its header, its schema or the
//! root of a tree is destroyed. SQLite's own recovery extension is not part of the bundled library.

use std::{collections::HashSet, io, path::Path};

use rusqlite::types::Value;

use crate::{
    pages::{
        FILE_HEADER_BYTES, FILE_MAGIC, INTERIOR_INDEX_PAGE, INTERIOR_TABLE_PAGE, LEAF_INDEX_PAGE,
        LEAF_TABLE_PAGE, PageReader, read_u16, read_u32,
    },
    record::{Record, decode_cell},
};

/// A row of a table, or an entry of an index. Its values may be damaged.
#[derive(Debug)]
pub struct SalvagedRow<'a> {
    /// The name of the table or index, if the schema leads to the row.
    pub table: Option<&'a str>,
    /// `None` in an index, and in a table that is `WITHOUT ROWID`.
    pub rowid: Option<i64>,
    /// A null in the first column is replaced with the rowid, as for an `INTEGER PRIMARY KEY`.
    pub values: Vec<Value>,
    /// False if the row may be on a free page, and so may have been deleted or replaced.
    pub is_live: bool,
}

/// Passes each row of the file at `path` to `visit`, live rows first. A missing file has no rows.
///
/// If the schema is unreadable, the `root_page_count` pages after the first are taken for the roots of the trees.
pub fn salvage_rows<E: From<io::Error>>(
    path: &Path,
    root_page_count: u32,
    mut visit: impl FnMut(SalvagedRow) -> Result<(), E>,
) -> Result<(), E> {
    let reader = PageReader::open(path)?;
    let free_pages = read_freelist(&reader);
    let is_freelist_intact = free_pages.is_some();
    let mut walker = TreeWalker { reader: &reader, visited_pages: free_pages.unwrap_or_default() };

    let mut roots = Vec::new();
    walker.walk_tree(1, &mut |_, values| {
        if let [_, Value::Text(name), _, Value::Integer(root_page), _] = &values[..] {
            roots.push((Some(name.clone()), *root_page as u32));
        }
        Ok::<(), E>(())
    })?;
    if roots.is_empty() {
        roots.extend((2..2 + root_page_count).map(|root_page| (None, root_page)));
    }
    for (name, root_page) in &roots {
        let table = name.as_deref();
        walker.walk_tree(*root_page, &mut |rowid, values| {
            visit(SalvagedRow { table, rowid, values, is_live: true })
        })?;
    }
    // A page that is neither reachable nor free has lost its parent.
    for page_number in reader.list_page_numbers() {
        walker.walk_tree(page_number, &mut |rowid, values| {
            visit(SalvagedRow { table: None, rowid, values, is_live: is_freelist_intact })
        })?;
    }
    Ok(())
}

/// Returns `None` if the list of free pages is damaged.
pub(crate) fn read_freelist(reader: &PageReader) -> Option<HashSet<u32>> {
    let first_page = reader.read_page(1).filter(|page| page.starts_with(FILE_MAGIC))?;
    let mut free_pages = HashSet::new();
    let mut trunk_number = read_u32(&first_page, 32)?;
    while trunk_number != 0 && free_pages.insert(trunk_number) {
        let trunk = reader.read_page(trunk_number)?;
        for index in 0..read_u32(&trunk, 4)? as usize {
            free_pages.insert(read_u32(&trunk, 8 + 4 * index)?);
        }
        trunk_number = read_u32(&trunk, 0)?;
    }
    (free_pages.len() == read_u32(&first_page, 36)? as usize).then_some(free_pages)
}

struct TreeWalker<'a> {
    reader: &'a PageReader,
    visited_pages: HashSet<u32>,
}

impl TreeWalker<'_> {
    /// Passes the rowid and the values of each row to `visit`. Skips visited pages and undecodable cells.
    fn walk_tree<E>(
        &mut self,
        root_page: u32,
        visit: &mut impl FnMut(Option<i64>, Vec<Value>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut stack = vec![root_page];
        while let Some(page_number) = stack.pop() {
            let is_new = self.visited_pages.insert(page_number);
            let Some(page) = is_new.then(|| self.reader.read_page(page_number)).flatten() else { continue };
            let header = &page[if page_number == 1 { FILE_HEADER_BYTES } else { 0 }..];
            let page_type = header[0];
            let is_interior = matches!(page_type, INTERIOR_INDEX_PAGE | INTERIOR_TABLE_PAGE);
            if !is_interior && !matches!(page_type, LEAF_INDEX_PAGE | LEAF_TABLE_PAGE) {
                continue;
            }
            let mut children = Vec::new();
            let header_bytes = if is_interior { 12 } else { 8 };
            let cell_offsets = (0..read_u16(header, 3).unwrap_or(0))
                .map_while(|index| read_u16(header, header_bytes + 2 * index));
            for mut cell in cell_offsets.filter_map(|offset| page.get(offset..)) {
                if is_interior {
                    children.extend(read_u32(cell, 0));
                    cell = cell.get(4..).unwrap_or_default();
                }
                if page_type != INTERIOR_TABLE_PAGE
                    && let Some((rowid, values)) = self.decode_cell(cell, page_type == LEAF_TABLE_PAGE)
                {
                    visit(rowid, values)?;
                }
            }
            children.extend(read_u32(header, 8).filter(|_| is_interior));
            stack.extend(children.into_iter().rev());
        }
        Ok(())
    }

    fn decode_cell(&self, cell: &[u8], has_rowid: bool) -> Option<(Option<i64>, Vec<Value>)> {
        let Record { rowid, mut values, is_complete } = decode_cell(self.reader, cell, has_rowid)?;
        if let (Some(first_value @ Value::Null), Some(rowid)) = (values.first_mut(), rowid) {
            *first_value = Value::Integer(rowid);
        }
        is_complete.then_some((rowid, values))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{FileFormat, NewFile, replace_row, strip_checksum};

    const FORMAT: FileFormat = FileFormat {
        version: 1,
        schema: &[
            "CREATE TABLE numbered (id INTEGER PRIMARY KEY, content BLOB, checksum INTEGER)",
            "CREATE TABLE keyed (id INTEGER PRIMARY KEY, content BLOB, checksum INTEGER) WITHOUT ROWID",
        ],
    };

    #[test]
    fn every_row_is_salvaged_without_the_header_or_a_root_page() {
        let expected_rows = Vec::from_iter(
            (-50..50_i64)
                .map(|id| vec![Value::Integer(id << 33), Value::Blob(vec![1; (id * id * 3) as usize])]),
        );
        for (page_bytes, zeroed_index) in [(512, 0), (512, 1), (4096, 0), (4096, 1)] {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("test.sqlite");
            let file = NewFile::create(&path, &FORMAT, page_bytes as i64).unwrap();
            for row in &expected_rows {
                replace_row(&file.connection, "numbered", row).unwrap();
                replace_row(&file.connection, "keyed", row).unwrap();
            }
            file.install(None).unwrap();
            let mut content = fs::read(&path).unwrap();
            content[zeroed_index * page_bytes..][..page_bytes].fill(0);
            fs::write(&path, content).unwrap();

            for table in ["numbered", "keyed"] {
                let mut rows = Vec::new();
                salvage_rows(&path, 2, |row| {
                    rows.extend(
                        strip_checksum(table, &row.values).filter(|_| row.is_live).map(<[_]>::to_vec),
                    );
                    Ok::<(), io::Error>(())
                })
                .unwrap();
                assert_eq!(rows.len(), expected_rows.len(), "{table}, {page_bytes}, {zeroed_index}");
                assert!(expected_rows.iter().all(|row| rows.contains(row)));
            }
        }
    }
}
