//! Enables materialized views in a pipeline, and reads them through `tidemill export`, which computes them
//! from the samples.

use bson::{Bson, Document, doc};
use serde_json::Value;
use tidemill_tests::{Pipeline, Topology, wait_until_ok};

/// `target` is a series name, or a group name if `view` is `fleet`.
pub fn export_view(pipeline: &Pipeline, view: &str, target: &str) -> Vec<Document> {
    let parse_document = |line| {
        Bson::try_from(serde_json::from_str::<Value>(line).unwrap()).unwrap().as_document().unwrap().clone()
    };
    pipeline.run_command(&["export", target, "--model", view]).unwrap().lines().map(parse_document).collect()
}

/// Returns the exported documents once MongoDB holds exactly those. The embedded store materializes no
/// views, so with it the export is returned immediately.
#[track_caller]
pub fn wait_for_view(pipeline: &Pipeline, view: &str, target: &str) -> Vec<Document> {
    wait_until_ok(|| {
        let exported = export_view(pipeline, view, target);
        if pipeline.database.uri.is_none() {
            return Ok(exported);
        }
        let filter = match view {
            "fleet" => doc! {},
            _ => doc! { "series": target },
        };
        let mut stored = pipeline.database.find_documents(view, filter);
        // An export has no checksums, and so is in format 1.
        for document in stored.iter_mut().filter(|_| view == "fleet") {
            document.remove("checksum");
            document.insert("format", 1);
        }
        if stored == exported {
            return Ok(exported);
        }
        Err(format!(
            "the {} stored {view} documents of {target} differ from the {} exported ones",
            stored.len(),
            exported.len()
        ))
    })
}

/// Enables the `bins` view for every series.
pub const BINS_POLICY: &str = "[[series]]\nmatch = '*'\nbins = true\n";

/// Starts a pipeline with one writer of each kind, whose configuration file contains `policy`.
pub fn start_pipeline_with_policy(topology: Topology, policy: &str) -> Pipeline {
    let mut pipeline = Pipeline::start(topology, 0);
    pipeline.configure(policy);
    pipeline.add_writers(1);
    pipeline
}
