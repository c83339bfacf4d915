//! The flags that limit the API's requests.

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use tidemill_api::RequestLimits;
use tidemill_query::MemoryBudget;
use tidemill_service::{PositiveDuration, config::ConfigFile};

#[derive(clap::Args)]
pub struct RequestLimitArgs {
    /// The memory that all running queries share, such as 2GiB [default: 512MiB, or half of the process's memory
    /// limit if that is less]
    #[arg(long = "query-memory", env = "TIDEMILL_QUERY_MEMORY", value_name = "SIZE")]
    query_memory: Option<String>,

    /// The longest time that a query may take to produce the next part of its response [default: 5m]
    #[arg(long = "query-timeout", env = "TIDEMILL_QUERY_TIMEOUT", value_name = "TIME")]
    query_timeout: Option<PositiveDuration>,
}

impl RequestLimitArgs {
    pub fn resolve(&self, config: &ConfigFile) -> anyhow::Result<RequestLimits> {
        let size_text = self.query_memory.as_deref().or(config.query_memory.as_deref());
        let parsed_size = size_text.map(parse_memory_size).transpose();
        let memory_bytes =
            config.add_setting_location("query_memory", self.query_memory.is_some(), parsed_size)?;
        let timeout = self.query_timeout.or(config.query_timeout).map(|duration| duration.0);
        Ok(RequestLimits::new(memory_bytes, timeout))
    }
}

fn parse_memory_size(text: &str) -> anyhow::Result<u64> {
    let size: ByteSize =
        text.parse().map_err(|_| anyhow!("the query memory {text:?} is not a size such as 512MiB"))?;
    let min_size = ByteSize::b(MemoryBudget::MIN_CAPACITY as u64);
    ensure!(size >= min_size, "the query memory must be at least {min_size}, not {text:?}");
    Ok(size.as_u64())
}
