//! Comparison of numbers and BSON documents with a floating-point tolerance.

use bson::{Bson, Document};

/// The rounding error of a sum depends on the block boundaries, so means are not compared exactly.
const TOLERANCE: f64 = 1e-9;

pub fn is_approximately_equal(left: Option<f64>, right: Option<f64>) -> bool {
    left.zip(right).map_or(left == right, |(left, right)| (left - right).abs() < TOLERANCE)
}

fn is_equivalent(left: &Bson, right: &Bson) -> bool {
    match (left, right) {
        (Bson::Double(left), Bson::Double(right)) => is_approximately_equal(Some(*left), Some(*right)),
        (Bson::Array(left), Bson::Array(right)) => {
            left.len() == right.len()
                && left.iter().zip(right).all(|(left, right)| is_equivalent(left, right))
        }
        (Bson::Document(left), Bson::Document(right)) => {
            left.len() == right.len() && contains_fields(left, right)
        }
        _ => left == right,
    }
}

fn contains_fields(actual: &Document, expected: &Document) -> bool {
    expected
        .iter()
        .all(|(field, expected)| actual.get(field).is_some_and(|actual| is_equivalent(actual, expected)))
}

/// Describes the first difference as an error. Top-level fields that an expected document lacks are ignored.
pub fn compare_documents(actual: &[Document], expected: &[Document]) -> Result<(), String> {
    match actual.iter().zip(expected).find(|(actual, expected)| !contains_fields(actual, expected)) {
        Some((actual, expected)) => {
            Err(format!("expected\n{:.1500}\nbut found\n{:.1500}", expected.to_string(), actual.to_string()))
        }
        None if actual.len() != expected.len() => {
            Err(format!("expected {} documents, but found {}", expected.len(), actual.len()))
        }
        None => Ok(()),
    }
}
