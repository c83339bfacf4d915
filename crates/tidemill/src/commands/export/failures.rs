//! Lets an export of several series continue past one that is damaged.

use std::{
    io::{self, Read, Seek},
    sync::Mutex,
};

use anyhow::ensure;
use tidemill_runtime::lock_mutex;

use crate::api_client::ServerError;

const MAX_MEMORY_BYTES: usize = 4 << 20;

/// The series that are missing from an export, each with the cause.
#[derive(Default)]
pub struct SeriesFailures(Mutex<Vec<String>>);

impl SeriesFailures {
    /// Returns the complete body of `response`, or an empty one if the API could not read `series`. The body is
    /// spooled, because the API breaks off a long response when it reaches damaged data.
    pub fn read_response(
        &self,
        series: &str,
        response: anyhow::Result<impl Read>,
    ) -> anyhow::Result<Box<dyn Read>> {
        let cause = match response {
            Err(error) => error.downcast::<ServerError>()?.to_string(),
            Ok(mut body) => {
                let mut spool = tempfile::spooled_tempfile(MAX_MEMORY_BYTES);
                match io::copy(&mut body, &mut spool) {
                    Ok(_) => {
                        spool.rewind()?;
                        return Ok(Box::new(spool));
                    }
                    Err(error) => format!("its response is incomplete ({error}); run `tidemill check`"),
                }
            }
        };
        lock_mutex(&self.0).push(format!("{series}: {cause}"));
        Ok(Box::new(io::empty()))
    }

    pub fn into_result(self) -> anyhow::Result<()> {
        let failures = lock_mutex(&self.0).join("\n");
        ensure!(failures.is_empty(), "the export lacks these series:\n{failures}");
        Ok(())
    }
}
