//! Walks single b-trees of a damaged file, and tells where they are unreadable. An owner can thus compare a table
//! with its indexes to learn which rows are lost.

use std::{collections::HashSet, io, path::Path};

use crate::{
    pages::{
        FILE_HEADER_BYTES, INTERIOR_INDEX_PAGE, INTERIOR_TABLE_PAGE, LEAF_INDEX_PAGE, LEAF_TABLE_PAGE,
        PageReader, read_u16, read_u32,
    },
    record::{Record, decode_cell},
    salvage::read_freelist,
};

const MAX_TREE_DEPTH: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TreeKind {
    Table,
    Index,
}

/// Receives the records of a tree in order, and `None` for each part that is unreadable.
type RecordVisitor<'a> = &'a mut dyn FnMut(Option<Record>);

pub struct TreeReader {
    pages: PageReader,
}

impl TreeReader {
    /// A missing file has no pages.
    pub fn open(path: &Path) -> io::Result<TreeReader> {
        PageReader::open(path).map(|pages| TreeReader { pages })
    }

    /// Visits the tree under page `root`, and returns its pages.
    pub fn walk_tree(&self, root: u32, kind: TreeKind, visit: RecordVisitor) -> HashSet<u32> {
        let mut visited_pages = HashSet::new();
        self.walk_page(root, kind, 0, &mut visited_pages, visit);
        visited_pages
    }

    /// Visits the rows of each table leaf that is neither among `tree_pages` nor free. The flag is false if the
    /// page may be free after all, so that its rows may have been deleted or replaced.
    pub fn walk_orphan_pages(&self, tree_pages: &HashSet<u32>, mut visit: impl FnMut(Record, bool)) {
        let free_pages = read_freelist(&self.pages);
        // After a vacuum, the file keeps its former last pages until the next checkpoint.
        let page_count = self.pages.read_page(1).and_then(|page| read_u32(&page, 28)).unwrap_or(0);
        for number in self.pages.list_page_numbers().filter(|number| !tree_pages.contains(number)) {
            let is_free = free_pages.as_ref().map(|pages| pages.contains(&number));
            if is_free != Some(true)
                && self.pages.read_page(number).is_some_and(|page| page[0] == LEAF_TABLE_PAGE)
            {
                let is_live = is_free.is_some() && number <= page_count;
                self.walk_tree(number, TreeKind::Table, &mut |row| {
                    row.into_iter().for_each(|row| visit(row, is_live))
                });
            }
        }
    }

    fn walk_page(
        &self,
        number: u32,
        kind: TreeKind,
        depth: usize,
        visited_pages: &mut HashSet<u32>,
        visit: RecordVisitor,
    ) {
        let Some(page) = self.pages.read_page(number) else { return visit(None) };
        let header = &page[if number == 1 { FILE_HEADER_BYTES } else { 0 }..];
        let is_leaf = match (kind, header[0]) {
            (TreeKind::Table, LEAF_TABLE_PAGE) | (TreeKind::Index, LEAF_INDEX_PAGE) => true,
            (TreeKind::Table, INTERIOR_TABLE_PAGE) | (TreeKind::Index, INTERIOR_INDEX_PAGE) => false,
            _ => return visit(None),
        };
        if depth > MAX_TREE_DEPTH || !visited_pages.insert(number) {
            return visit(None);
        }
        let pointers = &header[if is_leaf { 8 } else { 12 }..];
        for index in 0..read_u16(header, 3).unwrap_or(0).min(page.len() / 2) {
            let mut cell =
                read_u16(pointers, 2 * index).and_then(|offset| page.get(offset..)).unwrap_or_default();
            if !is_leaf {
                self.walk_page(read_u32(cell, 0).unwrap_or(0), kind, depth + 1, visited_pages, visit);
                cell = cell.get(4..).unwrap_or_default();
            }
            if is_leaf || kind == TreeKind::Index {
                let record = decode_cell(&self.pages, cell, kind == TreeKind::Table);
                visit(record.filter(|record| kind == TreeKind::Table || record.is_complete));
            }
        }
        if !is_leaf {
            self.walk_page(read_u32(header, 8).unwrap_or(0), kind, depth + 1, visited_pages, visit);
        }
    }
}
